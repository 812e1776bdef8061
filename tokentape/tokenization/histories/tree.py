"""Arranging a trajectory's generations into linear histories, by their ids alone."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tokentape.engines.native_responses import turns_before
from tokentape.model.arrays import starts_with
from tokentape.model.exchange import (
    NATURAL_FINISHES,
    Exchange,
    Generation,
    Protocol,
    Status,
    TokenIds,
)
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.protocols.responses import convertible


class Sample(NamedTuple):
    """A generation, and the exchange that it is from."""

    exchange: Exchange
    generation: Generation

    @property
    def record_id(self) -> str:
        """The id of the record whose first generation of its own this is."""
        return f"rec_{self.exchange.id.removeprefix('ex_')}_{self.generation.index}"

    @property
    def chat_request(self) -> JsonObject:
        """The request as this generation saw it: after any turns that the server took itself."""
        request = self.exchange.chat_request
        turns = turns_before(self.exchange, self.generation)
        return (
            request | {"messages": objects(request.get("messages")) + turns} if turns else request
        )

    @property
    def is_cut_short(self) -> bool:
        """Whether something other than the model ended the turn."""
        return self.generation.finish_reason not in (*NATURAL_FINISHES, None)

    @property
    def has_chat_form(self) -> bool:
        """Whether `chat_request` and the reply leave nothing out, as they do a hosted tool."""
        exchange = self.exchange
        if exchange.protocol is Protocol.CHAT or exchange.translated:
            return True
        output = objects(as_object(exchange.response).get("output"))
        return exchange.chat_body is not None and convertible(output) == output

    @property
    def message_index(self) -> int:
        """Where the reply stands in its conversation. This parses the request."""
        request = self.chat_request
        return len(objects(request.get("messages"))) - bool(request.get("continue_final_message"))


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

    @property
    def source(self) -> Sample:
        return Sample(self.exchange, self.generation)


@dataclass(slots=True, eq=False)
class History:
    """One linear conversation. It shares the turns before `first_own` with an earlier history."""

    turns: list[Turn] = field(default_factory=list)
    first_own: int = 0

    @property
    def id(self) -> str:
        """Stays the same while the history grows, and whenever it is derived again."""
        return self.turns[self.first_own].source.record_id

    @property
    def model(self) -> str | None:
        return self.turns[0].exchange.model


def generations_in_order(exchanges: Iterable[Exchange]) -> list[Sample]:
    """Return the generations that an agent received. A failed call contributes none."""
    complete = (exchange for exchange in exchanges if exchange.status is Status.COMPLETE)
    return [
        Sample(exchange, generation)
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
    last_ids = np.array([turn.output[-1] for turn in turns], np.int32)
    for position, turn in enumerate(turns):
        fitting = np.flatnonzero(lengths[:position] <= len(turn.prompt))
        fitting = fitting[turn.prompt[lengths[fitting] - 1] == last_ids[fitting]]
        longest_first = fitting[np.argsort(-lengths[fitting], kind="stable")]
        parent = turn.parent = _parent(turn, (turns[at] for at in longest_first))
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
        turn.exchange.model == earlier.exchange.model
        # Only Responses can make several calls to the model in one exchange.
        and (turn.exchange is not earlier.exchange or turn.exchange.protocol is Protocol.RESPONSES)
        and np.array_equal(turn.prompt[start : earlier.length], earlier.output)
        and starts_with(turn.prompt, earlier.prompt)
    )


def _parent(turn: Turn, longest_first: Iterable[Turn]) -> Turn | None:
    """Take the longest turn that this one extends; of equals, the first not yet continued."""
    best = None
    for candidate in longest_first:
        if best is not None and (candidate.length < best.length or not best.is_continued):
            break
        if (best is None or not candidate.is_continued) and extends(candidate, turn):
            best = candidate
    return best
