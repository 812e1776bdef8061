"""A Messages request as a Chat request."""

import json
import re
from itertools import groupby

from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.model.messages import arguments_text
from tokentape.protocols.base import UntranslatableError
from tokentape.protocols.translating import (
    Field,
    arranged,
    assistant_message,
    chat_call,
    chat_tool,
    content_of,
    converts,
    text_part,
)

TOOL_LOADED = "Tool loaded: "
_IGNORED = (
    *("container", "mcp_servers", "diagnostics", "fallbacks", "resumption"),
    "server_timeout_minutes",
)
# Any other field means the same in Chat, or is an extension of the engine such as `seed`.
_NOT_PASSED_ON = frozenset(
    {
        *_IGNORED,
        *("messages", "system", "tools", "tool_choice", "stop_sequences", "thinking"),
        *("output_config", "output_format", "context_management", "metadata", "cache_control"),
        *("service_tier", "speed", "inference_geo", "user_profile_id", "workspace_id"),
        *("billing_policy", "fallback_credit_token", "thread", "compaction"),
    }
)

_OPENS_REASONING = re.compile(r"\s*[<\[◁](\w+:)?think", re.IGNORECASE)


def to_chat(request: JsonObject) -> JsonObject:
    """Return the Chat form of a request, or raise UntranslatableError naming what has none."""
    return convert(request)[0]


def convert(body: JsonObject) -> tuple[JsonObject, JsonObject]:
    """Return the Chat request, and notes on what it does not carry."""
    if body.get("n") not in (None, 1):
        raise UntranslatableError("n must be 1: a message holds one reply.")
    request = Field(body)
    if (thread := request.child("thread")).get("previous_message_id", str):
        raise thread.refusal("a conversation that the server holds", "Send all its messages.")
    if (compaction := request.child("compaction")).value:
        raise compaction.refusal("compacting on the server", "Ask for a summary in a message.")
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
    fields = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    is_text = last["content"] and not _OPENS_REASONING.match(last["content"])
    # SGLang's parser does not see that the reply is already past its reasoning.
    return fields | {"separate_reasoning": False} if is_text else fields


def _thinking(request: Field) -> JsonObject:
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


def _format(request: Field) -> JsonObject:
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
    systems = [turn for turn in objects(body.get("messages")) if turn.get("role") == "system"]
    if any(turn.get("clear_at") == "next_user_message" for turn in systems):
        names.append("messages.clear_at")
    if any(turn.get("output_config") for turn in systems):
        names.append("messages.output_config")
    return names


_SEARCH = "tool_search_tool"
# The types that Anthropic's servers run, less their date. An engine cannot.
_HOSTED = ("web_search", "web_fetch", "code_execution", "mcp_toolset", "advisor", _SEARCH)
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def chat_tools(request: Field) -> tuple[JsonObject, list[str]]:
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


def _loaded(tools: list[Field], request: Field, choice: Field) -> list[Field]:
    """Leave out the deferred tools that the conversation has not named yet."""
    if not any(tool.get("defer_loading", bool) for tool in tools):
        return tools
    turns = objects(request.value.get("messages"))
    blocks = [block for turn in turns for block in objects(turn.get("content"))]
    named = [choice.value.get("name"), *(block.get("name") for block in blocks)]
    named += [part.get("tool_name") for block in blocks for part in objects(block.get("content"))]
    return [t for t in tools if not t.get("defer_loading", bool) or t.need("name", str) in named]


def _function(tool: Field) -> JsonObject:
    description = tool.value.get("description")
    if examples := tool.get("input_examples", list):
        listed = json.dumps(examples, ensure_ascii=False)
        description = f"{tool.get('description', str)}\n\nExample inputs: {listed}".lstrip()
    name, schema = tool.need("name", str), tool.need("input_schema", dict)
    return chat_tool(name, description, schema, strict=tool.get("strict", bool))


def _choice(choice: Field, names: list[str]) -> JsonObject:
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


# Claude Code's first system block. It is meant for Anthropic's servers, and differs by request.
_BILLING_LINE = "x-anthropic-billing-header:"


