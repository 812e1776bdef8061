"""A data set's conversation, in any of its usual spellings, as Chat.

A line that is plain Chat is left as it is, since the ids of its calls are made from it. What
depends on the template, such as a think block in the text, is settled when the line is rendered.
"""

import json
import re
from contextlib import suppress
from itertools import groupby
from typing import Any

from tokentape.formats.dump import Chat, Reply
from tokentape.model import jsonio
from tokentape.model.images import is_surely_media, kind_of
from tokentape.model.jsonio import JsonObject, as_object, objects, without_nulls
from tokentape.model.messages import (
    REASONING_FIELDS,
    TEXT_PARTS,
    arguments_text,
    calls_of,
    text_of,
    with_reasoning_apart,
    without_spaces,
)
from tokentape.protocols.base import UntranslatableError
from tokentape.protocols.messages.request import chat_messages, chat_tools
from tokentape.protocols.translating import Field, content_of, text_part

_LISTS = ("messages", "conversations", "conversation")
_SETTINGS = ("model", "parallel_tool_calls", "chat_template_kwargs")
_MEDIA_COLUMNS = ("images", "image", "videos", "video", "audios")

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_CALLING = "function_call"
"""The role of a turn whose text is the JSON of its calls."""
_OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), _CALLING),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"),
    "ipython": "tool",
}
_SAID = {"content", "tool_calls", "function_call", "refusal", *REASONING_FIELDS}
_KNOWN = {*_SAID, "role", "name", "tool_call_id"}

_TRAINS = (
    "weight",
    "step_loss_mask",
    "loss_mask",
    "loss_weight",
    "loss",
    "train",
    "training",
    "trainable",
)
_MASKS = (*_TRAINS, "masked")
_LIKE_A_MASK = re.compile(
    r"^(?:loss|mask)_|(?:^|_)(?:loss|masks?|weights?|train(?:ing)?_details?)$"
)
_LIKE_CALLS = re.compile(r"(?:tool|function)_?(?:calls?|uses?)")
_TOOL_RESPONSE = "<tool_response>"
_NOT_JSON = "its text is not JSON. Python's spelling, with single quotes, is not read"

_IN_TEXT_PARTS = {"type", "text", "value", "refusal", "cache_control"}
_BLOCKS = ("tool_use", "tool_result", "redacted_thinking", "document", "search_result")
"""Only Anthropic's messages have these."""


def has_chat(row: JsonObject) -> bool:
    return not row.keys().isdisjoint(_LISTS) or {"prompt", "completion"} <= row.keys()


def read_chat(row: JsonObject, unread: set[str]) -> Chat:
    """Take the conversation's fields out of a row. Raise ValueError, naming the cause.

    The names of the messages' fields that no template is given are added to `unread`.
    """
    for name in _MEDIA_COLUMNS:
        if parsed(row.get(name)):
            raise ValueError(f"{name} beside the messages cannot be read. Give image_url parts")
    if row.get("kto_tag") is False or row.get("label") is False:
        cause = "its label is false, which in KTO marks a reply to avoid"
        raise ValueError(f"{cause}. If it means something else, move it into metadata")
    is_sharegpt = "conversations" in row
    turns = _turns(row)
    weights = [_weight(number, turn) for number, turn in enumerate(turns, 1)]
    if mask := parsed(row.pop("loss_mask", None)):
        if not (isinstance(mask, list) and len(mask) == len(turns) and all(map(_is_bit, mask))):
            raise ValueError("loss_mask must have a 0 or a 1 for each message")
        weights = [own and bool(bit) for own, bit in zip(weights, mask, strict=True)]
    for number, turn in enumerate(turns, 1):
        unread.update(_unread_in(number, turn))
    system = parsed(row.pop("system", None), only_blocks=True)
    try:
        tools = _tools(row, turns, is_sharegpt=is_sharegpt)
        is_anthropic = any(_is_block(p) for turn in turns for p in objects(turn["content"]))
        pairs = (_from_blocks if is_anthropic else _from_turns)(turns, weights, tools or [])
        opening = chat_messages(Field({"system": system, "messages": []}))
    except UntranslatableError as error:
        raise ValueError(str(error)) from None
    if opening and not (pairs and _is_same_system(opening[0], pairs[0][0])):
        pairs.insert(0, (opening[0], False))
    request = {name: row.pop(name) for name in _SETTINGS if name in row}
    if not isinstance(request.get("model", ""), str):
        raise ValueError("model must be text")
    if "chat_template_kwargs" in request:
        request["chat_template_kwargs"] = parsed(request["chat_template_kwargs"]) or {}
        if not isinstance(request["chat_template_kwargs"], dict):
            raise ValueError("chat_template_kwargs must be an object")
    messages = [message for message, _ in pairs]
    trained = [
        n for n, (m, weight) in enumerate(pairs) if n and weight and m["role"] == "assistant"
    ]
    if not trained:
        raise ValueError("there is no assistant message to learn from")
    if trained[-1] + 1 < len(messages):
        unread.add("what follows the last trained reply")
    replies = {n: Reply(f"message {n + 1}") for n in trained}
    return Chat(request | without_nulls({"tools": tools}), messages, replies)


