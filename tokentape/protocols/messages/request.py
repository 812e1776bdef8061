"""A Messages request as a Chat request."""

import json

from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.protocols.base import UntranslatableError
from tokentape.protocols.fields import Node
from tokentape.protocols.messages.conversation import chat_messages
from tokentape.protocols.translating import chat_tool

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


_SEARCH = "tool_search_tool"
# The types that Anthropic's servers run, less their date. An engine cannot.
_HOSTED = ("web_search", "web_fetch", "code_execution", "mcp_toolset", "advisor", _SEARCH)
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def chat_tools(request: Node) -> tuple[JsonObject, list[str]]:
    """Return the fields, and the types of the hosted tools that are left out of them."""
    own, hosted = [], []
    for tool in request.children("tools"):
        kind = tool.get("type", str) or "custom"
        if kind == "custom":
            own.append(tool)
        elif kind.startswith(_HOSTED):
            hosted.append(kind)
        else:
            raise tool.refusal(f"a {kind!r} tool", "Declare it with an input_schema instead.")
    choice = request.child("tool_choice")
    # Without the hosted search, nothing would ever load a deferred tool.
    if not any(kind.startswith(_SEARCH) for kind in hosted):
        own = _loaded(own, request, choice)
    fields = _choice(choice, [tool.need("name", str) for tool in own]) if choice.value else {}
    return ({"tools": [_function(tool) for tool in own]} | fields if own else {}), hosted


def _loaded(tools: list[Node], request: Node, choice: Node) -> list[Node]:
    """Leave out the deferred tools that the conversation has not named yet."""
    if not any(tool.get("defer_loading", bool) for tool in tools):
        return tools
    turns = objects(request.value.get("messages"))
    blocks = [block for turn in turns for block in objects(turn.get("content"))]
    named = [choice.value.get("name"), *(block.get("name") for block in blocks)]
    named += [part.get("tool_name") for block in blocks for part in objects(block.get("content"))]
    return [t for t in tools if not t.get("defer_loading", bool) or t.need("name", str) in named]


def _function(tool: Node) -> JsonObject:
    description = tool.value.get("description")
    if examples := tool.get("input_examples", list):
        listed = json.dumps(examples, ensure_ascii=False)
        description = f"{tool.get('description', str)}\n\nExample inputs: {listed}".lstrip()
    name, schema = tool.need("name", str), tool.need("input_schema", dict)
    return chat_tool(name, description, schema, strict=tool.get("strict", bool))


def _choice(choice: Node, names: list[str]) -> JsonObject:
    fields: JsonObject = {}
    if choice.get("disable_parallel_tool_use", bool):
        fields["parallel_tool_calls"] = False
    if choice.tag == "tool":
        if (name := choice.need("name", str)) not in names:
            raise choice.refusal(f"forcing {name!r}, which is not one of the client's own tools,")
        return fields | {"tool_choice": {"type": "function", "function": {"name": name}}}
    if choice.tag not in _CHOICES:
        raise choice.refusal(f"the type {choice.tag!r}")
    if choice.tag == "any" and not names:
        raise choice.refusal("forcing a call when the client has no tool of its own")
    return fields | {"tool_choice": _CHOICES[choice.tag]}
