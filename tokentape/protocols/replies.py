"""Reading a Chat reply into the parts that Messages and Responses are both made of."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from tokentape.model import jsonio
from tokentape.model.exchange import NATURAL_FINISHES
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.model.messages import calls_of, reasoning_of
from tokentape.model.names import new_id
from tokentape.protocols.choices import error_code


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


# Looking a member up on its enum is slow enough to show in the cost of a chunk.
_REASONING, _TEXT = Kind.REASONING, Kind.TEXT

LIMIT_FINISHES = ("length", "repetition")
FILTER_FINISH = "content_filter"
PROMPT_LENGTH = "token_route_prompt_tokens"
"""The field in which the token route's first chunk says how long the prompt is."""


@dataclass(slots=True, eq=False)
class Part:
    """One stretch of a reply: reasoning, text, or a call with its arguments."""

    kind: Kind
    pieces: list[str]
    call_id: str = ""
    name: str = ""
    is_cut: bool = False
    """Of a call: the model may not have finished it. Its text is then no JSON object."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Reply:
    """Reads Chat deltas into parts that follow one another, as both protocols stream them.

    Text that is only white space starts no part: it is what parsers leave around tool calls, and
    sent back it would change the prompt.

    Parsers close the JSON of a call that was cut short, and an agent would run half of it. So
    what closes the arguments is held until the reply goes on, or ends by itself.
    """

    def __init__(self, *, continues_text: bool = False) -> None:
        self._continues_text = continues_text
        self.parts: list[Part] = []
        self._blank = ""
        self._calls: dict[Any, Part] = {}
        self._last_index: Any = None
        self._writing: Part | None = None
        """The call that was last added to, unless text has come since."""
        self._held = ""
        self._has_ended = False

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
                is_newest = self._calls[fragment["index"]] is part is self._writing
                text = is_newest and not (reasoning or said) and fragment["function"]["arguments"]
                if self._held or "}" in (text or ""):
                    return ""
            elif reasoning:
                text = not said and part.kind is _REASONING and not self._writing and reasoning
            else:
                text = part.kind is _TEXT and not self._writing and said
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

    def end(self, chat_response: JsonObject, error: str | None) -> list[tuple[Part, str]]:
        """Return what the end adds, once: of a reply that was not streamed, everything."""
        if self._has_ended:
            return []
        self._has_ended, grown = True, []
        if not self.parts:
            self._blank, self._calls = "", {}
            message = as_object(first_choice(chat_response).get("message"))
            calls = [call | {"index": index} for index, call in enumerate(calls_of(message))]
            grown = self._read(message | {"tool_calls": calls})
        if error is None and is_natural_end(chat_response):
            return grown + self._release()
        last, self._writing, self._held = self._writing, None, ""
        for part in self._calls.values():
            is_broken = part.text.strip() and jsonio.load_object(part.text) is None
            part.is_cut = part is last or bool(is_broken)
        if last and not last.text.strip():  # No arguments at all would stand for `{}`.
            last.pieces.append("{")
            grown.append((last, "{"))
        return grown

    def _read(self, delta: JsonObject) -> list[tuple[Part, str]]:
        grown: list[tuple[Part, str]] = []
        if reasoning := reasoning_of(delta):
            # A parser that does not see the prompt takes a prefill's continuation for reasoning.
            grown += self._write(Kind.TEXT if self._continues_text else Kind.REASONING, reasoning)
        if (text := delta.get("content") or delta.get("refusal")) and isinstance(text, str):
            if text.isspace() and not (self.parts and self.parts[-1].kind is Kind.TEXT):
                self._blank += text
            else:
                grown += self._write(Kind.TEXT, self._blank + text)
                self._blank = ""
        for fragment in calls_of(delta) if "tool_calls" in delta else ():
            grown += self._call(fragment)
        return grown

    def _write(self, kind: Kind, text: str) -> list[tuple[Part, str]]:
        released = self._release()
        if not self.parts or self.parts[-1].kind is not kind:
            self.parts.append(Part(kind, []))
        self.parts[-1].pieces.append(text)
        return [*released, (self.parts[-1], text)]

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
        if part.name:
            return [grown for grown in self._arguments(part, text) if grown[1]] if text else []
        # A call cannot be announced without its name.
        part.pieces.append(text)
        part.name = function.get("name") or ""
        if not part.name:
            return []
        part.call_id = part.call_id or new_id("call")
        self.parts.append(part)
        self._blank = ""
        text, part.pieces = part.text, []
        return self._arguments(part, text)

    def _arguments(self, part: Part, text: str) -> list[tuple[Part, str]]:
        released = [] if part is self._writing else self._release()
        text = ready = self._held + text
        if text.rstrip().endswith("}"):
            ready = text.rstrip("}] \t\r\n").removesuffix('"')
        self._writing, self._held = part, text[len(ready) :]
        part.pieces.append(ready)
        return [*released, (part, ready)]

    def _release(self) -> list[tuple[Part, str]]:
        part, text, self._writing, self._held = self._writing, self._held, None, ""
        if not (part and text):
            return []
        part.pieces.append(text)
        return [(part, text)]


def first_choice(body: JsonObject) -> JsonObject:
    choices = objects(body.get("choices"))
    return choices[0] if choices else {}


def prompt_length(chunk: JsonObject) -> int:
    """Return the prompt's length if a stream's first chunk tells it, and otherwise 0."""
    ids, length = chunk.get("prompt_token_ids"), chunk.get(PROMPT_LENGTH)
    return len(ids) if isinstance(ids, list) else length if isinstance(length, int) else 0


def stop_string(chat_response: JsonObject) -> str | None:
    """Return the request's stop string that ended the reply, if one did."""
    choice = first_choice(chat_response)
    matched = choice.get("stop_reason") or choice.get("matched_stop")
    return matched if isinstance(matched, str) else None


def is_natural_end(chat_response: JsonObject) -> bool:
    finish = first_choice(chat_response).get("finish_reason")
    return finish in NATURAL_FINISHES and not stop_string(chat_response)


def failure_of(chat_response: JsonObject, error: str | None) -> str | None:
    """Return why a reply is no answer. A finish reason that is not known is such a reason."""
    finish = first_choice(chat_response).get("finish_reason")
    if error is None and finish in (*NATURAL_FINISHES, *LIMIT_FINISHES, FILTER_FINISH):
        return None
    return error or f"The engine ended the reply early, with the finish reason {finish!r}."


def error_status(chat_response: JsonObject) -> int:
    """Return the HTTP status that a failed reply stands for."""
    # Engines report some bad requests only inside a stream, with the status as the code.
    code = error_code(chat_response)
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
