"""Proving that a rendering is the prompt that an engine served, id for id.

Each image's placeholder is expanded. Beside that, one thing may differ: where an assistant turn
stands, the prompt may hold what was sampled there, under exactly the ids before it, although the
template would have spelled it otherwise.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from tokentape.engines.samples import Sample
from tokentape.model.arrays import shared_prefix_length
from tokentape.model.exchange import TokenIds
from tokentape.model.record import SpanKind
from tokentape.tokenization.failures import AttributionError, AttributionFailure
from tokentape.tokenization.histories.tree import Turn
from tokentape.tokenization.templates.encoder import Encoder
from tokentape.tokenization.templates.placeholders import Placeholders, Range
from tokentape.tokenization.templates.turns import AssistantTurn
from tokentape.tokenization.templates.vocabulary import Tokens

SampledAt = Callable[[int], Sequence[Turn]]
"""Gives the turns that were sampled under exactly the first so many ids of the prompt."""


class Splice(NamedTuple):
    """The tokens `start:end` are a generation's own, and stand for a message."""

    start: int
    end: int
    message: int
    sample: Sample
    is_whole: bool = True
    """False if only its beginning was kept."""


class Opening(NamedTuple):
    """A prompt that asked for a turn would have this one's first `start` ids, then these."""

    start: int
    ids: TokenIds


class Alignment(NamedTuple):
    splices: list[Splice]
    openings: dict[int, Opening]
    """By message. Only those whose ids are all scaffold."""
    images: list[Range]


def align(encoder: Encoder, prompt: TokenIds, sampled_at: SampledAt) -> Alignment:
    """Fill the encoder with the prompt's ids, or raise AttributionError."""
    splices, openings = [], {}
    expected = _Expected(encoder, prompt)
    for turn in encoder.rendering.turns:
        expected.add(encoder.peek_whole(turn.header_end))
        opening = encoder.opening(turn)
        if not encoder.has_body_before(turn.header_end):
            openings[turn.message] = Opening(encoder.length, opening)
        start = encoder.length + len(opening)
        candidates = sampled_at(start) if _holds(prompt, encoder.length, opening) else []
        splice = _splice_whole(encoder, prompt, turn, start, candidates)
        if splice is None:
            rendered = encoder.peek_whole(turn.end)
            if not _holds(prompt, encoder.length, rendered.ids):
                splice = _splice_reasoning(encoder, prompt, turn, start, candidates)
            if splice is None:
                expected.add(rendered)
        if splice is not None:
            splices.append(splice)
    expected.add(encoder.peek(len(encoder.rendering.text)))
    if encoder.length != len(prompt):
        _mismatch(encoder.length)
    return Alignment(splices, openings, expected.images)


def _splice_whole(
    encoder: Encoder, prompt: TokenIds, turn: AssistantTurn, start: int, candidates: Sequence[Turn]
) -> Splice | None:
    for candidate in candidates:
        if not _holds(prompt, start, candidate.output):
            continue
        closes = (
            encoder.vocabulary.added_text(int(candidate.output[-1]))
            in encoder.rendering.terminators
        )
        terminator = encoder.peek(turn.end, turn.body_end).ids
        if closes or (len(terminator) and _holds(prompt, candidate.length, terminator)):
            encoder.open(turn)
            encoder.splice(candidate.output, turn.end if closes else turn.body_end)
            encoder.add(encoder.peek(turn.end))
            return Splice(start, candidate.length, turn.message, candidate.sample)
    return None


def _splice_reasoning(
    encoder: Encoder, prompt: TokenIds, turn: AssistantTurn, start: int, candidates: Sequence[Turn]
) -> Splice | None:
    """Find a turn whose sampled beginning was kept, while its edited answer was rendered."""
    rendered = encoder.peek(turn.end, turn.start)
    answers = (
        mark.start
        for mark in encoder.rendering.marks
        if turn.start <= mark.start < min(mark.end, turn.end)
        and mark.label.kind is not SpanKind.REASONING
    )
    # The blank lines that the model put after its reasoning stand for the answer's own.
    answer = turn.after_blank_lines(encoder.rendering.text, min(answers, default=turn.body_end))
    needed = int((rendered.ends > answer).sum())
    for candidate in candidates if needed else []:
        kept = shared_prefix_length(candidate.output, prompt[start:])
        window = prompt[start : start + kept + len(rendered.ids)]
        for size in np.flatnonzero(window == rendered.ids[-1]) + 1:
            tail = shared_prefix_length(window[:size][::-1], rendered.ids[::-1])
            if tail >= needed and size - tail <= kept:
                end, rest = start + int(size) - tail, rendered.part(slice(-tail, None))
                encoder.open(turn)
                encoder.splice(prompt[encoder.length : end], int(rest.starts[0]))
                encoder.add(rest)
                return Splice(start, end, turn.message, candidate.sample, is_whole=False)
    return None


def _holds(prompt: TokenIds, at: int, ids: TokenIds) -> bool:
    return np.array_equal(prompt[at : at + len(ids)], ids)


class _Expected:
    """Adds rendered tokens to the encoder, if the prompt goes on with them."""

    def __init__(self, encoder: Encoder, prompt: TokenIds) -> None:
        self.images: list[Range] = []
        self._encoder, self._prompt = encoder, prompt
        self._placeholders = None
        if encoder.rendering.image_tags:
            self._placeholders = Placeholders(encoder.rendering, encoder.vocabulary, prompt)

    def add(self, tokens: Tokens) -> None:
        at = self._encoder.length
        served = self._prompt[at:]
        if self._placeholders and (ranges := self._placeholders.ranges(tokens.ids, served)):
            # An image's tokens all hold the characters of its placeholder.
            sizes = np.ones(len(tokens.ids), np.int64)
            sizes[tokens.ids == self._placeholders.id] = [end - start for start, end in ranges]
            tokens = Tokens(served[: sizes.sum()], *(edge.repeat(sizes) for edge in tokens[1:]))
            self.images += [(at + start, at + end) for start, end in ranges]
        elif not _holds(served, 0, tokens.ids):
            _mismatch(at + shared_prefix_length(served, tokens.ids))
        self._encoder.add(tokens)


def _mismatch(position: int) -> NoReturn:
    raise AttributionError(AttributionFailure.PROMPT_MISMATCH, f"They part at token {position}.")
