"""From the characters of a rendering to the flags and spans of its tokens."""

from collections.abc import Callable, Mapping

import numpy as np

from tokentape.engines.samples import Sample
from tokentape.model.exchange import NATURAL_FINISHES
from tokentape.model.jsonio import JsonObject, as_object, text_bytes
from tokentape.model.messages import THINK_END, calls_of, reasoning_of, text_of
from tokentape.model.record import Flags, Span, SpanKind, TokenFlag
from tokentape.tokenization.attribution.alignment import Splice
from tokentape.tokenization.failures import AttributionError, AttributionFailure
from tokentape.tokenization.templates.encoder import Encoder
from tokentape.tokenization.templates.turns import AssistantTurn
from tokentape.tokenization.templates.vocabulary import Positions

# Where a token holds characters of two kinds, the later one here wins.
_KINDS = [SpanKind.SCAFFOLD, SpanKind.TOOL_SCHEMA, SpanKind.IMAGE, SpanKind.SYSTEM, SpanKind.USER]
_KINDS += [SpanKind.TOOL_RESULT, SpanKind.REASONING, SpanKind.TEXT, SpanKind.TOOL_CALL]
_SCAFFOLD, _SCHEMA, _IMAGE, _FIRST_CONTENT, _, _, _REASONING, _TEXT, _CALL = range(len(_KINDS))
_NO_MESSAGE = -1
_REPLY = (TokenFlag.ASSISTANT | TokenFlag.OUTPUT).value


SourceOf = Callable[[int | None, SpanKind], str | None]
"""Gives the exchange in which a part of a message, or the tools, first appeared."""


