"""A Responses request as a Chat request."""

from dataclasses import dataclass
from typing import Any

from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.model.messages import text_of
from tokentape.protocols.base import Previous, UntranslatableError
from tokentape.protocols.responses.fields import entries, optional, refusal, typed
from tokentape.protocols.responses.items import chat_messages, reply_message
from tokentape.protocols.responses.tools import Toolbox
from tokentape.protocols.translating import arranged

_REFUSED = {
    "background": "Wait for the reply, or stream it.",
    "conversation": "Use previous_response_id, or send the whole input.",
    "prompt": "Send the prompt's text as instructions.",
}
_IGNORED = ("context_management", "max_tool_calls", "moderation")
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
            raise refusal(name, "a service of the server", advice)
    if request.get("n") not in (None, 1):
        raise UntranslatableError("n must be 1: a response holds one reply.")
    if request.get("previous_response_id") and previous is None:
        raise UntranslatableError("previous_response_id names a response that is not stored.")
    items = request.get("input")
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    elif not isinstance(items, list | None):
        raise UntranslatableError("input must be a string or a list of items.")
    messages = _messages(request, items, previous)
    toolbox, tools = _tools(request, items, previous)
    chat = {k: v for k, v in request.items() if k not in _NOT_PASSED_ON and v is not None}
    chat |= {"messages": messages} | toolbox.chat_fields(request.get("tool_choice"))
    chat |= {k: v for k, v in _settings(request, "tools" in chat).items() if v is not None}
    notes = {"tools_left_out": toolbox.left_out, "settings_ignored": _ignored(request)}
    return Converted(chat, {k: v for k, v in notes.items() if v}, toolbox, tools)


def wants_logprobs(request: JsonObject) -> bool:
    return "message.output_text.logprobs" in optional(request.get("include"), list, "include")


def _messages(request: JsonObject, items: Any, previous: Previous | None) -> list[JsonObject]:
    instructions = optional(request.get("instructions"), str, "instructions")
    messages = [{"role": "system", "content": instructions}] if instructions else []
    messages += _conversation(previous) if previous else []
    messages += [message for message, _ in chat_messages(items)]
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
    output = chat_messages(previous.response.get("output"), "The previous response's output")
    return messages + ([message for message, _ in output] or [reply_message([])])


def _tools(
    request: JsonObject, items: Any, previous: Previous | None
) -> tuple[Toolbox, list[JsonObject]]:
    lists = [(request.get("tools"), "tools")]
    if previous:
        # A request's own tools are not inherited, but those that its items added are.
        own = len(objects(previous.request.get("tools")))
        lists.append((objects(previous.response.get("tools"))[own:], "An earlier item's tools"))
    for item, place in entries(items, "input"):
        if item.get("type") in ("additional_tools", "tool_search_output"):
            lists.append((item.get("tools"), f"{place}.tools"))
    toolbox = Toolbox()
    for tools, where in lists:
        toolbox.add(tools, where)
    return toolbox, [tool for tools, _ in lists for tool in objects(tools)]


def _settings(request: JsonObject, has_tools: bool) -> JsonObject:
    text = optional(request.get("text"), dict, "text")
    settings = {
        "max_tokens": request.get("max_output_tokens"),
        "reasoning_effort": optional(request.get("reasoning"), dict, "reasoning").get("effort"),
        "response_format": _response_format(optional(text.get("format"), dict, "text.format")),
        "parallel_tool_calls": request.get("parallel_tool_calls") if has_tools else None,
    }
    if wants_logprobs(request):
        settings |= {"logprobs": True, "top_logprobs": request.get("top_logprobs")}
    return settings


def _response_format(shape: JsonObject) -> JsonObject | None:
    match shape.get("type"):
        case None | "text":
            return None
        case "json_object":
            return {"type": "json_object"}
        case "json_schema":
            typed(shape.get("schema"), dict, "text.format.schema")
            schema = {k: v for k, v in shape.items() if k != "type" and v is not None}
            return {"type": "json_schema", "json_schema": {"name": "reply"} | schema}
        case other:
            raise refusal("text.format", f"of type {other!r}")


def _ignored(request: JsonObject) -> list[str]:
    """Name the settings that would have had an effect on OpenAI's own server."""
    names = [name for name in _IGNORED if request.get(name)]
    if request.get("truncation") == "auto":
        names.append("truncation")
    if as_object(request.get("text")).get("verbosity"):
        names.append("text.verbosity")
    return names