def parsed(value: Any, *, only_blocks: bool = False) -> Any:
    """Return the structure that a column holds as JSON text, and any other value as it is."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        found = jsonio.loads_exact(value) if value.strip() else None
        is_wanted = _are_parts(found) if only_blocks else isinstance(found, dict | list | None)
        return found if is_wanted else value
    return value


def fields_of(given: JsonObject) -> JsonObject:
    """Tables write null for whatever key some other row has."""
    return {key.strip().lower(): value for key, value in given.items() if value is not None}


def list_in(row: JsonObject, name: str) -> list[Any]:
    """Take a list out of a row. It or its items may be JSON text."""
    value = parsed(row.pop(name, None))
    if not isinstance(value, list | None):
        is_broken = isinstance(value, str) and value.lstrip().startswith("[")
        raise ValueError(f"{name} must be a list" + f", and {_NOT_JSON}" * is_broken)
    return list(map(parsed, value or []))


def _unread_in(number: int, turn: JsonObject) -> set[str]:
    """Name a turn's unknown fields, but refuse a reply that would be trained without its point."""
    others = filled_keys(turn, _KNOWN)
    if others and turn["role"] == "assistant":
        if not any(map(turn.get, _SAID)):
            raise ValueError(f"message {number} has no content, and {others[0]} cannot be read")
        for name in filter(_LIKE_CALLS.fullmatch, others):
            raise ValueError(f"message {number} has {name}, which cannot be read. Give tool_calls")
    texts = (part for part in objects(turn["content"]) if str(part.get("type")) in TEXT_PARTS)
    in_parts = {
        f"a text part's {key}" for part in texts for key in filled_keys(part, _IN_TEXT_PARTS)
    }
    return in_parts | {f"a message's {key}" for key in others}


def filled_keys(item: JsonObject, known: set[str]) -> list[str]:
    """Return the unknown keys that hold anything."""
    return sorted(key for key in item.keys() - known if item[key] not in ("", [], {}, None))


def _turns(row: JsonObject) -> list[JsonObject]:
    context = 0
    if names := [name for name in _LISTS if name in row]:
        given = list_in(row, next(filter(row.get, names), names[0]))
    else:
        given = _side(row, "prompt", "user")
        context = len(given)
        given += _side(row, "completion", "assistant")
    turns = [_turn(number, as_object(turn)) for number, turn in enumerate(given, 1)]
    _parse_contents(turns)
    return [turn | {"masked": True} for turn in turns[:context]] + turns[context:]


def _side(row: JsonObject, name: str, role: str) -> list[Any]:
    value = parsed(row[name])
    items = map(as_object, map(parsed, value)) if isinstance(value, list) else ()
    if any("role" in item or "from" in item for item in items):
        return list_in(row, name)
    return [{"role": role, "content": row.pop(name)}]


