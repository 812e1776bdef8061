"""Finding a response by the id that an agent was given."""

import asyncio
from contextlib import suppress

from cachetools import FIFOCache

from tokentape.capture_store.database import StoreError
from tokentape.capture_store.queries import find_response
from tokentape.cluster.membership import Cluster
from tokentape.model.exchange import Exchange, Protocol, Status
from tokentape.proxy.asgi import RefusalError

_MAX_BYTES = 32 << 20


class Responses:
    """Keeps the newest in memory, so that a conversation goes on while the database is away."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._recent: FIFOCache[tuple[str, str], Exchange] = FIFOCache(_MAX_BYTES, _size)

    def remember(self, exchange: Exchange, caller: str) -> None:
        is_complete = exchange.status is Status.COMPLETE
        if exchange.protocol is Protocol.RESPONSES and is_complete and exchange.response_id:
            with suppress(ValueError):  # It is larger than the whole cache.
                self._recent[exchange.response_id, caller] = exchange

    async def find(self, response_id: str, caller: str) -> Exchange | None:
        recent = self._recent.get((response_id, caller))
        return recent or await asyncio.to_thread(self._lookup, response_id, caller)

    async def body(self, response_id: str, caller: str) -> bytes:
        exchange = await self.find(response_id, caller)
        return exchange.response_body.raw if exchange else b""

    def _lookup(self, response_id: str, caller: str) -> Exchange | None:
        def stored() -> Exchange | None:
            with self._cluster.database.reading() as connection:
                return find_response(connection, response_id, caller)

        try:
            if exchange := stored():
                return exchange
            self._cluster.sync()  # It may still be in a journal.
            return stored()
        except StoreError as error:
            message = f"The response {response_id!r} cannot be looked up: the store is unavailable."
            raise RefusalError(503, "store_unavailable", message) from error


def _size(exchange: Exchange) -> int:
    bodies = (exchange.request_body, exchange.response_body, exchange.chat_body)
    # Twice the bodies, for the ids that come with them.
    return 2 * sum(len(body.raw) for body in bodies if body)
