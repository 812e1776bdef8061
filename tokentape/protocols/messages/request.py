"""A Messages request as a Chat request."""

from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.protocols.base import UntranslatableError
from tokentape.protocols.fields import Node
from tokentape.protocols.messages.conversation import chat_messages
from tokentape.protocols.messages.tools import chat_tools

_IGNORED = ("container", "mcp_servers", "diagnostics")
# Any other field means the same in Chat, or is an extension of the engine such as `seed`.
_NOT_PASSED_ON = frozenset(
    {
        *_IGNORED,
        *("messages", "system", "tools", "tool_choice", "stop_sequences", "thinking"),
        *("output_config", "output_format", "context_management", "metadata", "cache_control"),
        *("service_tier", "speed", "inference_geo", "user_profile_id", "workspace_id"),
    }
)


def to_chat(request: JsonObject) -> JsonObject:
    """Return the Chat form of a request, or raise UntranslatableError naming what has none."""
    return convert(request)[0]


def convert(body: JsonObject) -> tuple[JsonObject, JsonObject]:
    """Return the Chat request, and notes on what it does not carry."""
    if body.get("n") not in (None, 1):
        raise UntranslatableError("n must be 1: a message holds one reply.")
    request = Node(body)
    messages = chat_messages(request)
    tools, hosted = chat_tools(request)
    chat = {k: v for k, v in body.items() if k not in _NOT_PASSED_ON and v is not None}
    chat |= _prefilled(messages) | tools | _thinking(request) | _format(request)
    if stops := request.get("stop_sequences", list):
        chat["stop"] = stops
    notes = {"tools_left_out": hosted, "settings_ignored": _ignored(body)}
    return chat, {topic: names for topic, names in notes.items() if names}


def _prefilled(messages: list[JsonObject]) -> JsonObject:
    """A last assistant message is the beginning of the reply."""
    last = messages[-1] if messages else {}
    if last == {"role": "assistant", "content": ""}:
        return {"messages": messages[:-1]}
    if last.get("role") != "assistant" or "tool_calls" in last:
        return {"messages": messages}
    return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


def _thinking(request: Node) -> JsonObject:
    """Where the request is silent, the engine's own default holds, as it does on Chat."""
    fields: JsonObject = {}
    thinking = request.child("thinking")
    is_off = bool(thinking.value) and thinking.tag == "disabled"
    if thinking.value:
        # Templates know the switch by one name or the other.
        switches = {"enable_thinking": not is_off, "thinking": not is_off}
        fields["chat_template_kwargs"] = switches | request.get("chat_template_kwargs", dict)
    # An effort would turn thinking back on.
    if (effort := request.child("output_config").get("effort", str)) and not is_off:
        fields["reasoning_effort"] = effort
    return fields


def _format(request: Node) -> JsonObject:
    wanted = request.child("output_config").child("format")
    wanted = wanted if wanted.value else request.child("output_format")
    if not wanted.value:
        return {}
    if wanted.tag != "json_schema":
        raise wanted.refusal(f"the format {wanted.tag!r}")
    schema = {"name": "output", "schema": wanted.need("schema", dict), "strict": True}
    return {"response_format": {"type": "json_schema", "json_schema": schema}}


def _ignored(body: JsonObject) -> list[str]:
    names = [name for name in _IGNORED if body.get(name)]
    if "budget_tokens" in as_object(body.get("thinking")):
        names.append("thinking.budget_tokens")
    edits = objects(as_object(body.get("context_management")).get("edits"))
    if any(edit.get("keep") != "all" for edit in edits):
        names.append("context_management")
    return names