class TokenLabels:
    """`replies` are the messages that a captured call returned, by their index."""

    def __init__(
        self, encoder: Encoder, splices: list[Splice], replies: Mapping[int, Sample]
    ) -> None:
        self.replies = dict(replies)
        """Less those to which the caller has added."""
        self._encoder = encoder
        self._ids, self._starts, self._ends = encoder.tokens()
        self._kinds = np.zeros(encoder.length, np.uint8)
        self._messages = np.full(encoder.length, _NO_MESSAGE, np.int32)
        self._flags = np.zeros(encoder.length, np.uint8)
        self._image_starts: list[int] = []
        self._label_bodies()
        spliced = {splice.message: splice for splice in splices}
        for splice in splices:
            self._label_sampled(splice)
        for turn in encoder.rendering.turns:
            self._label_rendered(turn, spliced.get(turn.message), self.replies.get(turn.message))
        for splice in splices:
            self._label_turn(splice.start, splice.end, splice.message)
            self._flags[splice.start : splice.end] |= _REPLY
        self._flags[self._kinds >= _REASONING] |= TokenFlag.ASSISTANT.value

    def add_image(self, start: int, end: int, message: int) -> None:
        self._kinds[start:end], self._messages[start:end] = _IMAGE, message
        self._image_starts.append(start)

    def disown_reasoning(self, message: int) -> None:
        """Take note that the caller wrote the reasoning of a reply."""
        is_reasoning = (self._messages == message) & (self._kinds == _REASONING)
        self._flags[is_reasoning] &= ~np.uint8(TokenFlag.OUTPUT)

    def check(self) -> None:
        """Raise AttributionError unless the finished labels are those of the rendering's bodies.

        Sampled ids stand for their own message only. So every other body needs tokens that hold
        all of it, and a turn's tokens hold no other body, but for one that they share at an edge.
        """
        turns = {turn.message: turn for turn in self._encoder.rendering.turns}
        held = np.zeros(len(self._kinds), bool)
        covered = np.append(0, np.cumsum(self._ends - self._starts))
        for start, end, label in self._encoder.rendering.marks:
            turn = turns.get(label.message) if label.message is not None else None
            if start == end or label.is_name or (turn and turn.start <= start <= turn.end):
                continue
            first, last = self._tokens(start, end)
            kind, message = _KINDS.index(label.kind), label.message
            owners = (self._kinds[first:last] == kind) & (
                self._messages[first:last] == (_NO_MESSAGE if message is None else message)
            )
            if first < last:
                owners[0] |= self._starts[first] < start and self._kinds[first] >= kind
                owners[-1] |= self._ends[last - 1] > end and self._kinds[last - 1] >= kind
            if covered[last] - covered[first] < end - start or not owners.all():
                name = "The tools" if message is None else f"The tokens of message {message}"
                raise AttributionError(AttributionFailure.LABELS_UNPROVED, f"{name} were lost.")
            held[first:last] = True
        if ((self._kinds >= _FIRST_CONTENT) & (self._kinds < _REASONING) & ~held).any():
            detail = "A token that holds no body has a body's label."
            raise AttributionError(AttributionFailure.LABELS_UNPROVED, detail)

    def flags(self, *, with_content: bool) -> Flags:
        is_content = (self._kinds >= _FIRST_CONTENT) & with_content
        return self._flags | is_content.astype(np.uint8) * TokenFlag.CONTENT.value

    def spans(self, source_of: SourceOf, offset: int = 0) -> list[Span]:
        changes = np.diff(self._kinds.astype(np.int32), prepend=-1) | np.diff(
            self._messages, prepend=_NO_MESSAGE
        )
        changes[self._image_starts] = 1
        starts = np.flatnonzero(changes).tolist()
        spans = []
        for start, end in zip(starts, [*starts[1:], len(self._kinds)], strict=True):
            kind, message = _KINDS[self._kinds[start]], int(self._messages[start])
            index = None if message == _NO_MESSAGE else message
            source = None if kind is SpanKind.SCAFFOLD else source_of(index, kind)
            spans.append(Span(start + offset, end + offset, kind, source, index))
        return spans

    def _tokens(self, start: int, end: int) -> tuple[int, int]:
        """Return the tokens that hold any of the characters `start:end`."""
        return int(self._ends.searchsorted(start, "right")), int(self._starts.searchsorted(end))

    def _label_bodies(self) -> None:
        ranges: list[tuple[int, int, int, int]] = []
        turn_ends: dict[int | None, int] = {t.message: t.end for t in self._encoder.rendering.turns}
        for start, end, label in self._encoder.rendering.marks:
            if start == end or (label.is_name and start >= turn_ends.get(label.message, 0)):
                continue
            kind = _KINDS.index(label.kind)
            if kind == _TEXT and start > turn_ends.get(label.message, end):
                end = self._closed(end)
            if kind == _SCHEMA and ranges and ranges[-1][0] == _SCHEMA:
                start = ranges.pop()[1]
            ranges.append(
                (kind, start, end, _NO_MESSAGE if label.message is None else label.message)
            )
        for kind, start, end, message in sorted(ranges):
            tokens = slice(*self._tokens(start, end))
            self._kinds[tokens], self._messages[tokens] = kind, message

    def _closed(self, end: int) -> int:
        """Gemma 4 writes the text beside a call after its results, and ends the turn there."""
        rendering = self._encoder.rendering
        size = max(
            (len(t) for t in rendering.terminators if rendering.text.startswith(t, end)), default=0
        )
        if size:
            self._flags[slice(*self._tokens(end, end + size))] |= TokenFlag.STOP.value
        return end + size

    def _label_rendered(
        self, turn: AssistantTurn, splice: Splice | None, reply: Sample | None
    ) -> None:
        start, end = self._tokens(turn.start, turn.end)
        stop = self._tokens(turn.body_end, turn.end)[0] if turn.body_end < turn.end else end
        if splice is not None:
            start, stop, end = splice.start, max(stop, splice.end), max(end, splice.end)
            if reply and splice.is_whole and self._kinds[splice.end : stop].any():
                del self.replies[turn.message]  # The caller wrote on where the model had ended.
                reply = None
        self._flags[stop:end] |= TokenFlag.STOP.value
        if reply and reply.generation.is_cut_short:
            end = min(stop, end)  # The template closed this turn. The model did not.
        headers = self._channel_headers(start, end)
        self._label_turn(start, end, turn.message)
        if splice is None:
            self._flags[headers] |= TokenFlag.ASSISTANT.value
            self._kinds[headers], self._messages[headers] = _SCAFFOLD, _NO_MESSAGE
        if reply:
            self._flags[start:end] |= _REPLY

    def _channel_headers(self, start: int, end: int) -> Positions:
        """A Harmony turn is several messages. A header that no model sampled is scaffold."""
        added, ids = self._encoder.vocabulary.added, self._ids[start:end]
        is_markup = self._kinds[start:end] == _SCAFFOLD
        opens = is_markup & (ids == added.get("<|start|>", -1))
        closes = is_markup & (ids == added.get("<|message|>", -1))
        is_header = (opens.cumsum() >= closes.cumsum() - closes) & closes.any()
        return start + np.flatnonzero(is_header & is_markup)

    def _label_sampled(self, splice: Splice) -> None:
        """No template wrote these tokens, so the parsed reply's fields are looked for in them."""
        start, end = splice.start, splice.end
        pieces = self._encoder.vocabulary.pieces(self._ids[start:end].tolist())
        text, ends = b"".join(pieces), np.cumsum([len(piece) for piece in pieces])
        self._kinds[start:end], at, skipped = _SCAFFOLD, 0, (0, 0)
        for kind, field in _fields(splice.sample.generation.message):
            if field and (found := text.find(field, at)) < 0 <= (
                early := text.find(field, *skipped)
            ):
                # The text follows the calls.
                first, last = ends.searchsorted([early + 1, skipped[1]])
                self._kinds[start + first : start + last + 1] = kind
            elif field and found >= 0:
                skipped = (at, found) if kind == _TEXT else skipped
                at = found + len(field)
                first, last = ends.searchsorted([found + 1, at])
                self._kinds[start + first : start + last + 1] = kind
                if kind == _REASONING and (closed := text.find(b">", at)) >= 0:
                    at = closed if text[at:closed].lstrip().startswith(b"<") else at
        generation = splice.sample.generation
        last_token = (
            self._encoder.vocabulary.added_text(int(self._ids[end - 1])) if pieces else None
        )
        is_stop = generation.finish_reason in NATURAL_FINISHES and generation.stop_reason is None
        if is_stop and last_token in self._encoder.rendering.terminators:
            self._flags[end - 1] |= TokenFlag.STOP.value

    def _label_turn(self, start: int, end: int, message: int) -> None:
        """Give the markup in a turn to the part that it opens. Only reasoning keeps its closer."""
        kinds = self._kinds[start:end]
        self._messages[start:end] = message
        kinds[kinds < _REASONING] = _SCAFFOLD
        if kinds.all():
            return
        kinds[: self._reasoning_length(start, end)] = _REASONING
        labelled = np.flatnonzero(kinds)
        if not len(labelled):
            kinds[:] = _TEXT
            return
        following = labelled.searchsorted(np.arange(len(kinds))).clip(max=len(labelled) - 1)
        kinds[:] = kinds[labelled[following]]

    def _reasoning_length(self, start: int, end: int) -> int:
        kinds, pieces = self._kinds[start:end], self._encoder.vocabulary.pieces
        reasoning = np.flatnonzero(kinds == _REASONING)
        if len(reasoning):
            at = int(reasoning[-1]) + 1
            if kinds[:at].max() > _REASONING:
                return 0
            closers: tuple[bytes, ...] = (b">", b"]")
            limit = at + int(np.append(kinds[at:], _TEXT).astype(bool).argmax())
        else:
            # The block is empty, or no parser took it out of the text.
            head = b"".join(pieces(self._ids[start : min(start + 4, end)].tolist())).lstrip()
            at, closers = 0, (THINK_END.encode(),)
            limit = len(kinds) if head.startswith((b"<think>", *closers)) else 0
        rest = pieces(self._ids[start + at : start + limit].tolist())
        closed = next(
            (n + 1 for n, piece in enumerate(rest) if piece.rstrip().endswith(closers)), 0
        )
        while 0 < closed < len(rest) and rest[closed].isspace():
            closed += 1
        return at + closed


def _fields(message: JsonObject) -> list[tuple[int, bytes]]:
    names = [as_object(call.get("function")).get("name") for call in calls_of(message)]
    texts = [(_REASONING, reasoning_of(message)), (_TEXT, text_of(message))]
    texts += [(_CALL, name) for name in names if isinstance(name, str)]
    return [(kind, text_bytes(text.strip())) for kind, text in texts]
