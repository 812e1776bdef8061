"""Tokenizers that are not a `tokenizers` file: Kimi's kind, and Mistral's tekken."""

import base64
import json

import pytest
from transformers import PreTrainedTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

import tokentape
from tests.support.conversations import says
from tests.support.draws import draw
from tests.support.toy import user
from tokentape.tokenization.records import build_records
from tokentape.tokenization.templates import loader
from tokentape.tokenization.templates.catalog import Tokenizers

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }} {{ m.content }}</s>{% endfor %}"
    "{{ '<s>assistant ' if add_generation_prompt }}"
)
CONTENT = tokentape.TokenFlag.CONTENT.value
QUESTION = "Ça  va 🦩?\n"
LETTERS = [letter for _, letter in sorted(bytes_to_unicode().items())]


class Bytes(PreTrainedTokenizer):
    vocab_size = 256

    def get_vocab(self):
        return {letter: n for n, letter in enumerate(LETTERS)} | self.added_tokens_encoder

    def _tokenize(self, text):
        return [LETTERS[byte] for byte in text.encode()]

    def _convert_token_to_id(self, token):
        return LETTERS.index(token) if token in LETTERS else None

    def _convert_id_to_token(self, number):
        return LETTERS[number]


class Lowering(Bytes):
    def _tokenize(self, text):
        return super()._tokenize(text.lower())


def record_of(tokenizer):
    request = {"messages": [user(QUESTION)]}
    prompt = tokenizer.apply_chat_template(
        request["messages"], add_generation_prompt=True, return_dict=False
    )
    output = tokenizer.encode("Oui</s>", add_special_tokens=False)
    call = draw(prompt, output, request=request, reply=says("Oui"))
    return build_records([call], Tokenizers(tokenizer))[0]


def slow(kind):
    return kind(bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)


def test_a_tokenizer_in_python_is_attributed_by_its_tokens_bytes():
    tokenizer = slow(Bytes)

    record = record_of(tokenizer)

    content = record.token_ids[record.flags & CONTENT > 0].tolist()
    assert content == [*f"{QUESTION}Oui".encode(), tokenizer.eos_token_id]


def test_one_whose_tokens_do_not_spell_the_text_is_refused():
    assert record_of(slow(Lowering)).attribution_failure == "labels_unproved"


@pytest.fixture
def tekken(tmp_path):
    specials = ["<unk>", "<s>", "</s>"]
    pieces = [*(bytes([n]) for n in range(256)), b"va"]
    config = {"pattern": r"\w+|\W", "version": "v7", "num_vocab_tokens": len(pieces)}
    config |= {"default_vocab_size": len(pieces) + 3, "default_num_special_tokens": 3}
    vocab = [{"rank": n, "token_bytes": base64.b64encode(p).decode()} for n, p in enumerate(pieces)]
    added = [{"rank": n, "token_str": s, "is_control": True} for n, s in enumerate(specials)]
    file = {"config": config, "vocab": vocab, "special_tokens": added}
    (tmp_path / "tekken.json").write_text(json.dumps(file))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral"}))
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    return tmp_path


@pytest.mark.parametrize("has_mistral_common", [False, True])
def test_a_folder_with_only_tekken_is_attributed(tekken, has_mistral_common, monkeypatch):
    load = loader._from_pretrained

    def preferring_mistral_common(name, options):
        return load(name, options) if options.get("mistral_format") is False else object()

    if has_mistral_common:
        monkeypatch.setattr(loader, "_from_pretrained", preferring_mistral_common)
    tokenizer = tokentape.get_tokenizer(tekken)

    record = record_of(tokenizer)

    assert 259 in record.token_ids
    assert tokenizer.decode(record.token_ids[record.flags & CONTENT > 0]) == f"{QUESTION}Oui</s>"