def _turn(number: int, given: JsonObject) -> JsonObject:
    turn = fields_of(given)
    for name, theirs in (("role", "from"), ("content", "value")):
        if name not in turn and theirs in turn:
            turn[name] = turn.pop(theirs)
    role = str(turn.get("role")).strip().lower()
    if role not in _ROLES and role not in _OTHER_ROLES:
        raise ValueError(f"message {number} needs a role, one of: {', '.join(_ROLES)}")
    if not turn.keys() & _SAID and "content" not in given:
        raise ValueError(f"message {number} has no content")
    turn = {"content": None} | turn | {"role": _OTHER_ROLES.get(role, role)}
    if "from" in given and role == "tool" and str(turn["content"]).startswith(_TOOL_RESPONSE):
        turn["role"] = "user"  # Hermes has wrapped it as a template would, a second time.
    if turn["role"] in ("tool", _CALLING) and not _is_content(turn["content"]):
        turn["content"] = json.dumps(turn["content"], ensure_ascii=False)
    if not isinstance(turn["content"], str | list | None):
        raise ValueError(f"the content of message {number} must be text or a list of parts")
    return turn


def _is_content(value: Any) -> bool:
    """Else it is a tool's result, or its call, as a JSON value."""
    if isinstance(value, list):
        return _are_parts(value) or not value
    return isinstance(value, str | None)


def _parse_contents(turns: list[JsonObject]) -> None:
    """Text can hold JSON too, so it stands for parts only if the whole conversation says so."""
    texts = [turn for turn in turns if isinstance(turn["content"], str)]
    values = [parsed(turn["content"], only_blocks=True) for turn in texts]
    lists = [value for value in values if isinstance(value, list)]
    quoted = [_quoted(value) for value in values]
    spoken = [turn for turn in turns if turn["content"] not in (None, [])]
    is_all = len(lists) + sum(text is not None for text in quoted) == len(spoken)
    has_calls = any(part["type"] == "tool_result" for parts in lists for part in parts)
    if lists and (is_all or has_calls):
        for turn, value, text in zip(texts, values, quoted, strict=True):
            turn["content"] = text if is_all and text is not None else value


def _quoted(value: Any) -> str | None:
    with suppress(ValueError):
        if isinstance(value, str) and value.startswith('"'):
            return str(jsonio.loads_exact(value))
    return None


def _are_parts(value: Any) -> bool:
    known = (*TEXT_PARTS, *_BLOCKS, "thinking", "reasoning", "tool_call")
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(
        p.get("type") in known or is_surely_media(p) for p in map(as_object, value)
    )


def _is_bit(value: Any) -> bool:
    return value in (0, 1)


def _weight(number: int, turn: JsonObject) -> bool:
    """Take a turn's masks out of it, and return whether all of them let it be trained."""
    given = {name: turn.pop(name) for name in _MASKS if name in turn}
    for name, value in given.items():
        if not _is_bit(value):
            raise ValueError(f"the {name} of message {number} must be 0 or 1, without quotes")
    holders = [turn, *objects(turn["content"])] if turn["role"] in ("assistant", _CALLING) else []
    for name in (key for one in holders for key in one if one[key] not in (None, [], {})):
        if _LIKE_A_MASK.search(name) or name in _MASKS:
            cause = f"message {number} has {name}, a mask that cannot be read"
            raise ValueError(f"{cause}. Give each assistant message a weight of 0 or 1")
    return all(bool(value) is (name in _TRAINS) for name, value in given.items())


def _is_block(part: JsonObject) -> bool:
    return part.get("type") in _BLOCKS or (part.get("type") == "image" and "source" in part)


def _from_blocks(
    turns: list[JsonObject], weights: list[bool], tools: list[JsonObject]
) -> list[tuple[JsonObject, bool]]:
    """Translate as the proxy does, where each run of assistant messages becomes one."""
    sent, replies = [], []
    for number, turn in enumerate(turns, 1):
        if mixed := sorted(name for name in _SAID - {"content"} if turn.get(name)):
            raise ValueError(f"message {number} has {mixed[0]} beside Anthropic's blocks")
        blocks = turn["content"]
        if isinstance(blocks, list):
            blocks = [_with_input(block, tools) for block in blocks]
        sent.append({"role": turn["role"], "content": blocks})
    for role, run in groupby(zip(turns, weights, strict=True), lambda pair: pair[0]["role"]):
        if role == "assistant":
            replies.append(_one_weight({weight for _, weight in run}))
    messages = chat_messages(Field({"messages": sent}))
    return [(m, m["role"] == "assistant" and replies.pop(0)) for m in messages]


