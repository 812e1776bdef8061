"""The system prompt and turns of a Messages request, as Chat messages."""

import json
from itertools import groupby

from tokentape.model.jsonio import JsonObject
from tokentape.protocols.fields import Node
from tokentape.protocols.translating import (
    arranged,
    assistant_message,
    chat_call,
    content_of,
    converts,
    text_part,
)

# Claude Code's first system block. It is meant for Anthropic's servers, and differs by request.
_BILLING_LINE = "x-anthropic-billing-header:"


def chat_messages(request: Node) -> list[JsonObject]:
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


def outline(request: JsonObject) -> list[JsonObject]:
    turns = []
    for turn in Node(request).children("messages"):
        alone = (turn.value | {"content": [block.value]} for block in _content(turn))
        kept = [t for t in alone if converts(chat_messages, Node({"messages": [t]}))]
        turns.append(turn.value | {"content": [t["content"][0] for t in kept]})
    return chat_messages(Node(request | {"messages": turns}))


def _assistant(blocks: list[Node]) -> JsonObject:
    reasoning, text, calls = [], [], []
    for block in blocks:
        match block.tag:
            case "thinking":
                reasoning.append(block.need("thinking", str))
            case "text":
                text.append(block.need("text", str))
            case "tool_use":
                arguments = json.dumps(block.get("input", dict), ensure_ascii=False)
                calls.append(chat_call(block.need("id", str), block.need("name", str), arguments))
            case other:
                raise block.refusal(f"an assistant's {other!r} block")
    return assistant_message("".join(reasoning), "".join(text), calls)


def _content(turn: Node) -> list[Node]:
    if not isinstance(turn.value.get("content"), str):
        turn.need("content", list)
    return turn.blocks("content")


def _system(blocks: list[Node]) -> list[JsonObject]:
    parts = []
    for block in blocks:
        if block.tag != "text":
            raise block.refusal(f"system content of the type {block.tag!r}")
        text = block.need("text", str)
        parts.append(text_part(text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text))
    content = content_of(parts)
    return [{"role": "system", "content": content}] if content else []


def _user(blocks: list[Node]) -> list[JsonObject]:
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


def _parts(blocks: list[Node]) -> list[JsonObject]:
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
                parts.append(text_part(f"Tool loaded: {block.need('tool_name', str)}"))
            case other:
                raise block.refusal(f"a {other!r} block")
    return parts


def _headings(block: Node, *keys: str) -> list[JsonObject]:
    return [text_part(text) for key in keys if (text := block.get(key, str))]


def _image_url(source: Node) -> str:
    if source.tag == "base64":
        return f"data:{source.need('media_type', str)};base64,{source.need('data', str)}"
    if source.tag == "url":
        return source.need("url", str)
    raise source.refusal(f"an image from a {source.tag!r} source")


def _document(source: Node) -> list[JsonObject]:
    if source.tag == "text":
        return [text_part(source.need("data", str))]
    if source.tag == "content":
        return _parts(source.blocks("content"))
    raise source.refusal(f"a document from a {source.tag!r} source", "Send its text instead.")
