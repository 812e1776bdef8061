"""Finding a response by the id that an agent was given."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable

from tokentape.model.exchange import Exchange, Protocol, Status

Lookup = Callable[[str, str], Exchange | None]
"""Takes a response id and a caller, and asks the store. It may block, or raise RefusalError."""

_MAX_BYTES = 32 << 20


class Responses:
    """Keeps the newest in memory, so that a conversation goes on while the database is away."""

    def __init__(self, lookup: Lookup) -> None:
        self._lookup = lookup
        self._recent: OrderedDict[tuple[str, str], tuple[Exchange, int]] = OrderedDict()
        self._bytes = 0

    def remember(self, exchange: Exchange, caller: str) -> None:
        is_continuable = (
            exchange.protocol is Protocol.RESPONSES and exchange.status is Status.COMPLETE
        )
        if not (is_continuable and exchange.response_id):
            return
        bodies = (exchange.request_body, exchange.response_body, exchange.chat_body)
        # Twice the bodies, for the ids that come with them.
        size = 2 * sum(len(body.raw) for body in bodies if body)
        key = (exchange.response_id, caller)
        self._bytes += size - self._recent.pop(key, (None, 0))[1]
        self._recent[key] = (exchange, size)
        while self._bytes > _MAX_BYTES:
            self._bytes -= self._recent.popitem(last=False)[1][1]

    async def find(self, response_id: str, caller: str) -> Exchange | None:
        if (response_id, caller) in self._recent:
            return self._recent[response_id, caller][0]
        return await asyncio.to_thread(self._lookup, response_id, caller)
