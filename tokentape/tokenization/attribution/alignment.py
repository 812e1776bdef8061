"""Proving that a rendering is the prompt that an engine served, id for id.

One thing may differ: where an assistant turn stands, the prompt may hold what was sampled there,
under exactly the ids before it, although the template would have spelled it otherwise.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from tokentape.model.arrays import shared_prefix_length
from tokentape.model.exchange import TokenIds
from tokentape.model.record import SpanKind
from tokentape.tokenization.failures import AttributionError, AttributionFailure
from tokentape.tokenization.histories.tree import Sample, Turn
from tokentape.tokenization.templates.encoder import Encoder
from tokentape.tokenization.templates.turns import AssistantTurn
from tokentape.tokenization.templates.vocabulary import Tokens

SampledAt = Callable[[int], Sequence[Turn]]
"""Gives the turns that were sampled under exactly the first so many ids of the prompt."""


class Splice(NamedTuple):
    """The tokens `start:end` are a generation's own, and stand for a message."""

    start: int
    end: int
    message: int
    source: Sample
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


def align(tape: Encoder, prompt: TokenIds, sampled_at: SampledAt) -> Alignment:
    """Fill the tape with the prompt's ids, or raise AttributionError."""
    splices, openings = [], {}
    for turn in tape.rendering.turns:
        _expect(tape, prompt, tape.peek_whole(turn.header_end))
        opening = tape.opening(turn)
        if not tape.has_body_before(turn.header_end):
            openings[turn.message] = Opening(tape.length, opening)
        start = tape.length + len(opening)
        draws = sampled_at(start) if _holds(prompt, tape.length, opening) else []
        splice = _splice_whole(tape, prompt, turn, start, draws)
        if splice is None:
            rendered = tape.peek_whole(turn.end)
            if not _holds(prompt, tape.length, rendered.ids):
                splice = _splice_reasoning(tape, prompt, turn, start, draws)
            if splice is None:
                _expect(tape, prompt, rendered)
        if splice is not None:
            splices.append(splice)
    _expect(tape, prompt, tape.peek(len(tape.rendering.text)))
    if tape.length != len(prompt):
        _mismatch(tape.length)
    return Alignment(splices, openings)


def _splice_whole(
    tape: Encoder, prompt: TokenIds, turn: AssistantTurn, start: int, draws: Sequence[Turn]
) -> Splice | None:
    for draw in draws:
        if not _holds(prompt, start, draw.output):
            continue
        closes = tape.vocabulary.added_text(int(draw.output[-1])) in tape.rendering.terminators
        terminator = tape.peek(turn.end, turn.body_end).ids
        if closes or (len(terminator) and _holds(prompt, draw.length, terminator)):
            tape.splice(prompt[tape.length : draw.length], turn.end if closes else turn.body_end)
            tape.add(tape.peek(turn.end))
            return Splice(start, draw.length, turn.message, draw.source)
    return None


def _splice_reasoning(
    tape: Encoder, prompt: TokenIds, turn: AssistantTurn, start: int, draws: Sequence[Turn]
) -> Splice | None:
    """Find a turn whose sampled beginning was kept, while its edited answer was rendered."""
    rendered = tape.peek(turn.end, turn.start)
    answers = (
        mark.start
        for mark in tape.rendering.marks
        if turn.start <= mark.start < min(mark.end, turn.end)
        and mark.label.kind is not SpanKind.REASONING
    )
    # The blank lines that the model put after its reasoning stand for the answer's own.
    answer = turn.after_blank_lines(tape.rendering.text, min(answers, default=turn.body_end))
    needed = int((rendered.ends > answer).sum())
    for draw in draws if needed else []:
        kept = shared_prefix_length(draw.output, prompt[start:])
        window = prompt[start : start + kept + len(rendered.ids)]
        for size in np.flatnonzero(window == rendered.ids[-1]) + 1:
            tail = shared_prefix_length(window[:size][::-1], rendered.ids[::-1])
            if tail >= needed and size - tail <= kept:
                end, rest = start + int(size) - tail, rendered.part(slice(-tail, None))
                tape.splice(prompt[tape.length : end], int(rest.starts[0]))
                tape.add(rest)
                return Splice(start, end, turn.message, draw.source, is_whole=False)
    return None


def _holds(prompt: TokenIds, at: int, ids: TokenIds) -> bool:
    return np.array_equal(prompt[at : at + len(ids)], ids)


def _expect(tape: Encoder, prompt: TokenIds, tokens: Tokens) -> None:
    if not _holds(prompt, tape.length, tokens.ids):
        _mismatch(tape.length + shared_prefix_length(prompt[tape.length :], tokens.ids))
    tape.add(tokens)


def _mismatch(position: int) -> NoReturn:
    raise AttributionError(AttributionFailure.PROMPT_MISMATCH, f"They part at token {position}.")
