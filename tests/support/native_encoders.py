"""Attribution of prompts that vLLM's encoders for gpt-oss and DeepSeek wrote."""

import functools
import json
import subprocess
from dataclasses import replace
from pathlib import Path

from tests.support.conversations import CONVERSATIONS
from tests.support.draws import draw
from tests.support.lab import HOME, engine_url
from tests.support.toy import user
from tests.support.vocabularies import chat_model, folder
from tokentape.model import clock
from tokentape.tokenization.records import build_records
from tokentape.tokenization.templates.catalog import Tokenizers

# V3.2's own vocabulary is not to be had, and V4's has every token that its encoder writes.
VOCABULARIES = {"harmony": "gpt-oss", "deepseek_v4": "deepseek-v4", "deepseek_v32": "deepseek-v4"}
_SETTINGS = {
    "chat": {"chat_template_kwargs": {"thinking": False}},
    "thinking": {"chat_template_kwargs": {"thinking": True}},
    "low": {"chat_template_kwargs": {"thinking": True}, "reasoning_effort": "low"},
}


def _reasoned(message):
    """V3.2 rejects a turn of the current question that has no reasoning."""
    return {"reasoning_content": "Look."} | message if "tool_calls" in message else message


REQUESTS = {
    f"{name}, {mode}": sent | settings | {"messages": list(map(_reasoned, sent["messages"][:-1]))}
    for name, sent in CONVERSATIONS.items()
    for mode, settings in _SETTINGS.items()
}

_STRING = {"type": "string", "description": "Text."}
_PROPERTIES = {
    "nested": {"type": "object", "description": "Inner.", "properties": {"a": _STRING}},
    "either": {"oneOf": [_STRING, {"type": "number", "default": 1}], "description": "One."},
    "any": {"anyOf": [_STRING, {"type": "null"}], "default": None},
    "types": {"type": ["integer", "null"], "title": "Types", "examples": ["1", 2]},
    "nullable": {"type": "string", "nullable": True, "default": "é"},
    "choice": {"type": "string", "enum": ["a", "b"], "default": "a"},
    "rows": {"type": "array", "items": {"type": "object", "properties": {"b": _STRING}}},
    "list": {"type": "array"},
}
_FUNCTIONS = [
    {"name": "f", "parameters": {"type": "object", "properties": _PROPERTIES, "required": ["any"]}},
    {"name": "g", "description": "It takes nothing."},
]
REQUESTS["schemas"] = _SETTINGS["chat"] | {
    "messages": [user("Hi")],
    "tools": [{"type": "function", "function": function} for function in _FUNCTIONS],
}


@functools.cache
def _prompts():
    engine_url("vllm")  # This installs it.
    script = Path(__file__).with_name("vllm_reference.py")
    given = json.dumps([str(folder("deepseek-v4")), list(REQUESTS.values())])
    command = [HOME / "venvs" / "vllm" / "bin" / "python", "-P", script]
    return json.loads(subprocess.check_output(command, input=given, text=True).splitlines()[-1])


def failures(encoder):
    """Return the requests that are not attributed, each with the reason."""
    tokenizers = Tokenizers(replace(chat_model(VOCABULARIES[encoder]), native=encoder))
    calls = [
        draw(ids, [13], request=request, engine="vllm", started_at=clock.now())
        for request, ids in zip(REQUESTS.values(), _prompts()[encoder], strict=True)
    ]
    reasons = (build_records([call], tokenizers)[0].attribution_failure for call in calls)
    return {name: reason for name, reason in zip(REQUESTS, reasons, strict=True) if reason}
