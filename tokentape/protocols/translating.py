"""What Messages and Responses share on their way to Chat and back.

Both write one spelling of Chat, so that a conversation has one prompt whichever way it came.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import groupby
from typing import Any

from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.model.messages import calls_of, reasoning_of
from tokentape.model.names import new_id
from tokentape.protocols.base import UntranslatableError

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
    return separator.join(part["text"] for part in parts if part["text"])


def chat_tool(name: str, description: Any, parameters: Any, *, strict: bool = False) -> JsonObject:
    """Return a function tool. Templates print it, so the order of its keys is part of a prompt."""
    function = {"name": name, "description": description, "parameters": parameters}
    function["strict"] = strict or None
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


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


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


# Looking a member up on its enum is slow enough to show in the cost of a chunk.
_REASONING, _TEXT = Kind.REASONING, Kind.TEXT


@dataclass(slots=True, eq=False)
class Part:
    """One stretch of a reply: reasoning, text, or a call with its arguments."""

    kind: Kind
    pieces: list[str]
    call_id: str = ""
    name: str = ""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Reply:
    """Reads Chat deltas into parts that follow one another, as both protocols stream them.

    Text that is only white space starts no part: it is what parsers leave around tool calls, and
    sent back it would change the prompt.
    """

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self._blank = ""
        self._calls: dict[Any, Part] = {}
        self._last_index: Any = None

    @classmethod
    def of(cls, chat_response: JsonObject) -> "Reply":
        """Read a whole response."""
        reply = cls()
        message = as_object(first_choice(chat_response).get("message"))
        calls = [call | {"index": index} for index, call in enumerate(calls_of(message))]
        reply._read(message | {"tool_calls": calls})
        return reply

    def extend(self, chunk: JsonObject) -> str:
        """Take a chunk that only adds to the newest part, and return its text.

        Nearly every chunk is one, so this is the short way. For any other it changes nothing and
        returns "", and the chunk is for `add`.
        """
        try:
            part, delta = self.parts[-1], chunk["choices"][0]["delta"]
            reasoning = delta.get("reasoning") or delta.get("reasoning_content")
            said = delta.get("content") or delta.get("refusal")
            if calls := delta.get("tool_calls"):
                (fragment,) = calls
                is_newest = self._calls[fragment["index"]] is part and not (reasoning or said)
                text = is_newest and fragment["function"]["arguments"]
            elif reasoning:
                text = not said and part.kind is _REASONING and reasoning
            else:
                text = part.kind is _TEXT and said
        except (LookupError, TypeError, AttributeError, ValueError):
            return ""
        if not (text and isinstance(text, str)):
            return ""
        part.pieces.append(text)
        return text

    def add(self, chunk: JsonObject) -> list[tuple[Part, str]]:
        """Return each part that a chunk starts or extends, with its new text, which may be empty.

        The part is the newest one, unless an upstream interleaves the arguments of its calls.
        """
        delta = first_choice(chunk).get("delta")
        return self._read(delta) if delta and isinstance(delta, dict) else []

    def _read(self, delta: JsonObject) -> list[tuple[Part, str]]:
        grown = []
        if reasoning := reasoning_of(delta):
            grown.append(self._write(Kind.REASONING, reasoning))
        if (text := delta.get("content") or delta.get("refusal")) and isinstance(text, str):
            if text.isspace() and not (self.parts and self.parts[-1].kind is Kind.TEXT):
                self._blank += text
            else:
                grown.append(self._write(Kind.TEXT, self._blank + text))
                self._blank = ""
        for fragment in calls_of(delta) if "tool_calls" in delta else ():
            grown += self._call(fragment)
        return grown

    def _write(self, kind: Kind, text: str) -> tuple[Part, str]:
        if not self.parts or self.parts[-1].kind is not kind:
            self.parts.append(Part(kind, []))
        self.parts[-1].pieces.append(text)
        return self.parts[-1], text

    def _call(self, fragment: JsonObject) -> Iterable[tuple[Part, str]]:
        index = fragment.get("index")
        if not isinstance(index, int):
            index = fragment.get("id") or self._last_index
        self._last_index = index
        function = as_object(fragment.get("function"))
        part = self._calls.get(index) or self._calls.setdefault(index, Part(Kind.CALL, []))
        part.call_id = part.call_id or fragment.get("id") or ""
        text = function.get("arguments") or ""
        if not isinstance(text, str):
            text = jsonio.dumps(text).decode()
        part.pieces.append(text)
        if part.name:
            return [(part, text)] if text else []
        # A call cannot be announced without its name.
        part.name = function.get("name") or ""
        if not part.name:
            return []
        part.call_id = part.call_id or new_id("call")
        self.parts.append(part)
        self._blank = ""
        return [(part, part.text)]


def first_choice(body: JsonObject) -> JsonObject:
    choices = objects(body.get("choices"))
    return choices[0] if choices else {}


def error_status(chat_response: JsonObject) -> int:
    """Return the HTTP status that a failed reply stands for."""
    # Engines report some bad requests only inside a stream, with the status as the code.
    code = (as_object(chat_response.get("error")) or chat_response).get("code")
    if isinstance(code, int) and code >= 400:
        return code
    return 503 if first_choice(chat_response).get("finish_reason") == "abort" else 500


@dataclass(frozen=True, slots=True)
class Usage:
    prompt: int
    """All of the prompt, cached or not."""
    cached: int
    output: int
    reasoning: int

    @classmethod
    def of(cls, chat_response: JsonObject) -> "Usage":
        usage = as_object(chat_response.get("usage"))
        counts = (
            usage.get("prompt_tokens"),
            as_object(usage.get("prompt_tokens_details")).get("cached_tokens"),
            usage.get("completion_tokens"),
            as_object(usage.get("completion_tokens_details")).get("reasoning_tokens")
            or usage.get("reasoning_tokens"),
        )
        return cls(*(count if isinstance(count, int) else 0 for count in counts))
