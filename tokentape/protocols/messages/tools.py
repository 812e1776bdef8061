"""The tools of a Messages request, as Chat fields."""

import json

from tokentape.model.jsonio import JsonObject, objects
from tokentape.protocols.fields import Node
from tokentape.protocols.translating import chat_tool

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
