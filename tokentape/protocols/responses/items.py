"""Responses items as Chat messages."""

import json
from contextlib import suppress
from typing import Any

from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject
from tokentape.protocols.base import UntranslatableError
from tokentape.protocols.responses.fields import entries, optional, refusal, string, typed
from tokentape.protocols.responses.tools import CUSTOM_ARGUMENT, Callee, Toolbox
from tokentape.protocols.translating import (
    Content,
    assistant_message,
    chat_call,
    content_of,
    text_part,
)

REASONING_PREFIX = "tokentape:"
"""Begins the `encrypted_content` that we write. The rest is the reasoning, in plain text."""

_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}
_ADVICE = {
    "item_reference": "Send the item itself: clients do so when `store` is false.",
    "compaction_trigger": "Codex compacts by itself when it is given a custom model provider.",
}


class _Reply:
    """The items of one assistant message."""

    def __init__(self) -> None:
        self.indices: list[int] = []
        self._reasoning: list[str] = []
        self._texts: list[str] = []
        self._calls: list[JsonObject] = []

    def is_ended_by(self, kind: str) -> bool:
        if kind == "reasoning":
            return bool(self._texts or self._calls)
        return kind == "message" and bool(self._texts) and not self._calls

    def add(self, kind: str, item: JsonObject, where: str) -> None:
        if kind == "reasoning":
            self._reasoning.append(_reasoning(item, where))
        elif kind == "message":
            self._texts.append(_text(item, where, ""))
        else:
            self._calls.append(_call(kind, item, where))

    def message(self) -> JsonObject:
        return assistant_message("".join(self._reasoning), "".join(self._texts), self._calls)


def chat_messages(items: Any, where: str = "input") -> list[tuple[JsonObject, tuple[int, ...]]]:
    """Return the items as Chat messages, each with the indices of the items that make it.

    System and developer text stays where it stands, under the role `system`. Raise
    UntranslatableError for an item that has no Chat form.
    """
    made: list[_Reply | tuple[JsonObject, tuple[int, ...]]] = []
    for index, (item, place) in enumerate(entries(items, where)):
        kind = _kind(item, place)
        if _is_the_models(kind, item):
            reply = made[-1] if made else None
            if not isinstance(reply, _Reply) or reply.is_ended_by(kind):
                made.append(reply := _Reply())
            reply.add(kind, item, place)
            reply.indices.append(index)
        elif kind != "additional_tools":
            made.append((_message(kind, item, place), (index,)))
    return [(m.message(), tuple(m.indices)) if isinstance(m, _Reply) else m for m in made]


def reply_message(output: list[JsonObject]) -> JsonObject:
    """Return what one generation said as a Chat message, less the items that have no Chat form."""
    reply = _Reply()
    for item in output:
        with suppress(UntranslatableError):
            if _is_the_models(kind := _kind(item, "output"), item):
                reply.add(kind, item, "output")
    return reply.message()


def _kind(item: JsonObject, where: str) -> str:
    implied = "item_reference" if "id" in item and "role" not in item else "message"
    return typed(item.get("type") or implied, str, f"{where}.type")


def _is_the_models(kind: str, item: JsonObject) -> bool:
    if kind == "message":
        return item.get("role") == "assistant"
    return kind == "reasoning" or kind in _CALLS


def _message(kind: str, item: JsonObject, where: str) -> JsonObject:
    match kind, item.get("role"):
        case "message", "system" | "developer":
            return {"role": "system", "content": _text(item, where, "\n")}
        case "message", "user":
            return {"role": "user", "content": _content(item, "content", where)}
        case "message", role:
            raise refusal(where, f"a message with the role {role!r}")
        case "agent_message", _:
            # What one agent sends another was written by this model, so it is not encrypted.
            texts = _TEXT_KEYS | {"encrypted_content": "encrypted_content"}
            return {"role": "user", "content": _content(item, "content", where, texts=texts)}
        case "function_call_output" | "custom_tool_call_output", _:
            return _result(item, _content(item, "output", where), where)
        case "tool_search_output", _:
            found = Toolbox()
            found.add(item.get("tools"), f"{where}.tools")
            return _result(item, json.dumps({"loaded_tools": found.chat_names}), where)
    raise refusal(where, f"an item of type {kind!r}", _ADVICE.get(kind, ""))


def _result(item: JsonObject, content: Content, where: str) -> JsonObject:
    return {"role": "tool", "tool_call_id": string(item, "call_id", where), "content": content}


def _content(
    item: JsonObject, key: str, where: str, joint: str = "\n", texts: dict[str, str] = _TEXT_KEYS
) -> Content:
    value = item.get(key)
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise UntranslatableError(f"{where}.{key} must be a string or a list of parts.")
    return content_of([_part(*entry, texts) for entry in entries(value, f"{where}.{key}")], joint)


def _text(item: JsonObject, where: str, joint: str) -> str:
    content = _content(item, "content", where, joint)
    if not isinstance(content, str):
        raise refusal(where, f"an image under the role {item['role']!r}")
    return content


def _part(part: JsonObject, where: str, texts: dict[str, str]) -> JsonObject:
    kind = string(part, "type", where)
    if kind in texts:
        return text_part(string(part, texts[kind], where))
    if kind != "input_image":
        raise refusal(where, f"a part of type {kind!r}")
    if part.get("file_id") and not part.get("image_url"):
        raise refusal(where, "an image given by file_id", "Send it as image_url.")
    image = {"url": string(part, "image_url", where)}
    if part.get("detail") in ("low", "high"):
        image["detail"] = part["detail"]
    return {"type": "image_url", "image_url": image}


def _reasoning(item: JsonObject, where: str) -> str:
    """Take the first of the three forms that the client kept."""

    def joined(key: str, joint: str) -> str:
        parts = entries(item.get(key), f"{where}.{key}")
        return joint.join(string(part, "text", place) for part, place in parts)

    sealed = optional(item.get("encrypted_content"), str, f"{where}.encrypted_content")
    if sealed.startswith(REASONING_PREFIX):
        return joined("content", "") or sealed.removeprefix(REASONING_PREFIX)
    text = joined("content", "") or joined("summary", "\n\n")
    if sealed and not text:
        raise refusal(where, "reasoning that another server encrypted", "Leave the item out.")
    return text


def _call(kind: str, item: JsonObject, where: str) -> JsonObject:
    if kind == "custom_tool_call":
        arguments = _spelled({CUSTOM_ARGUMENT: string(item, "input", where)})
    elif kind == "tool_search_call":
        arguments = _spelled(item.get("arguments") or {})
    else:
        arguments = string(item, "arguments", where) or "{}"
    if jsonio.load_object(arguments) is None:
        # SGLang would refuse the conversation from here on, and vLLM would hide the mistake.
        arguments = _spelled({"invalid_arguments": arguments})
    name = Callee.of(kind, item, where).chat_name
    return chat_call(string(item, "call_id", where), name, arguments)


def _spelled(arguments: Any) -> str:
    return json.dumps(arguments, ensure_ascii=False)
