"""The newest draws, in bounded memory."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tokentape.engines.continuation import is_finished
from tokentape.model.exchange import Exchange, Status, TokenIds
from tokentape.model.jsonio import JsonObject
from tokentape.model.messages import reasoning_in
from tokentape.preserve.keys import Transcript, thoughts_in
from tokentape.preserve.notes import Miss, MissError

_DRAW_BYTES = 2048
_THOUGHT_BYTES = 56


@dataclass(slots=True, eq=False)
class Draw:
    """What it takes to go on from a generation."""

    exchange_id: str
    trajectory_id: str
    keys: list[int]
    prompt: TokenIds
    output: TokenIds
    reasoning: str
    is_finished: bool
    earlier_thoughts: tuple[bytes, ...]

    @property
    def size(self) -> int:
        ids, thoughts = self.prompt.nbytes + self.output.nbytes, len(self.earlier_thoughts)
        return _DRAW_BYTES + ids + self.reasoning.__sizeof__() + _THOUGHT_BYTES * thoughts


def draws_of(
    exchange: Exchange, request: JsonObject, transcript: Transcript, context: bytes
) -> Iterator[Draw]:
    """`request` is the exchange's own, as Chat, and `context` the digest of its conversation."""
    for generation in exchange.generations if exchange.status is Status.COMPLETE else ():
        prompt, output = generation.prompt_token_ids, generation.token_ids
        if generation.has_exact_ids and prompt is not None and output is not None and len(output):
            yield Draw(
                exchange.id,
                exchange.trajectory_id,
                transcript.offers(context, generation.message),
                prompt,
                output,
                reasoning_in(generation.message),
                is_finished(generation, request),
                thoughts_in(request),
            )


def choose(draws: Sequence[Draw], *, same_rollout: bool) -> Draw:
    """Take the newest draw of one key. Raise MissError if it may be the wrong one."""
    newest = draws[-1]
    if not same_rollout and not all(_are_equal(draw, newest) for draw in draws[:-1]):
        raise MissError(Miss.AMBIGUOUS)
    return newest


class DrawCache:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._by_use: OrderedDict[Draw, None] = OrderedDict()
        self._by_key: dict[int, list[Draw]] = {}

    def add(self, draw: Draw) -> None:
        if draw.size > self._max_bytes:
            self._forget_keys(draw)
            return
        for key in draw.keys:
            self._by_key.setdefault(key, []).append(draw)
        self._by_use[draw] = None
        self._bytes += draw.size
        while self._bytes > self._max_bytes:
            oldest, _ = self._by_use.popitem(last=False)
            self._bytes -= oldest.size
            self._forget_keys(oldest)

    def offering(self, key: int, rollout: str | None) -> list[Draw]:
        """Return a key's draws, oldest first. A rollout that is known gets only its own."""
        draws = [d for d in self._by_key.get(key, ()) if rollout in (None, d.trajectory_id)]
        if draws:
            self._by_use.move_to_end(draws[-1])
        return draws

    def _forget_keys(self, draw: Draw) -> None:
        """Its rivals lose these keys too, or one of them would pass for the only such draw."""
        for key in draw.keys:
            self._by_key.pop(key, None)


def _are_equal(one: Draw, other: Draw) -> bool:
    return np.array_equal(one.output, other.output) and np.array_equal(one.prompt, other.prompt)
