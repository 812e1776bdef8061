"""What Messages and Responses share on their way to Chat.

Both write one spelling of Chat, so that a conversation has one prompt whichever way it came.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeVar

from tokentape.model.jsonio import JsonObject, without_nulls
from tokentape.model.messages import as_one_text, calls_of
from tokentape.protocols.base import UntranslatableError

T = TypeVar("T")

SUMMARY_HEADING = "The conversation so far was replaced by this summary:\n\n"

_NAMES = {str: "a string", dict: "an object", list: "a list", bool: "true or false"}


@dataclass(slots=True)
class Field:
    """An object in a request. It knows its place, so that an error can name it."""

    value: JsonObject
    path: str = ""

    def need(self, key: str, kind: type[T]) -> T:
        value = self.value.get(key)
        if not isinstance(value, kind):
            raise UntranslatableError(f"{self.path}{key} must be {_NAMES[kind]}.")
        return value

    def get(self, key: str, kind: type[T]) -> T:
        """Return a field, or the empty value of its kind if it is absent."""
        return kind() if self.value.get(key) is None else self.need(key, kind)

    def child(self, key: str) -> "Field":
        return Field(self.get(key, dict), f"{self.path}{key}.")

    def children(self, key: str) -> Iterator["Field"]:
        items: list[Any] = self.get(key, list)
        for index, item in enumerate(items):
            if not isinstance(item, dict):
                raise UntranslatableError(f"{self.path}{key}.{index} must be an object.")
            yield Field(item, f"{self.path}{key}.{index}.")

    def blocks(self, key: str) -> list["Field"]:
        """Return content blocks. A string is short for one text block."""
        content = self.value.get(key)
        if isinstance(content, str):
            return [Field({"type": "text", "text": content}, f"{self.path}{key}.")]
        return list(self.children(key))

    @property
    def tag(self) -> str:
        return self.need("type", str)

    def refusal(self, what: str, advice: str = "") -> UntranslatableError:
        place = self.path.removesuffix(".")
        return UntranslatableError(
            f"{place}: {what} has no form in Chat Completions. {advice}".rstrip()
        )


Content = str | list[JsonObject]


def converts(convert: Callable[[Any], object], value: Any) -> bool:
    try:
        convert(value)
    except UntranslatableError:
        return False
    return True


def text_part(text: str) -> JsonObject:
    return {"type": "text", "text": text}


def content_of(parts: list[JsonObject], separator: str = "\n") -> Content:
    """Return Chat parts as one string if all are text, since engines join parts differently."""
    if any(part["type"] != "text" for part in parts):
        return parts
    return as_one_text((part["text"] for part in parts), separator)


def chat_tool(name: str, description: Any, parameters: Any, *, strict: bool = False) -> JsonObject:
    """Return a function tool. Templates print it, so the order of its keys is part of a prompt."""
    function = {"name": name, "description": description, "parameters": parameters}
    function["strict"] = strict or None
    return {"type": "function", "function": without_nulls(function)}


def chat_call(call_id: str, name: str, arguments: str) -> JsonObject:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def assistant_message(reasoning: str, text: str, calls: list[JsonObject]) -> JsonObject:
    message: JsonObject = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return message


def arranged(messages: list[JsonObject]) -> list[JsonObject]:
    """Return Chat messages in the order and roles that every template takes.

    Tool results follow the order of their calls, their images move to a user message after them,
    and only the first message is a system message. Nothing crosses an assistant message, so a
    conversation that grows turn by turn gives messages that only grow.
    """
    result: list[JsonObject] = []
    for is_assistant, group in groupby(messages, lambda message: message["role"] == "assistant"):
        run = list(group)
        result += run if is_assistant else _turn(run, result[-1] if result else None)
    return result


def _turn(messages: list[JsonObject], reply: JsonObject | None) -> list[JsonObject]:
    """Arrange what stands between one reply and the next."""
    calls = {call["id"]: place for place, call in enumerate(calls_of(reply or {}))}
    results = [m for m in messages if m["role"] == "tool" and m["tool_call_id"] in calls]
    results.sort(key=lambda result: calls[result["tool_call_id"]])
    others = [m for m in messages if m["role"] != "tool" or m["tool_call_id"] not in calls]
    turn: list[JsonObject] = []
    for message in _with_images_apart(results + others):
        if message["role"] != "system":
            turn.append(message)
        elif reply is None and (not turn or turn[-1]["role"] == "system"):
            turn = [_extended(turn[0], message["content"]) if turn else message]
        else:
            # As a turn of its own, it would make templates drop the reasoning before it.
            host = turn.pop() if turn else {"role": "user", "content": ""}
            turn.append(_extended(host, f"<system>{message['content']}</system>"))
    return turn


def _with_images_apart(messages: list[JsonObject]) -> Iterator[JsonObject]:
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        images = []
        for message in run:
            if is_result and isinstance(parts := message["content"], list):
                images += [part for part in parts if part["type"] != "text"]
                yield message | {"content": content_of([p for p in parts if p["type"] == "text"])}
            else:
                yield message
        if images:
            yield {"role": "user", "content": images}


def _extended(message: JsonObject, text: str) -> JsonObject:
    content = message["content"]
    parts = content if isinstance(content, list) else [text_part(content)]
    return message | {"content": content_of([*parts, text_part(text)], "\n\n")}
