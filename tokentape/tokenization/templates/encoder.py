"""Turning a rendering into tokens from left to right, so that sampled ids can be spliced in.

Text is only ever cut after an added token, or where the engine itself cut it: at the end of a
generation prompt. So the pieces have the ids that the whole would have.
"""

import hashlib
import re
from bisect import bisect_left, bisect_right
from collections.abc import MutableMapping
from itertools import pairwise

import numpy as np

from tokentape.model.exchange import TokenIds
from tokentape.model.jsonio import text_bytes
from tokentape.model.record import SpanKind
from tokentape.tokenization.templates.renderer import Rendering
from tokentape.tokenization.templates.turns import AssistantTurn
from tokentape.tokenization.templates.vocabulary import Tokens, Vocabulary

Encoded = dict[tuple[Vocabulary, str, str], Tokens]
"""The records of one trajectory repeat most of their text, which is encoded once."""

_SPECIAL = re.compile(r"<\|\w+\|>")


class Encoder:
    def __init__(self, rendering: Rendering, vocabulary: Vocabulary, encoded: Encoded) -> None:
        self.rendering = rendering
        self.vocabulary = vocabulary
        self.cursor = 0
        """How much of the text the tokens so far stand for."""
        self.length = 0
        self._encoded = encoded
        self._after = ""
        self._chunks = [_join([])]
        self._bodies = [mark for mark in rendering.marks if mark.end > mark.start]
        self._body_starts = [mark.start for mark in self._bodies]

    def peek(self, end: int, start: int | None = None) -> Tokens:
        """Encode the text from the cursor to `end`."""
        start = self.cursor if start is None else start
        if self.rendering.escapes_bodies:
            return self._escaped(start, end)
        return _shifted(self.encode(self.rendering.text[start:end]), start)

    def peek_whole(self, end: int) -> Tokens:
        """Encode the text up to `end`, but leave what follows the last added token for later."""
        tokens = self.peek(end)
        count = len(tokens.ids)
        while count and self.vocabulary.added_text(int(tokens.ids[count - 1])) is None:
            count -= 1
        return tokens.part(slice(count))

    def whole(self, known: MutableMapping[bytes, TokenIds]) -> TokenIds:
        """Encode all the text. `known` keeps each turn's ids, since the next prompt repeats it."""
        text, added = self.rendering.text, self.vocabulary.added
        stops = "|".join(re.escape(stop) for stop in self.rendering.terminators if stop in added)
        found = re.finditer(stops, text) if stops else ()
        escapes = self.rendering.escapes_bodies
        cuts = [(m.end(), m[0]) for m in found if not (escapes and self._is_in_body(m.start()))]
        parts = []
        for (start, self._after), (end, _) in pairwise([(0, ""), *cuts, (len(text), "")]):
            key = hashlib.sha256(text_bytes(self._after + text[start:end]))
            if escapes:
                first, last = (bisect_left(self._body_starts, at) for at in (start, end))
                edges = [(m.start - start, m.end - start) for m in self._bodies[first:last]]
                key.update(repr(edges).encode())
            if (ids := known.get(key.digest())) is None:
                ids = known[key.digest()] = (
                    self.peek(end, start).ids
                    if escapes
                    else self.vocabulary.ids_of(text[start:end], self._after)
                )
            parts.append(ids)
        return np.concatenate(parts)

    def opening(self, turn: AssistantTurn) -> TokenIds:
        """Return the rest of the generation prompt under which this turn would be sampled."""
        return self.encode(self.rendering.text[self.cursor : turn.header_end] + turn.prefill).ids

    def open(self, turn: AssistantTurn) -> None:
        """Add that opening. It holds the end of a body, if no added token has followed that."""
        text = self.rendering.text[self.cursor : turn.header_end] + turn.prefill
        ids, *edges = _shifted(self.encode(text), self.cursor)
        self.add(Tokens(ids, *(at.clip(max=max(turn.header_end, self.cursor)) for at in edges)))

    def has_body_before(self, end: int) -> bool:
        """Whether the text from the cursor to `end` holds any of a body."""
        count = bisect_right(self._body_starts, end - 1)
        return count > 0 and self._bodies[count - 1].end > self.cursor

    def add(self, tokens: Tokens) -> None:
        if len(tokens.ids):
            self._chunks.append(tokens)
            self.cursor, self.length = int(tokens.ends[-1]), self.length + len(tokens.ids)
            self._after = self.vocabulary.added_text(int(tokens.ids[-1])) or self._after

    def splice(self, ids: TokenIds, end: int) -> None:
        """Add ids that hold none of the text, and take them for all of it up to `end`."""
        at = np.full(len(ids), self.cursor)
        self.add(Tokens(ids, at, at))
        self.cursor = end

    def tokens(self) -> Tokens:
        self._chunks = [_join(self._chunks)]
        return self._chunks[0]

    def restart(self, ids: TokenIds, kept: int) -> None:
        """Replace the ids so far by others, whose first `kept` are the same."""
        cursor, head = self.cursor, self.tokens().part(slice(kept))
        self._chunks, self.length = [head], kept
        self.splice(ids[kept:], cursor)

    def encode(self, text: str) -> Tokens:
        """Encode any text as if it stood at the cursor."""
        key = (self.vocabulary, self._after, text)
        if key not in self._encoded:
            self._encoded[key] = self.vocabulary.encode(text, self._after)
        return self._encoded[key]

    def _escaped(self, start: int, end: int) -> Tokens:
        """Harmony encodes each part of a message by itself, and never as special tokens."""
        text = self.rendering.text
        tags = [match.span() for match in _SPECIAL.finditer(text, start, end)]
        real = [tag for tag in tags if not self._is_in_body(tag[0])]
        first, last = (bisect_right(self._body_starts, at) for at in (start, end - 1))
        seams = [
            after.start
            for before, after in pairwise(self._bodies[max(first - 1, 0) : last])
            if before.end == after.start and after.label.kind in (SpanKind.USER, SpanKind.TEXT)
        ]
        if len(real) == len(tags) and not seams:
            return _shifted(self.encode(text[start:end]), start)
        cuts = sorted({start, end, *seams, *(at for tag in real for at in tag)})
        ordinary, specials = self.vocabulary.encode_ordinary, set(real)
        return _join(
            [
                _shifted((self.encode if (a, b) in specials else ordinary)(text[a:b]), a)
                for a, b in pairwise(cuts)
            ]
        )

    def _is_in_body(self, at: int) -> bool:
        position = bisect_right(self._body_starts, at)
        return position > 0 and at < self._bodies[position - 1].end


def _shifted(tokens: Tokens, by: int) -> Tokens:
    return Tokens(tokens.ids, tokens.starts + by, tokens.ends + by)


def _join(chunks: list[Tokens]) -> Tokens:
    empty = Tokens(np.empty(0, np.int32), np.empty(0, np.int64), np.empty(0, np.int64))
    return Tokens(*(np.concatenate(arrays) for arrays in zip(empty, *chunks, strict=True)))
