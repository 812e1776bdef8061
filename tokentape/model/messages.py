"""Reading Chat messages, whichever of the usual spellings they use."""

import json
from typing import Any

from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject, as_object, objects

SYSTEM_ROLES = ("system", "developer")
THINK_END = "</think>"


def text_of(message: JsonObject) -> str:
    """Return the content as one string. A part that is not text stands as its JSON."""
    content = message.get("content")
    if isinstance(content, str):
        return content
    return "".join(
        part["text"] if isinstance(part.get("text"), str) else json.dumps(part, sort_keys=True)
        for part in objects(content)
    )


def answer_of(message: JsonObject) -> str:
    """Return the text without the reasoning that a server with no parser leaves in it."""
    text = text_of(message).rpartition(THINK_END)[2]
    # Clients send blank text beside a tool call back as null.
    return text if text.strip() else ""


def reasoning_of(message: JsonObject) -> str:
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    return reasoning if isinstance(reasoning, str) else ""


def calls_of(message: JsonObject) -> list[JsonObject]:
    return objects(message.get("tool_calls"))


def call_signature(call: JsonObject) -> str:
    """Return a call's name and arguments, spelled the same however an agent respells them."""
    function = as_object(call.get("function") or call.get("custom"))
    arguments = function.get("arguments", function.get("input"))
    if isinstance(arguments, str):
        try:
            arguments = jsonio.loads(arguments or "{}")
        except ValueError:
            return f"{function.get('name')} {arguments}"
    return f"{function.get('name')} {json.dumps(_whole_numbers(arguments), sort_keys=True)}"


def _whole_numbers(value: Any) -> Any:
    """JavaScript agents send `5000.0` back as `5000`."""
    if isinstance(value, dict):
        return {key: _whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
