"""A Chat request in one spelling, with every body marked."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Protocol

from tokentape.engines.preprocessing import IMAGE_PART
from tokentape.model import jsonio
from tokentape.model.images import MediaKind, kind_of
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.model.marked import Label, label_of, mark, mark_json
from tokentape.model.messages import REASONING_FIELDS, TEXT_PARTS, arguments_text
from tokentape.model.record import SpanKind
from tokentape.tokenization.failures import AttributionError, AttributionFailure

_KINDS = {
    "system": SpanKind.SYSTEM,
    "developer": SpanKind.SYSTEM,
    "assistant": SpanKind.TEXT,
    "tool": SpanKind.TOOL_RESULT,
    "function": SpanKind.TOOL_RESULT,
}
_TEXT_FIELDS = TEXT_PARTS | {"thinking": "thinking"}
SCHEMA = Label(SpanKind.TOOL_SCHEMA)


@dataclass(frozen=True, slots=True)
class Conversation:
    """What a chat format is given."""

    messages: list[JsonObject]
    tools: list[JsonObject] | None = None
    arguments: JsonObject = field(default_factory=dict)
    """The template's arguments, such as `enable_thinking`."""
    add_generation_prompt: bool = True
    now: datetime = field(default_factory=datetime.now)


class ChatFormat(Protocol):
    """A chat template, or a family's native encoder."""

    source: str | None
    """The text of a Jinja template, from which engines decide how to prepare a request."""
    takes_messages_as_sent: bool
    """Whether the engine prepares nothing, so that tool arguments are still a string."""
    escapes_bodies: bool
    """Whether a special token typed into a body stays ordinary text."""

    def render(self, conversation: Conversation) -> str: ...


def mark_messages(messages: Any, *, labels: bool = True) -> list[JsonObject]:
    """Content becomes a string, a list of parts or None. Reasoning is under `reasoning`."""
    if not messages or objects(messages) != messages:
        raise AttributionError(AttributionFailure.UNSUPPORTED_CONTENT, "It has no messages.")
    return [
        _mark_message(message, index if labels else None) for index, message in enumerate(messages)
    ]


def with_parsed_arguments(message: JsonObject) -> JsonObject:
    """Arguments that are no JSON object become an empty one, as in vLLM."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        text = call["function"]["arguments"]
        try:
            arguments = as_object(jsonio.loads_exact(text))
        except ValueError:
            arguments = {}
        parsed = {"arguments": mark_json(arguments, label_of(text))}
        calls.append(call | {"function": call["function"] | parsed})
    return message | {"tool_calls": calls}


def _mark_message(message: JsonObject, index: int | None) -> JsonObject:
    role = str(message.get("role"))
    label = _label(_KINDS.get(role, SpanKind.USER), index)
    content = message.get("content")
    if role == "assistant" and not content and message.get("refusal"):
        content = message["refusal"]
    marked: JsonObject = {"role": role, "content": None}
    if isinstance(content, str):
        marked["content"] = mark(content, label)
    elif content is not None:
        parts = content if isinstance(content, list) else [content]
        marked["content"] = [_mark_part(part, label) for part in parts]
    marked |= {key: message[key] for key in ("name", "tool_call_id") if message.get(key)}
    if role == "assistant":
        reasonings = [message[key] for key in REASONING_FIELDS if type(message.get(key)) is str]
        if reasonings:
            marked["reasoning"] = mark(reasonings[0], _label(SpanKind.REASONING, index))
        if calls := objects(message.get("tool_calls")):
            marked["tool_calls"] = [_mark_call(call, index) for call in calls]
    return marked


def _label(kind: SpanKind, index: int | None, *, is_name: bool = False) -> Label | None:
    return None if index is None else Label(kind, index, is_name)


def _mark_part(part: Any, label: Label | None) -> JsonObject:
    if kind_of(as_object(part)) is MediaKind.IMAGE:
        return IMAGE_PART
    return {"type": "text", "text": mark(part_text(part), label)}


def part_text(part: Any) -> str:
    kind = str(as_object(part).get("type"))
    text = part.get(_TEXT_FIELDS[kind]) if kind in _TEXT_FIELDS else part
    if not isinstance(text, str):
        detail = f"A content part has the type {kind!r}."
        raise AttributionError(AttributionFailure.UNSUPPORTED_CONTENT, detail)
    return text


def _mark_call(call: JsonObject, index: int | None) -> JsonObject:
    function = as_object(call.get("function"))
    name, arguments = function.get("name"), function.get("arguments")
    if not isinstance(name, str):
        detail = "A tool call names no function."
        raise AttributionError(AttributionFailure.UNSUPPORTED_CONTENT, detail)
    if not isinstance(arguments, str):
        arguments = arguments_text(arguments or {})
    marked = {
        "name": mark(name, _label(SpanKind.TOOL_CALL, index, is_name=True)),
        "arguments": mark(arguments, _label(SpanKind.TOOL_CALL, index)),
    }
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return identity | {"type": "function", "function": marked}
