"""Finding the assistant turns in a rendering.

Marks show the bodies. What a template writes around them is learned by rendering a few short
conversations, and is then looked for in unmarked text only, so a body cannot pass for it.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import takewhile

from tokentape.model.jsonio import JsonObject
from tokentape.model.marked import Mark, marks_of, plain
from tokentape.model.record import SpanKind
from tokentape.tokenization.failures import AttributionError, AttributionFailure

TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]"
_PIECE = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
_BLANK_LINES = re.compile(r"\s*\n")
# A text turn does not show the tokens with which these families end a tool call.
_TOOL_TERMINATORS = ("<|call|>", "<|eom_id|>", "<|observation|>", "<|tool_response>")

_USER = {"role": "user", "content": "Question"}
_REPLY = {"role": "assistant", "content": "Answer"}
_REASONED = _REPLY | {"reasoning": "Thought"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": "{}"}}
_LEADS: dict[str, list[JsonObject]] = {
    "user": [_USER],
    "tool": [
        _USER,
        {"role": "assistant", "content": "", "tool_calls": [_CALL]},
        {"role": "tool", "content": "Result", "tool_call_id": "call00001", "name": "f"},
    ],
}

Probe = Callable[[list[JsonObject], bool], str]
"""Renders messages, with or without the generation prompt."""


@dataclass(frozen=True, slots=True)
class AssistantTurn:
    """Character positions. What lies in `start:end` is what a model would have emitted."""

    message: int
    header_end: int
    prefill: str
    """What the generation prompt adds to the header. A template may drop it from an old turn."""
    start: int
    body_end: int
    """Where the terminator begins. It equals `end` if there is none."""
    end: int

    def after_blank_lines(self, text: str, at: int) -> int:
        blank = _BLANK_LINES.match(text, at, self.body_end)
        return blank.end() if blank else at


@dataclass(frozen=True, slots=True)
class _Opening:
    headers: list[str]
    """All that stands between a body and the turn, then ever less of that."""
    prefill: str


class TurnShape:
    def __init__(self, probe: Probe, eos_token: str | None) -> None:
        self._openings = {"user": _opening(probe, _LEADS["user"])}
        try:
            self._openings["tool"] = _opening(probe, _LEADS["tool"])
        except AttributionError:
            self._openings["tool"] = self._openings["user"]
        known = {*_terminators(probe), *_TOOL_TERMINATORS, eos_token}
        self.terminators = frozenset(token for token in known if token)
        self._terminator = re.compile("|".join(map(re.escape, sorted(self.terminators))))

    def find(self, text: str, marks: list[Mark], roles: list[str]) -> list[AssistantTurn]:
        marks = list(_without_strays(marks))
        starts = [mark.start for mark in marks]
        last_ends = {mark.label.message: mark.end for mark in marks}
        firsts = {mark.label.message: at for at, mark in reversed(list(enumerate(marks)))}
        turns: list[AssistantTurn] = []
        for index in (index for index, role in enumerate(roles) if role == "assistant"):
            low = turns[-1].end if turns else 0
            previous = roles[index - 1] if index else "user"
            if index in firsts:
                first = firsts[index]
                low = max(low, marks[first - 1].end if first else 0)
            else:
                low = max(low, 0 if previous == "assistant" else last_ends.get(index - 1, 0))
                first = bisect_left(starts, low)
                while first < len(marks) and starts[first] == low == marks[first].end:
                    first += 1
            last = first
            while last < len(marks) and marks[last].label.message == index:
                last += 1
            high = starts[last] if last < len(marks) else len(text)
            opening = self._openings.get(previous, self._openings["user"])
            if turn := self._turn(text, index, opening, marks[first:last], low, high):
                turns.append(turn)
            elif any(mark.end > mark.start for mark in marks[first:last]):
                detail = f"No role header stands before message {index}."
                raise AttributionError(AttributionFailure.AMBIGUOUS_BOUNDARY, detail)
        return turns

    def _turn(
        self, text: str, index: int, opening: _Opening, own: list[Mark], low: int, high: int
    ) -> AssistantTurn | None:
        first = own[0].start if own else high
        for header in opening.headers:
            if (found := text.find(header, low, first)) >= 0:
                break
        else:
            # A template may run two assistant messages together.
            if not (own and low == first):
                return None
            found, header = low, ""
        start = header_end = found + len(header)
        if text.startswith(opening.prefill, start, first):
            start += len(opening.prefill)
        # The last marks may be a tool's name in the header of its result.
        for gap_start, gap_end in _gaps_from_the_last(own, start, high):
            if match := self._terminator.search(text, gap_start, gap_end):
                return AssistantTurn(index, header_end, opening.prefill, start, *match.span())
        if not own:
            return None
        end = _unterminated_end(text, own[-1], high)
        return AssistantTurn(index, header_end, opening.prefill, start, end, end)


def _without_strays(marks: list[Mark]) -> Iterable[Mark]:
    """Gemma 4 writes the text beside a call after its results. An empty one shows no boundary."""
    latest = 0
    for mark in marks:
        message = mark.label.message or 0
        if mark.end > mark.start or message >= latest:
            yield mark
        latest = message if mark.label.kind is SpanKind.TOOL_RESULT else latest


def _gaps_from_the_last(own: list[Mark], start: int, high: int) -> Iterable[tuple[int, int]]:
    for mark in reversed(own):
        yield mark.end, high
        if not mark.label.is_name:
            return
        high = mark.start
    yield start, high


def _unterminated_end(text: str, last: Mark, high: int) -> int:
    """What ends the whole text closes the last call. Elsewhere, the next header follows."""
    return len(text.rstrip()) if high == len(text) > last.end else last.end


def _opening(probe: Probe, lead: list[JsonObject]) -> _Opening:
    prompt = _after(probe(lead, True), len(lead) - 1)
    shared = _shared(prompt, _after(probe([*lead, _REPLY, _USER], True), len(lead) - 1))
    shared = _shared(shared, _after(probe([*lead, _REASONED], False), len(lead) - 1))
    ends = ("".join(shared[at:]) for at in range(1, len(shared)))
    headers = ["".join(shared), *(end for end in ends if end.strip())]
    headers.append(headers[0].rstrip() or headers[0])  # A body may bring the last newline.
    return _Opening(headers, "".join(prompt[len(shared) :]))


def _terminators(probe: Probe) -> list[str]:
    last = _after(probe([_USER, _REPLY], False), 1)
    earlier = _after(probe([_USER, _REPLY, _USER], True), 1)
    return _tags(_shared(last, earlier))[-1:] or _tags(last)[:1] + _tags(earlier)[:1]


def _after(text: str, message: int) -> list[str]:
    """Return the unmarked text that follows a message, in pieces."""
    marks = marks_of(text)
    start = max((mark.end for mark in marks if mark.label.message == message), default=None)
    if start is None:
        raise AttributionError(AttributionFailure.LABELS_UNPROVED)
    end = min((mark.start for mark in marks if mark.end > start), default=len(text))
    return _PIECE.findall(plain(text), start, end)


def _shared(one: list[str], other: list[str]) -> list[str]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return [piece for piece, _ in pairs]


def _tags(pieces: list[str]) -> list[str]:
    """Return the tags with which the pieces begin, whitespace aside."""
    return list(takewhile(re.compile(TAG).fullmatch, (p for p in pieces if p.strip())))
