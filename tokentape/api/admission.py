"""Keeps reads from using up the threads, connections and CPU that everything else needs.

A read waits here, on the event loop, where it holds none of them. Routes share 40 threads, so
pauses and rewards always find some free.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from contextvars import ContextVar

from starlette.types import ASGIApp, Message, Receive, Scope, Send

ADMITTED = 24
"""Reads that have a thread. Most of them may be waiting for a build or for other replicas."""
WORKING = 4
"""Of those, the ones that query and assemble. More would only share the GIL, and add memory."""
LABELLING = 8
"""Rewards that have a thread. They write one at a time, and a pause would queue behind them."""
_IMPORTS = 2

_API = "/api/v1/"
_READS = (
    *(_API + name for name in ("trajectories", "exchanges", "records", "groups", "stats")),
    *(_API + name for name in ("batches", "images")),
    "/ui/",
)
_turns: ContextVar[tuple[asyncio.AbstractEventLoop, asyncio.Semaphore] | None]
_turns = ContextVar("turns", default=None)


class ReadAdmission:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._admitted, self._working = asyncio.Semaphore(ADMITTED), asyncio.Semaphore(WORKING)
        self._imports = asyncio.Semaphore(_IMPORTS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        async with AsyncExitStack() as held:

            async def release_and_send(message: Message) -> None:
                await held.aclose()  # A client that reads slowly must keep no other waiting.
                await send(message)

            if path == f"{_API}import":
                await held.enter_async_context(self._imports)
            elif scope.get("method") in ("GET", "HEAD") and path.startswith(_READS):
                await held.enter_async_context(self._admitted)
                await held.enter_async_context(self._working)
                held.callback(_turns.set, None)
                _turns.set((asyncio.get_running_loop(), self._working))
            await self._app(scope, receive, release_and_send)


@asynccontextmanager
async def waiting_on_the_loop() -> AsyncIterator[None]:
    """Like `waiting`, before the route has a thread."""
    if turns := _turns.get():
        turns[1].release()
    try:
        yield
    finally:
        if turns:
            await asyncio.shield(turns[1].acquire())


@contextmanager
def waiting() -> Iterator[None]:
    """In a route's thread: let another read work while this one only waits."""
    if (turns := _turns.get()) is None:
        yield
        return
    loop, working = turns
    loop.call_soon_threadsafe(working.release)
    try:
        yield
    finally:
        asyncio.run_coroutine_threadsafe(working.acquire(), loop).result()
