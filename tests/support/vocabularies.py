"""The lab's real tokenizers and templates, each loaded once."""

import functools
from pathlib import Path

from tests.support.lab import lab
from tokentape.tokenization.templates.chat_model import ChatModel
from tokentape.tokenization.templates.loader import get_tokenizer

FAMILIES = ("qwen3", "qwen3.5", "qwen3.6", "gpt-oss", "deepseek-v4")
STOCK = {"preserve_thinking": False}


def folder(name):
    return Path(lab("tokenizers")) / name


def trl_templates():
    return sorted(folder("templates").glob("*.jinja"))


def vllm_templates():
    return sorted(Path(lab("vllm-templates")).glob("*.jinja"))


def template(name):
    return folder(f"templates/{name}.jinja").read_text()


@functools.cache
def tokenizer(family):
    if family == "qwen3.6":
        return get_tokenizer(folder("qwen3.5"), chat_template=template("qwen3_6"))
    return get_tokenizer(folder(family))


@functools.cache
def chat_model(family):
    return ChatModel.of(tokenizer(family))
