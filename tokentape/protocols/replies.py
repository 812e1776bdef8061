"""Reading a Chat reply into the parts that Messages and Responses are both made of."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.model.messages import calls_of, reasoning_of
from tokentape.model.names import new_id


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