def _with_input(block: Any, tools: list[JsonObject]) -> Any:
    if "input" not in as_object(block):
        return block
    return block | {"input": parsed(_without_filling(block["input"], block.get("name"), tools))}


def _one_weight(weights: set[bool]) -> bool:
    if len(weights) > 1:
        raise ValueError("the messages of one assistant turn differ in whether they are trained")
    return weights.pop()


def _from_turns(
    turns: list[JsonObject], weights: list[bool], tools: list[JsonObject]
) -> list[tuple[JsonObject, bool]]:
    pairs: list[tuple[JsonObject, bool]] = []
    for number, (turn, weight) in enumerate(zip(turns, weights, strict=True), 1):
        message = _message(number, turn, tools)
        before, its = pairs[-1] if pairs else ({}, weight)
        says_more = message["content"] or message.get("reasoning_content")
        if turn["role"] == _CALLING and before.get("role") == "assistant" and not says_more:
            calls = calls_of(before) + calls_of(message)
            pairs[-1] = before | {"tool_calls": calls}, _one_weight({its, weight})
        else:
            pairs.append((message, weight))
    return pairs


def _message(number: int, turn: JsonObject, tools: list[JsonObject]) -> JsonObject:
    message = dict(turn)
    calls = list_in(message, "tool_calls") if message.get("tool_calls") else []
    older = parsed(message.pop("function_call", None))
    # Some gateways repeat the first call in the older field.
    if older and all(older != as_object(call).get("function") for call in calls):
        calls.append(older)
    if turn["role"] == _CALLING:
        message = with_reasoning_apart(message)
        if isinstance(given := parsed(text_of(message)), str):
            raise ValueError(f"message {number} names no function: {_NOT_JSON}")
        calls += given if isinstance(given, list) and given else [given]
        message |= {"role": "assistant", "content": None}
    elif isinstance(message["content"], list):
        message |= _from_parts(number, message, calls)
    thoughts = [message[name] for name in REASONING_FIELDS if message.get(name)]
    if not all(isinstance(thought, str) for thought in thoughts):
        raise ValueError(f"the reasoning of message {number} must be text")
    if (calls or thoughts) and message["role"] != "assistant":
        raise ValueError(f"message {number} has calls or reasoning, but is not the assistant's")
    return message | ({"tool_calls": [_call(number, c, tools) for c in calls]} if calls else {})


def _from_parts(number: int, message: JsonObject, calls: list[Any]) -> JsonObject:
    """Return the content and the reasoning, and add to the calls."""
    kept, thoughts = [], []
    for given in message["content"]:
        part = text_part(given) if isinstance(given, str) else as_object(parsed(given))
        kind = str(part.get("type"))
        value = next(iter(jsonio.fields_set(part, kind, "text", "value").values()), None)
        if kind == "thinking" and objects(value):  # Mistral nests text parts in it.
            value = text_of({"content": value})
        if kind in TEXT_PARTS and isinstance(value, str):
            is_usual = part.get(TEXT_PARTS[kind]) == value and part.get("value") is None
            kept.append(part if is_usual else text_part(value))
        elif kind in ("thinking", "reasoning") and isinstance(value, str):
            thoughts.append(value)
        elif kind == "tool_call" and value is not None:
            calls.append(parsed(value))
        elif kind_of(part) and without_nulls(part).keys() - {"type"}:
            kept.append(part)
        else:
            fields = ", ".join(without_nulls(part)) or "none"
            what = f"a content part of the type {kind!r} with the fields {fields}"
            raise ValueError(f"message {number} has {what}, which cannot be read")
    if thoughts and any(map(message.get, REASONING_FIELDS)):
        raise ValueError(f"message {number} has reasoning both in its content and beside it")
    if kept == message["content"]:
        return {}
    is_text = all(part.get("type") == "text" for part in kept)
    reasoning = {"reasoning_content": "".join(thoughts)} if thoughts else {}
    return {"content": content_of(kept) if is_text else kept} | reasoning


