"""Finding the draws that a request goes on from: in memory, or else in the store."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tokentape.model.exchange import Exchange
from tokentape.proxy.routes import Identity
from tokentape.tokenization.prefixes.cache import Draw, DrawCache, choose, draws_of
from tokentape.tokenization.prefixes.misses import Miss, MissError
from tokentape.tokenization.prefixes.transcript import Reply, Transcript

logger = logging.getLogger(__name__)

Lookup = Callable[[Sequence[int], str, str | None, bool], dict[int, list[Exchange]]]
"""Takes keys, a caller, a trajectory if one is named, and whether to drain all journals first.
Returns the first key on offer with its exchanges. It blocks, and may raise."""

_PATIENCE_SECONDS = 5
_STORE_THREADS = 4


class Match(NamedTuple):
    message: int
    draw: Draw
    is_unchanged: bool


class Finder:
    def __init__(self, cache: DrawCache, lookup: Lookup) -> None:
        self.cache = cache
        self._lookup = lookup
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
            if not any(found.values()) and may_ask and not stored:
                try:
                    stored = await self._ask(transcript, position, identity)
                except Exception as error:
                    logger.warning("The store could not be asked for a history: %r", error)
                    missing = Miss.STORE_UNAVAILABLE
                may_ask = bool(stored)
            found |= {key: stored.pop(key) for key in reply.keys if key in stored}
            try:
                yield _match(transcript, reply, found, rollout is not None) or missing
            except MissError as error:
                yield error.miss

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _ask(
        self, transcript: Transcript, position: int, identity: Identity
    ) -> dict[int, list[Draw]]:
        contexts = {k: reply.context for reply in transcript.replies[position:] for k in reply.keys}

        def load() -> dict[int, list[Draw]]:
            keys, asker, found = [*contexts], (identity.caller, identity.trajectory), {}
            # A reply with neither reasoning nor a call id may have a rival that is still journaled.
            if position == 0 and len(transcript.replies[0].keys) > 1:
                found = self._lookup(keys[:1], *asker, False)
            found = found or self._lookup(keys, *asker, position == 0)
            return {
                key: [
                    draw
                    for exchange in exchanges
                    for draw in draws_of(exchange, exchange.chat_request, transcript, contexts[key])
                    if key in draw.keys
                ]
                for key, exchanges in found.items()
            }

        async with asyncio.timeout(_PATIENCE_SECONDS):
            return await asyncio.wrap_future(self._threads.submit(load))


def _match(
    transcript: Transcript, reply: Reply, found: dict[int, list[Draw]], same_rollout: bool
) -> Match | None:
    for key in reply.keys:
        if draws := [draw for draw in found[key] if transcript.keeps(draw.earlier_thoughts)]:
            draw = choose(draws, same_rollout=same_rollout)
            return Match(reply.message, draw, is_unchanged=key == reply.keys[0])
    return None
