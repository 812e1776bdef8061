"""Finding a response by the id that an agent was given."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from cachetools import FIFOCache

from tokentape.capture_store.database import StoreError
from tokentape.capture_store.queries import find_response
from tokentape.capture_store.trajectories import find_row, restarted_from
from tokentape.cluster.membership import Cluster
from tokentape.model.exchange import Exchange, Protocol, Status
from tokentape.proxy.asgi import RefusalError

_MAX_BYTES = 32 << 20


class Answered(NamedTuple):
    exchange: Exchange
    run: str | None
    """Without it, the exchange's trajectory may be a name that several runs use."""


class Responses:
    """Keeps the newest in memory, so that a conversation goes on while the database is away."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._recent: FIFOCache[tuple[str, str], Answered] = FIFOCache(_MAX_BYTES, _size)

    def remember(self, exchange: Exchange, run: str | None, caller: str) -> None:
        is_complete = exchange.status is Status.COMPLETE
        if exchange.protocol is Protocol.RESPONSES and is_complete and exchange.response_id:
            with suppress(ValueError):  # It is larger than the whole cache.
                self._recent[exchange.response_id, caller] = Answered(exchange, run)

    async def find(self, response_id: str, caller: str) -> Answered | None:
        if recent := self._recent.get((response_id, caller)):
            return recent
        try:
            if found := await asyncio.to_thread(self._stored, response_id, caller):
                return found
            await self._cluster.synced()  # It may still be in a journal.
            return await asyncio.to_thread(self._stored, response_id, caller)
        except StoreError as error:
            message = f"The response {response_id!r} cannot be looked up: the store is unavailable."
            raise RefusalError(503, "store_unavailable", message) from error

    async def body(self, response_id: str, caller: str) -> bytes:
        found = await self.find(response_id, caller)
        return found.exchange.response_body.raw if found else b""

    def _stored(self, response_id: str, caller: str) -> Answered | None:
        with self._cluster.database.reading() as connection:
            if (exchange := find_response(connection, response_id, caller)) is None:
                return None
            row = find_row(connection, exchange.trajectory_id)
            # As from memory, which knows of no restart.
            if row and row.set_aside and (live := restarted_from(connection, row)):
                row, exchange.trajectory_id = live, live.id
        return Answered(exchange, row.named_run if row else None)


def _size(answered: Answered) -> int:
    exchange = answered.exchange
    bodies = (exchange.request_body, exchange.response_body, exchange.chat_body)
    # Twice the bodies, for the ids that come with them.
    return 2 * sum(len(body.raw) for body in bodies if body)