def _call(number: int, given: Any, tools: list[JsonObject]) -> JsonObject:
    call = as_object(given)
    if call.get("custom"):
        return call
    if call.get("function") is None:
        function = without_nulls({k: v for k, v in call.items() if k not in ("id", "type")})
        call = jsonio.fields_set(call, "id") | {"type": "function", "function": function}
    function = as_object(parsed(call["function"]))
    if not (function.get("name") and isinstance(function["name"], str)):
        raise ValueError(f"a tool call of message {number} names no function")
    # The OpenAI SDK's `parse` repeats the arguments.
    if others := sorted(without_nulls(function).keys() - {"name", "arguments", "parsed_arguments"}):
        raise ValueError(f"a tool call of message {number} has {others[0]}, which cannot be read")
    if function.get("arguments") is not None:
        own = _without_filling(function["arguments"], function["name"], tools)
        function = function | {"arguments": own}
    elif call.get("arguments"):
        raise ValueError(f"a tool call of message {number} has its arguments outside its function")
    if given is not call and not isinstance(arguments := function.get("arguments", {}), str):
        function = function | {"arguments": arguments_text(arguments)}
    # Encoded twice, they would be trained as one quoted text.
    if (inner := _quoted(function.get("arguments"))) and jsonio.load_object(inner) is not None:
        function = function | {"arguments": inner}
    return call | {"function": function}


def _tools(
    row: JsonObject, turns: list[JsonObject], *, is_sharegpt: bool
) -> list[JsonObject] | None:
    if "tools" not in row and "functions" not in row:
        return None
    tools = read_tools(list_in(row, "tools") or list_in(row, "functions"), turns)
    return None if is_sharegpt and turns and _lists_tools(turns[0], tools) else tools


def _lists_tools(turn: JsonObject, tools: list[JsonObject]) -> bool:
    """Hermes has its tools both in their column and in the system text."""
    listed = text_of(turn).partition("<tools>")[2] if turn["role"] == "system" else ""
    names = (as_object(tool.get("function")).get("name") for tool in tools)
    return bool(listed) and all(str(name) in listed for name in names)


def read_tools(given: list[Any], turns: list[JsonObject]) -> list[JsonObject]:
    if objects(given) != given:
        raise ValueError("each tool must be an object")
    tools = [_parsed_tool(tool) for tool in given]
    if any("input_schema" in tool for tool in tools):
        fields, hosted = chat_tools(Field({"tools": tools, "messages": turns}))
        if hosted:
            raise ValueError(f"the tool {hosted[0]!r} is run by Anthropic, and has no schema")
        tools = fields.get("tools", [])
    tools = [_wrapped(tool) for tool in tools]
    return list(map(_without_nulls, tools)) if _is_filled(tools) else tools


def _parsed_tool(tool: JsonObject) -> JsonObject:
    nested = {k: parsed(tool[k]) for k in ("function", "parameters", "input_schema") if k in tool}
    if isinstance(nested.get("function"), dict):
        nested["function"] = _parsed_tool(nested["function"])
    return tool | nested


def _wrapped(tool: JsonObject) -> JsonObject:
    """The older `functions`, and the tools of Responses, are the function alone."""
    if "function" in tool or "name" not in tool:
        return tool
    return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}


def _properties(tool: JsonObject) -> JsonObject:
    return as_object(as_object(as_object(tool.get("function")).get("parameters")).get("properties"))


def _is_filled(tools: list[JsonObject]) -> bool:
    """JSON that was saved from a table gives a tool the parameters of all others, as null."""
    return any(schema is None for tool in tools for schema in _properties(tool).values())


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in without_nulls(value).items()}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _without_filling(arguments: Any, name: Any, tools: list[JsonObject]) -> Any:
    """It does the same to arguments. A null one that the tool does not take is such."""
    own = [tool for tool in tools if as_object(tool.get("function")).get("name") == name]
    if not (name and own and isinstance(arguments, dict)):
        return arguments
    # xLAM lists the parameters with no schema around them.
    taken = _properties(own[0]) or as_object(own[0]["function"].get("parameters"))
    return {key: value for key, value in arguments.items() if value is not None or key in taken}


def _is_same_system(one: JsonObject, other: JsonObject) -> bool:
    return other["role"] == "system" and without_spaces(one) == without_spaces(other)
