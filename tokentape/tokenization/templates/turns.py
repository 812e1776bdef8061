"""Finding the assistant turns in a rendering.

Marks show the bodies. What a template writes around them is learned by rendering a few short
conversations, and is then looked for in unmarked text only, so a body cannot pass for it.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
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
# GLM's models stop on the user's tag. Under any other template, that tag is a header.
_ROLE_TERMINATOR = "<|user|>"
_THINKING = re.compile("think|thought", re.IGNORECASE)

_USER = {"role": "user", "content": "Question"}
_REPLY = {"role": "assistant", "content": "Answer"}
_REASONED = _REPLY | {"reasoning": "Thought"}
_FUNCTION = {"name": "f", "arguments": '{"a": "Value"}'}
_CALL = {"id": "call00001", "type": "function", "function": _FUNCTION}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
PROBE_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "F.", "parameters": _SCHEMA | {"required": ["a"]}},
}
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
    respelled: re.Pattern[str] | None = None
    """The prefill with other white space, or else as much of it as every old turn has."""
    is_ambiguous: bool = False
    """Whether an old turn has other words where the generation prompt has its own."""
    common: tuple[str, ...] = ()
    """The generation prompt's pieces, as far as every old turn has its words."""


class TurnShape:
    def __init__(self, probe: Probe, eos_token: str | None) -> None:
        self._openings = {"user": _opening(probe, _LEADS["user"])}
        self._role_header = _role_header(probe, self._openings["user"])
        asking = probe([_USER], True)
        openers = _tags(_PIECE.findall(asking))
        last = _after(probe([_USER, _REPLY], False), 1)
        earlier = _after(probe([_USER, _REPLY, _USER], True), 1)
        closing = _closing(_shared(last, earlier), openers, eos_token)
        stops = _all_tags(closing)[-1:] or _tags(last)[:1] + _late_stop(earlier, asking, openers)
        known = {*stops, *_TOOL_TERMINATORS, eos_token}
        self._user_header = "".join(earlier[len(closing) :]).strip()
        self._call_closing = ""
        with suppress(AttributionError):  # It takes no tools.
            self._openings["tool"] = _opening(probe, _LEADS["tool"])
            answered = _after(probe(_LEADS["tool"], True), 1)
            if known.isdisjoint(answered):
                asked = _after(probe(_LEADS["tool"][:2], False), 1)
                closing = _closing(_shared(asked, answered), openers, eos_token)
                self._call_closing = "".join(closing).rstrip()
                known.update(_all_tags(closing)[-1:])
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
            if first and (marks[first - 1].label.message or 0) < index - 1 and previous == "tool":
                opening = self._after_late_text(
                    text[low : starts[first] if last > first else high], opening
                )
            if turn := self._turn(text, index, opening, marks[first:last], low, high):
                self._check(text, turn, opening, marks[first:last])
                turns.append(turn)
            elif any(mark.end > mark.start for mark in marks[first:last]):
                detail = f"No role header stands before message {index}."
                raise AttributionError(AttributionFailure.AMBIGUOUS_BOUNDARY, detail)
        return turns

    def _after_late_text(self, gap: str, opening: _Opening) -> _Opening:
        """Gemma 4 puts a call's text after its results, and may then open no other turn."""
        usual = self._openings["user"]
        if any(header in gap for header in usual.headers):
            return usual
        closed = re.match(rf"(?:{self._terminator.pattern})?\s*", gap)
        return _Opening([closed[0] if closed else ""], opening.prefill)

    def _check(self, text: str, turn: AssistantTurn, opening: _Opening, own: list[Mark]) -> None:
        """A turn that was found by a part of its header may hold the rest, or another role's."""
        if opening.is_ambiguous:
            detail = f"The header of message {turn.message} is not that of the generation prompt."
            raise AttributionError(AttributionFailure.AMBIGUOUS_BOUNDARY, detail)
        edges = [turn.start, *(at for mark in own for at in mark[:2]), turn.body_end]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            if self._user_header and self._user_header in text[start : min(end, turn.body_end)]:
                detail = f"Message {turn.message} would hold another role's header."
                raise AttributionError(AttributionFailure.AMBIGUOUS_BOUNDARY, detail)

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
        if text.startswith(prefill := opening.prefill, start, first):
            start += len(prefill)
        elif opening.respelled and (match := opening.respelled.match(text, start, first)):
            start = match.end()
        # A blank header fits anywhere. And after tool results, an old turn may have a header that
        # no generation prompt has.
        is_blank = not header.strip()
        if self._role_header and (own or is_blank):
            if match := self._role_header.search(text, low, first):
                start = max(start, match.end())
            elif is_blank and opening is self._openings["user"] and text[low:first].strip():
                return None
        if (
            header
            and opening.headers[0].startswith(header)
            and not opening.headers[0].endswith(header)
        ):
            prefill = opening.headers[0][len(header) :] + prefill
        # The last marks may be a tool's name in the header of its result.
        for gap_start, gap_end in _gaps_from_the_last(own, start, high):
            if match := self._terminator.search(text, gap_start, gap_end):
                return AssistantTurn(index, header_end, prefill, start, *match.span())
        if not own:
            return None
        end = _unterminated_end(text, own[-1], high)
        if own[-1].label.kind is SpanKind.TOOL_CALL and self._call_closing:
            found = text.find(self._call_closing, end, high)
            end = found + len(self._call_closing) if found == end else end
        return AssistantTurn(index, header_end, prefill, start, end, end)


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
    rests = ([_REPLY, _USER], [_REASONED, _USER], [_REASONED])
    olds = [_after(probe(lead + rest, rest[-1] is _USER), len(lead) - 1) for rest in rests]
    shared = reduce(_shared, olds, prompt)
    ends = ("".join(shared[at:]) for at in range(1, len(shared)))
    whole = "".join(shared)
    # A body may bring the last newline.
    headers = [whole, whole.rstrip() or whole, *(end for end in ends if end.strip())]
    prefill = prompt[len(shared) :]
    asked, *written = (_words(pieces[len(shared) :]) for pieces in (prompt, *olds))
    count = len(reduce(_shared, written, asked))
    # Only the choice between thinking and answering explains why the two part.
    parting = [words[count] for words in (asked, written[0]) if count < len(words)]
    is_ambiguous = len(set(parting)) == 2 and not any(map(_THINKING.search, parting))
    agreed = _through_word(prefill, count)
    spellings = [_spaced_anyhow(pieces) for pieces in (prefill, agreed) if _words(pieces)]
    respelled = re.compile(rf"\s*(?:{'|'.join(spellings)})") if spellings else None
    return _Opening(headers, "".join(prefill), respelled, is_ambiguous, (*shared, *agreed))