def chat_messages(request: Field) -> list[JsonObject]:
    request.need("messages", list)
    messages = _system(request.blocks("system"))
    for role, run in groupby(request.children("messages"), lambda turn: turn.need("role", str)):
        turns = list(run)
        if role == "assistant":
            # Several in a row are one turn, such as a prefill and the reply that continued it.
            messages.append(_assistant([block for turn in turns for block in _content(turn)]))
        elif role in ("user", "system"):
            convert = _user if role == "user" else _system
            messages += [message for turn in turns for message in convert(_content(turn))]
        else:
            raise turns[0].refusal(f"the role {role!r}")
    return arranged(messages)


def groupable_messages(request: JsonObject) -> list[JsonObject]:
    turns = []
    for turn in Field(request).children("messages"):
        alone = (turn.value | {"content": [block.value]} for block in _content(turn))
        kept = [t for t in alone if converts(chat_messages, Field({"messages": [t]}))]
        turns.append(turn.value | {"content": [t["content"][0] for t in kept]})
    return chat_messages(Field(request | {"messages": turns}))


def _assistant(blocks: list[Field]) -> JsonObject:
    reasoning, text, calls = [], [], []
    for block in blocks:
        match block.tag:
            case "thinking":
                reasoning.append(block.need("thinking", str))
            case "text":
                text.append(block.need("text", str))
            case "tool_use":
                arguments = arguments_text(block.get("input", dict))
                calls.append(chat_call(block.need("id", str), block.need("name", str), arguments))
            case other:
                raise block.refusal(f"an assistant's {other!r} block")
    return assistant_message("".join(reasoning), "".join(text), calls)


def _content(turn: Field) -> list[Field]:
    if turn.value.get("role") != "system" and not isinstance(turn.value.get("content"), str):
        turn.need("content", list)
    return turn.blocks("content")


def _system(blocks: list[Field]) -> list[JsonObject]:
    parts = []
    for block in blocks:
        if block.tag != "text":
            raise block.refusal(f"system content of the type {block.tag!r}")
        text = block.need("text", str)
        parts.append(text_part(text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text))
    content = content_of(parts)
    return [{"role": "system", "content": content}] if content else []


def _user(blocks: list[Field]) -> list[JsonObject]:
    results = [
        {
            "role": "tool",
            "tool_call_id": block.need("tool_use_id", str),
            "content": content_of(_parts(block.blocks("content"))),
        }
        for block in blocks
        if block.tag == "tool_result"
    ]
    content = content_of(_parts([block for block in blocks if block.tag != "tool_result"]))
    return [*results, {"role": "user", "content": content}] if content or not results else results


def _parts(blocks: list[Field]) -> list[JsonObject]:
    parts = []
    for block in blocks:
        match block.tag:
            case "text":
                parts.append(text_part(block.need("text", str)))
            case "image":
                url = _image_url(block.child("source"))
                parts.append({"type": "image_url", "image_url": {"url": url}})
            case "document":
                parts += _headings(block, "title", "context") + _document(block.child("source"))
            case "search_result":
                parts += _headings(block, "title", "source") + _parts(block.blocks("content"))
            case "tool_reference":
                parts.append(text_part(TOOL_LOADED + block.need("tool_name", str)))
            case other:
                raise block.refusal(f"a {other!r} block")
    return parts


def _headings(block: Field, *keys: str) -> list[JsonObject]:
    return [text_part(text) for key in keys if (text := block.get(key, str))]


def _image_url(source: Field) -> str:
    if source.tag == "base64":
        return f"data:{source.need('media_type', str)};base64,{source.need('data', str)}"
    if source.tag == "url":
        return source.need("url", str)
    raise source.refusal(f"an image from a {source.tag!r} source")


def _document(source: Field) -> list[JsonObject]:
    if source.tag == "text":
        return [text_part(source.need("data", str))]
    if source.tag == "content":
        return _parts(source.blocks("content"))
    raise source.refusal(f"a document from a {source.tag!r} source", "Send its text instead.")
