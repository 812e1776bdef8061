"""Arranging a trajectory's generations into linear histories, by their ids alone."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from tokentape.model.exchange import Exchange, Generation, Status, TokenIds


@dataclass(slots=True, eq=False)
class Turn:
    """A generation with exact ids, and its place among the others."""

    exchange: Exchange
    generation: Generation
    prompt: TokenIds
    output: TokenIds
    parent: "Turn | None" = None
    is_continued: bool = False

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)


@dataclass(slots=True, eq=False)
class History:
    """One linear conversation. It shares the turns before `first_own` with an earlier history."""

    turns: list[Turn] = field(default_factory=list)
    first_own: int = 0

    @property
    def id(self) -> str:
        """Stays the same while the history grows, and whenever it is derived again."""
        first = self.turns[self.first_own]
        return f"rec_{first.exchange.id.removeprefix('ex_')}_{first.generation.index}"

    @property
    def model(self) -> str | None:
        return self.turns[0].exchange.model


def generations_in_order(exchanges: Iterable[Exchange]) -> list[tuple[Exchange, Generation]]:
    """Return the generations that an agent received. A failed call contributes none."""
    complete = (exchange for exchange in exchanges if exchange.status is Status.COMPLETE)
    return [
        (exchange, generation)
        for exchange in sorted(complete, key=lambda e: (e.started_at, e.ended_at, e.id))
        for generation in sorted(exchange.generations, key=lambda g: g.index)
    ]


def exact_turns(exchanges: Iterable[Exchange]) -> list[Turn]:
    return [
        Turn(exchange, generation, generation.prompt_token_ids, generation.token_ids)
        for exchange, generation in generations_in_order(exchanges)
        if generation.has_exact_ids
        and generation.prompt_token_ids is not None
        and generation.token_ids is not None
    ]


def arrange(turns: list[Turn]) -> list[History]:
    """Return the histories, in the order in which they began."""
    histories: list[History] = []
    homes: dict[Turn, History] = {}
    lengths = np.array([turn.length for turn in turns], np.int64)
    for position, turn in enumerate(turns):
        parent = turn.parent = _parent(turn, turns, lengths[:position])
        if parent is not None and not parent.is_continued:
            history = homes[parent]
            parent.is_continued = True
        else:
            shared = homes[parent].turns[: homes[parent].turns.index(parent) + 1] if parent else []
            history = History(shared, first_own=len(shared))
            histories.append(history)
        history.turns.append(turn)
        homes[turn] = history
    return histories


def extends(earlier: Turn, turn: Turn) -> bool:
    """Whether `turn` was sampled with all of `earlier` as its context.

    Only ids count: equal text can tokenize differently, and training on the other spelling would
    be off-policy.
    """
    start = len(earlier.prompt)
    return (
        turn.prompt[earlier.length - 1] == earlier.output[-1]
        and turn.exchange.model == earlier.exchange.model
        and turn.exchange is not earlier.exchange
        and np.array_equal(turn.prompt[start : earlier.length], earlier.output)
        and np.array_equal(turn.prompt[:start], earlier.prompt)
    )


def _parent(turn: Turn, turns: list[Turn], lengths: np.ndarray) -> Turn | None:
    """Take the longest turn that this one extends; of equals, the first not yet continued."""
    fitting = np.flatnonzero(lengths <= len(turn.prompt))
    best = None
    for position in fitting[np.argsort(-lengths[fitting], kind="stable")]:
        candidate = turns[position]
        if best is not None and (candidate.length < best.length or not best.is_continued):
            break
        if (best is None or not candidate.is_continued) and extends(candidate, turn):
            best = candidate
    return best