def _role_header(probe: Probe, opening: _Opening) -> re.Pattern[str] | None:
    """Return what asking for a turn adds to a user's, as far as every old turn has it too."""
    header = list(opening.common)
    added = header[len(_shared(header, _after(probe([_USER], False), 0))) :]
    added = list(takewhile(lambda piece: not _THINKING.search(piece), added))
    return re.compile(_spaced_anyhow(added)) if _words(added) else None


def _through_word(pieces: list[str], count: int) -> list[str]:
    """Return the first `count` words, with the space around them."""
    places = [at for at, piece in enumerate(pieces) if piece.strip()]
    return pieces[: [*places, len(pieces)][count]] if count else []


def _spaced_anyhow(pieces: list[str]) -> str:
    """Return a pattern for the words, and for as much of the space after them as a text has."""
    text = "".join(pieces)
    spaces = "".join(f"{re.escape(space)}?" for space in text[len(text.rstrip()) :])
    return r"\s*".join(map(re.escape, _words(pieces))) + spaces


def _late_stop(following: list[str], asking: str, openers: list[str]) -> list[str]:
    """Return the tag that ends a turn only once a user follows, unless it opens that user's."""
    before_user = plain(asking)[: min(mark.start for mark in marks_of(asking))]
    headers = {tag for tag in (*openers, *_all_tags(following)[-1:]) if tag in before_user}
    return [tag for tag in _tags(following)[:1] if tag == _ROLE_TERMINATOR or tag not in headers]


def _closing(following: list[str], openers: list[str], eos_token: str | None) -> list[str]:
    """Return what ends a turn, given what always follows it.

    Some templates always write a generation prompt, so the next header's first tag follows too.
    """
    for at, piece in enumerate(following):
        if piece == eos_token:
            return following[: at + 1]
        if piece in openers and _all_tags(following[:at]):
            return following[:at]
    return following


def _after(text: str, message: int) -> list[str]:
    """Return the unmarked text that follows a message, in pieces."""
    marks = [mark for mark in marks_of(text) if mark.start < mark.end]
    ends = (mark.end for mark in marks if mark.label.message == message)
    names = {mark.end for mark in marks if mark.label.is_name}
    # A tool's name may stand again in the header of its result.
    start = max(ends, key=lambda end: (end not in names, end), default=None)
    if start is None:
        raise AttributionError(AttributionFailure.LABELS_UNPROVED)
    end = min((mark.start for mark in marks if mark.end > start), default=len(text))
    return _PIECE.findall(plain(text), start, end)


def _shared(one: list[str], other: list[str]) -> list[str]:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return [piece for piece, _ in pairs]


def _words(pieces: list[str]) -> list[str]:
    return [piece for piece in pieces if piece.strip()]


def _all_tags(pieces: list[str]) -> list[str]:
    return [piece for piece in pieces if re.fullmatch(TAG, piece)]


def _tags(pieces: list[str]) -> list[str]:
    """Return the tags with which the pieces begin, whitespace aside."""
    return list(takewhile(re.compile(TAG).fullmatch, _words(pieces)))
