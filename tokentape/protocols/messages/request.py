"""A Messages request as a Chat request."""

from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.protocols.fields import Node
from tokentape.protocols.messages.conversation import chat_messages
from tokentape.protocols.messages.tools import chat_tools
from tokentape.protocols.translating import ENGINE_SETTINGS

_SAME_IN_CHAT = ("model", "max_tokens", "stream", "temperature", "top_p", *ENGINE_SETTINGS)
_CONVERTED = ("messages", "system", "tools", "tool_choice", "stop_sequences", "thinking")
_OUTPUT = ("output_config", "output_format")
_WITHOUT_EFFECT = ("metadata", "cache_control", "service_tier", "context_management")
_KNOWN = frozenset(_SAME_IN_CHAT + _CONVERTED + _OUTPUT + _WITHOUT_EFFECT)


def to_chat(request: JsonObject) -> JsonObject:
    """Return the Chat form of a request, or raise UntranslatableError naming what has none."""
    return convert(request)[0]


def convert(body: JsonObject) -> tuple[JsonObject, JsonObject]:
    """Return the Chat request, and notes on what it does not carry."""
    request = Node(body)
    messages = chat_messages(request)
    tools, hosted = chat_tools(request)
    chat = {name: body[name] for name in _SAME_IN_CHAT if body.get(name) is not None}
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
    names = [name for name, value in body.items() if name not in _KNOWN and value is not None]
    if "budget_tokens" in as_object(body.get("thinking")):
        names.append("thinking.budget_tokens")
    edits = objects(as_object(body.get("context_management")).get("edits"))
    if any(edit.get("keep") != "all" for edit in edits):
        names.append("context_management")
    return names
