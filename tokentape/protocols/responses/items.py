"""Responses items as Chat messages."""

import re
from collections.abc import Iterable
from contextlib import suppress

from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject, objects
from tokentape.model.messages import SYSTEM_ROLES, TEXT_PARTS, arguments_text
from tokentape.protocols.base import UntranslatableError
from tokentape.protocols.responses.tools import CALL_TYPES, CUSTOM_ARGUMENT, Callee, Toolbox
from tokentape.protocols.translating import (
    SUMMARY_HEADING,
    Content,
    Field,
    assistant_message,
    chat_call,
    content_of,
    converts,
    text_part,
)

REASONING_PREFIX = "tokentape:"
"""Begins the `encrypted_content` that we write. The rest is the reasoning or summary, as text."""

# What one agent sends another was written by the upstream's model, so it is not encrypted.
_AGENT_TEXT_PARTS = TEXT_PARTS | {"encrypted_content": "encrypted_content"}
_ADVICE = {
    "item_reference": "It names no stored item. Clients send items whole when `store` is false.",
    "compaction_trigger": "It can only be the last item.",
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

    def add(self, kind: str, item: Field) -> None:
        if kind == "reasoning":
            self._reasoning.append(_reasoning(item))
        elif kind == "message":
            self._texts.append(_text(item, ""))
        else:
            self._calls.append(_call(kind, item))

    def message(self) -> JsonObject:
        return assistant_message("".join(self._reasoning), "".join(self._texts), self._calls)


def chat_messages(
    items: list[JsonObject], name: str = "input"
) -> list[tuple[JsonObject, tuple[int, ...]]]:
    """Return the items as Chat messages, each with the indices of the items that make it.

    System and developer text stays where it stands, under the role `system`. Raise
    UntranslatableError for an item that has no Chat form, calling the list `name`.
    """
    made: list[_Reply | tuple[JsonObject, tuple[int, ...]]] = []
    for index, item in enumerate(Field({name: items}).children(name)):
        kind = _kind(item)
        if _is_the_models(kind, item):
            reply = made[-1] if made else None
            if not isinstance(reply, _Reply) or reply.is_ended_by(kind):
                made.append(reply := _Reply())
            reply.add(kind, item)
            reply.indices.append(index)
        elif kind not in ("additional_tools", "configuration_update"):
            made.append((_message(kind, item), (index,)))
    return [(m.message(), tuple(m.indices)) if isinstance(m, _Reply) else m for m in made]


def input_items(request: JsonObject) -> list[JsonObject]:
    """Return a request's items. A string is short for one user message."""
    items = request.get("input")
    return [{"role": "user", "content": items}] if isinstance(items, str) else objects(items)


def convertible(items: list[JsonObject]) -> list[JsonObject]:
    """Return the items that have a Chat form."""
    return [item for item in items if converts(chat_messages, [item])]


def reply_message(output: list[JsonObject]) -> JsonObject:
    """Return what one generation said as a Chat message, less the items that have no Chat form."""
    reply = _Reply()
    for item in map(Field, output):
        with suppress(UntranslatableError):
            if _is_the_models(kind := _kind(item), item):
                reply.add(kind, item)
    return reply.message()


def is_sealed_elsewhere(sealed: str) -> bool:
    """Whether an item's `encrypted_content` is another server's, which we cannot read."""
    return bool(sealed) and not sealed.startswith(REASONING_PREFIX)


def _kind(item: Field) -> str:
    return item.get("type", str) or ("item_reference" if is_reference(item.value) else "message")


def _is_the_models(kind: str, item: Field) -> bool:
    if kind == "message":
        return item.need("role", str) == "assistant"
    return kind == "reasoning" or kind in CALL_TYPES.values()


def _message(kind: str, item: Field) -> JsonObject:
    match kind, item.value.get("role"):
        case "message", role if role in SYSTEM_ROLES:
            return {"role": "system", "content": _text(item, "\n")}
        case "message", "user":
            return {"role": "user", "content": content_of(_parts(item, "content"))}
        case "message", role:
            raise item.refusal(f"a message with the role {role!r}")
        case "agent_message", _:
            return {
                "role": "user",
                "content": content_of(_parts(item, "content", _AGENT_TEXT_PARTS)),
            }
        case "function_call_output" | "custom_tool_call_output", _:
            return _result(item, content_of(_parts(item, "output")))
        case "compaction", _ if item.get("encrypted_content", str).startswith(REASONING_PREFIX):
            summary = item.value["encrypted_content"].removeprefix(REASONING_PREFIX)
            return {"role": "user", "content": SUMMARY_HEADING + summary}
        case "tool_search_output", _:
            found = Toolbox()
            found.add(item.children("tools"))
            return _result(item, arguments_text({"loaded_tools": found.chat_names}))
    raise item.refusal(f"an item of type {kind!r}", _ADVICE.get(kind, ""))


def _result(item: Field, content: Content) -> JsonObject:
    return {"role": "tool", "tool_call_id": item.need("call_id", str), "content": content}


def _text(item: Field, separator: str) -> str:
    content = content_of(_parts(item, "content"), separator)
    if not isinstance(content, str):
        raise item.refusal(f"an image under the role {item.value['role']!r}")
    return content


def _parts(item: Field, key: str, text_keys: dict[str, str] = TEXT_PARTS) -> list[JsonObject]:
    return [
        text_part(part.need(text_keys[part.tag], str)) if part.tag in text_keys else _image(part)
        for part in item.blocks(key)
    ]


def _image(part: Field) -> JsonObject:
    if part.tag != "input_image":
        raise part.refusal(f"a part of type {part.tag!r}")
    if part.get("file_id", str) and not part.get("image_url", str):
        raise part.refusal("an image given by file_id", "Send it as image_url.")
    image = {"url": part.need("image_url", str)}
    if (detail := part.get("detail", str)) in ("low", "high"):
        image["detail"] = detail
    return {"type": "image_url", "image_url": image}


def _reasoning(item: Field) -> str:
    """Take the text from whichever of its three places the client kept."""
    content = "".join(part.need("text", str) for part in item.children("content"))
    sealed = item.get("encrypted_content", str)
    if sealed.startswith(REASONING_PREFIX):
        return content or sealed.removeprefix(REASONING_PREFIX)
    text = content or "\n\n".join(part.need("text", str) for part in item.children("summary"))
    if sealed and not text:
        raise item.refusal("reasoning that another server encrypted", "Leave the item out.")
    return text


def _call(kind: str, item: Field) -> JsonObject:
    if kind == "custom_tool_call":
        arguments = arguments_text({CUSTOM_ARGUMENT: item.need("input", str)})
    elif kind == "tool_search_call":
        arguments = arguments_text(item.value.get("arguments") or {})
    else:
        arguments = item.need("arguments", str) or "{}"
    if jsonio.load_object(arguments) is None:
        # SGLang would refuse the conversation from here on, and vLLM would hide the mistake.
        arguments = arguments_text({"invalid_arguments": arguments})
    return chat_call(item.need("call_id", str), Callee.of(kind, item).chat_name, arguments)


_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]+)_\d+")


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It holds the id of its response, so the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def is_reference(item: JsonObject) -> bool:
    """Whether a request names this item by id instead of sending it again."""
    kind = item.get("type")
    return kind == "item_reference" if kind else "id" in item and "role" not in item


def referenced_responses(request: JsonObject) -> set[str]:
    named = (str(item.get("id")) for item in objects(request.get("input")) if is_reference(item))
    return {f"resp_{found[1]}" for found in map(_ITEM_ID.fullmatch, named) if found}


def resolved(request: JsonObject, responses: Iterable[JsonObject]) -> JsonObject:
    """Put the items of these responses in place of their references. Other references stay."""
    known = {item.get("id"): item for each in responses for item in objects(each.get("output"))}
    items = [
        known.get(str(item.get("id")), item)
        if isinstance(item, dict) and is_reference(item)
        else item
        for item in request["input"]
    ]
    return request | {"input": items}
