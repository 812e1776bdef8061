"""Finding the draws that a request goes on from: in memory, or else in the store."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

from tokentape.model.exchange import Exchange
from tokentape.preserve.cache import Draw, DrawCache, choose, draws_of
from tokentape.preserve.keys import Reply, Transcript
from tokentape.preserve.notes import Miss, MissError
from tokentape.proxy.admission.routes import Identity

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 5
# A call that memory can serve is not held up long by a store that hangs.
_RIVALS_SECONDS = 1
_STORE_THREADS = 4


class Store(Protocol):
    """Each method blocks, and may raise."""

    def offering(
        self, keys: Sequence[int], identity: Identity, known: Container[str] = ()
    ) -> dict[int, list[Exchange]]:
        """Return the first key on offer with its exchanges, less those whose ids are known."""

    def sync(self, *, only_if_shared: bool = False) -> None:
        """Drain all journals."""


class Match(NamedTuple):
    message: int
    draw: Draw
    is_unchanged: bool


class Finder:
    def __init__(self, cache: DrawCache, store: Store) -> None:
        self.cache = cache
        self._store = store
        self._threads = ThreadPoolExecutor(_STORE_THREADS, "history")

    async def matches(
        self, transcript: Transcript, identity: Identity
    ) -> AsyncIterator[Match | Miss]:
        """Say for each reply in the request, newest first, which draw it is, or why none."""
        rollout = identity.trajectory
        stored: dict[int, list[Draw]] = {}
        may_ask, missing = True, Miss.NO_MATCH
        for position, reply in enumerate(transcript.replies):
            found = {key: self.cache.offering(key, rollout) for key in reply.keys}
            unchanged = found[reply.keys[0]]
            if not unchanged and may_ask and not stored:
                answer = await self._ask(
                    _PATIENCE_SECONDS, self._newest, transcript, position, identity
                )
                missing = Miss.STORE_UNAVAILABLE if answer is None else missing
                stored, may_ask = answer or {}, bool(answer)
            elif rollout is None and reply.is_bare and any(d.reasoning for d in unchanged):
                rivals = await self._ask(
                    _RIVALS_SECONDS, self._rivals, transcript, reply, identity, unchanged
                )
                stored |= rivals or {}
            found = {key: stored.pop(key, []) + draws for key, draws in found.items()}
            try:
                yield _match(transcript, reply, found, rollout is not None) or missing
            except MissError as error:
                yield error.miss

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _ask(
        self, seconds: float, load: Callable[..., dict[int, list[Draw]]], *arguments: Any
    ) -> dict[int, list[Draw]] | None:
        try:
            async with asyncio.timeout(seconds):
                return await asyncio.wrap_future(self._threads.submit(load, *arguments))
        except Exception as error:
            logger.warning("The store could not be asked for a history: %r", error)
            return None

    def _newest(
        self, transcript: Transcript, position: int, identity: Identity
    ) -> dict[int, list[Draw]]:
        """Load the draws of the newest stored reply, from this one back."""
        replies = transcript.replies[position:]
        keys, found = [key for reply in replies for key in reply.keys], {}
        if position == 0:
            # A bare reply may have a rival that is still journaled.
            if not replies[0].is_bare:
                found = self._store.offering(keys[:1], identity)
            if not found:
                self._store.sync()
        return _draws(transcript, found or self._store.offering(keys, identity))

    def _rivals(
        self, transcript: Transcript, reply: Reply, identity: Identity, draws: list[Draw]
    ) -> dict[int, list[Draw]]:
        """Load the draws that were evicted or made elsewhere. One of them may be this rollout's."""
        self._store.sync(only_if_shared=True)
        known = {draw.exchange_id for draw in draws}
        return _draws(transcript, self._store.offering(reply.keys, identity, known))


def _draws(transcript: Transcript, found: dict[int, list[Exchange]]) -> dict[int, list[Draw]]:
    return {
        key: [
            draw
            for exchange in found[key]
            for draw in draws_of(exchange, exchange.chat_request, transcript, reply.context)
            if key in draw.keys
        ]
        for reply in transcript.replies
        for key in reply.keys
        if key in found
    }


def _match(
    transcript: Transcript, reply: Reply, found: dict[int, list[Draw]], same_rollout: bool
) -> Match | None:
    for key in reply.keys:
        if draws := [draw for draw in found[key] if transcript.keeps(draw.earlier_thoughts)]:
            draw = choose(draws, same_rollout=same_rollout)
            return Match(reply.message, draw, is_unchanged=key == reply.keys[0])
    return None
