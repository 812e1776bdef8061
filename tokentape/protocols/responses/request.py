"""A Responses request as a Chat request."""

from collections.abc import Iterator
from dataclasses import dataclass

from tokentape.model.jsonio import JsonObject, objects, without_nulls
from tokentape.model.messages import text_of
from tokentape.protocols.base import Previous, UntranslatableError
from tokentape.protocols.responses.items import (
    chat_messages,
    convertible,
    input_items,
    reply_message,
)
from tokentape.protocols.responses.tools import Toolbox
from tokentape.protocols.translating import Field, arranged

SCHEMA_NAME = "reply"
"""For a JSON schema that the request gave no name."""

_REFUSED = {
    "background": "Wait for the reply, or stream it.",
    "conversation": "Use previous_response_id, or send the whole input.",
    "prompt": "Send the prompt's text as instructions.",
}
_IGNORED = ("context_management", "max_tool_calls", "moderation")
_UPDATED = ("reasoning", "text")
# Any other field means the same in Chat, or is an extension of the engine such as `top_k`.
_NOT_PASSED_ON = frozenset(
    {
        *_REFUSED,
        *_IGNORED,
        *("input", "instructions", "previous_response_id", "max_output_tokens", "reasoning"),
        *("tools", "tool_choice", "parallel_tool_calls", "text", "include", "top_logprobs"),
        *("store", "stream_options", "truncation", "metadata", "client_metadata", "service_tier"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "image"),
        *("safety_identifier", "access_programs", "background_options", "storage_routing"),
    }
)


@dataclass(frozen=True, slots=True)
class Converted:
    chat_request: JsonObject
    notes: JsonObject
    toolbox: Toolbox
    tools: list[JsonObject]
    """The request's own tools, then those that items of the conversation added."""


def to_chat(request: JsonObject, previous: Previous | None = None) -> JsonObject:
    """Return the request as Chat, or raise UntranslatableError naming what stands in the way."""
    return convert(request, previous).chat_request


def convert(request: JsonObject, previous: Previous | None) -> Converted:
    for name, advice in _REFUSED.items():
        if request.get(name):
            raise UntranslatableError(f"{name} has no form in Chat Completions. {advice}")
    if request.get("n") not in (None, 1):
        raise UntranslatableError("n must be 1: a response holds one reply.")
    if request.get("previous_response_id") and previous is None:
        raise UntranslatableError("previous_response_id names a response that is not stored.")
    if isinstance(request.get("input"), str):
        request = request | {"input": input_items(request)}
    root = Field(request)
    chat = {k: v for k, v in request.items() if k not in _NOT_PASSED_ON and v is not None}
    chat["messages"] = _messages(root, previous)
    tools, toolbox = list(_tools(root, previous)), Toolbox()
    toolbox.add(tools)
    for item in root.children("input"):
        if item.value.get("type") == "configuration_update":
            toolbox.update(item.child("tools"))
            changed = {key: root.get(key, dict) | item.get(key, dict) for key in _UPDATED}
            root = Field(root.value | changed)
    chat |= toolbox.chat_fields(root)
    chat |= without_nulls(_settings(root, "tools" in chat))
    notes = {"tools_left_out": toolbox.left_out, "settings_ignored": _ignored(root)}
    notes = {topic: names for topic, names in notes.items() if names}
    return Converted(chat, notes, toolbox, [tool.value for tool in tools])


def groupable_messages(request: JsonObject) -> list[JsonObject]:
    return _messages(Field(request | {"input": convertible(input_items(request))}), None)


def wants_logprobs(request: JsonObject) -> bool:
    return "message.output_text.logprobs" in Field(request).get("include", list)


def _messages(request: Field, previous: Previous | None) -> list[JsonObject]:
    instructions = request.get("instructions", str)
    messages = [{"role": "system", "content": instructions}] if instructions else []
    messages += _conversation(previous) if previous else []
    messages += [message for message, _ in chat_messages(request.get("input", list))]
    if not messages:
        raise UntranslatableError("input holds no message.")
    return arranged(messages)


def _conversation(previous: Previous) -> list[JsonObject]:
    """Return the earlier exchange's messages and reply. Its instructions are not inherited."""
    messages = objects(previous.chat_request.get("messages"))
    instructions = previous.request.get("instructions")
    if instructions and messages:
        rest = text_of(messages[0]).removeprefix(instructions).removeprefix("\n\n")
        messages[:1] = [{"role": "system", "content": rest}] if rest else []
    output = chat_messages(objects(previous.response.get("output")), "previous response.output")
    if any(item.get("type") == "compaction" for item in objects(previous.response.get("output"))):
        messages = [message for message in messages if message["role"] == "system"]
    return messages + ([message for message, _ in output] or [reply_message([])])


def _tools(request: Field, previous: Previous | None) -> Iterator[Field]:
    yield from request.children("tools")
    if previous:
        # A request's own tools are not inherited, but those that its items added are.
        own = len(objects(previous.request.get("tools")))
        yield from list(Field(previous.response, "previous response.").children("tools"))[own:]
    for item in request.children("input"):
        if item.value.get("type") in ("additional_tools", "tool_search_output"):
            yield from item.children("tools")


def _settings(request: Field, has_tools: bool) -> JsonObject:
    fields = request.value
    settings = {
        "max_tokens": fields.get("max_output_tokens"),
        "reasoning_effort": request.get("reasoning", dict).get("effort"),
        "response_format": _response_format(request.child("text").child("format")),
        "parallel_tool_calls": fields.get("parallel_tool_calls") if has_tools else None,
    }
    if wants_logprobs(fields):
        settings |= {"logprobs": True, "top_logprobs": fields.get("top_logprobs")}
    return settings


def _response_format(shape: Field) -> JsonObject | None:
    match shape.get("type", str):
        case "" | "text":
            return None
        case "json_object":
            return {"type": "json_object"}
        case "json_schema":
            needed = {
                "name": shape.get("name", str) or SCHEMA_NAME,
                "schema": shape.need("schema", dict),
            }
            rest = {
                key: shape.value[key] for key in ("description", "strict") if key in shape.value
            }
            return {"type": "json_schema", "json_schema": needed | rest}
        case other:
            raise shape.refusal(f"the format {other!r}")


def _ignored(request: Field) -> list[str]:
    """Name the settings that would have had an effect on OpenAI's own server."""
    names = [name for name in _IGNORED if request.value.get(name)]
    if request.get("truncation", str) == "auto":
        names.append("truncation")
    if request.child("text").get("verbosity", str):
        names.append("text.verbosity")
    return names
