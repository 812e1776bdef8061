"""Keeps one serving process in step with the controls, and answers requests to drain."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from tokentape.capture_store.controls import SYNC, changed_controls
from tokentape.capture_store.database import Database, StoreError
from tokentape.capture_store.ingest.recorder import Recorder
from tokentape.cluster.controls import PAUSED, UPSTREAMS, Controls
from tokentape.cluster.membership import Cluster
from tokentape.cluster.rounds import Rounds

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_RETRY_SECONDS = 1.0
_MAX_HEARTBEAT_SECONDS = 5.0
_COUNT_SECONDS = 0.02


class Replica:
    """Following and reporting are separate tasks, so that no control waits for a drain."""

    def __init__(
        self,
        database: Database,
        recorder: Recorder,
        controls: Controls,
        set_upstreams: Callable[[dict[str, str]], None],
        timeout_seconds: float,
    ) -> None:
        self.cluster = Cluster(database, recorder, timeout_seconds, self._wake)
        self._controls = controls
        self._set_upstreams = set_upstreams
        self._heartbeat_seconds = min(timeout_seconds / 4, _MAX_HEARTBEAT_SECONDS)
        # The loop's own threads may all be waiting for this replica, or for one that waits for it.
        self._threads = ThreadPoolExecutor(2, "replica")
        self._drains = Rounds(recorder.sync, "acknowledge")
        self._applied = 0
        self._drain_is_due = 0
        """The revision of the last control that is acknowledged only after a drain."""
        self._reported = (0, 0)
        self._reported_at = 0.0
        self._to_follow, self._to_report = asyncio.Event(), asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Register, then take on the controls, so that no pause can fall between the two."""
        self.cluster.listener.start()
        with suppress(StoreError):
            await self._send(self._reported)
            await self._follow()
        self._tasks = [
            asyncio.create_task(_repeat(self._follow, self._to_follow)),
            asyncio.create_task(_repeat(self._report, self._to_report)),
        ]

    async def stop(self) -> None:
        self.cluster.listener.stop()
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        # A report that landed after `Cluster.leave` would have the others wait for nobody.
        await asyncio.to_thread(self._threads.shutdown)

    def _wake(self) -> None:
        for task in self._tasks[:1]:
            with suppress(RuntimeError):  # The loop has closed.
                task.get_loop().call_soon_threadsafe(self._to_follow.set)

    def _in_thread(self, work: Callable[..., _T], *inputs: Any) -> Awaitable[_T]:
        return asyncio.wrap_future(self._threads.submit(work, *inputs))

    async def _follow(self) -> float:
        changes, self._applied = await self._in_thread(self._read_changes)
        if SYNC in changes or changes.get(PAUSED):
            self._drain_is_due = self._applied
        for name, value in changes.items():
            if name == UPSTREAMS:
                self._set_upstreams(value)
            elif name != SYNC:
                self._controls.apply(name, value)
            self._to_report.set()
        return min(self.cluster.poll_seconds, self._heartbeat_seconds)

    def _read_changes(self) -> tuple[dict[str, Any], int]:
        with self.cluster.database.reading() as connection:
            return changed_controls(connection, self._applied)

    async def _report(self) -> float:
        # Only a pause waits on the count, and only for it to reach zero.
        is_paused = self._controls.is_paused
        is_busy = is_paused and self._controls.in_flight > 0
        state = (self._applied, int(is_busy))
        if self._drain_is_due > self._reported[0] or (is_paused and self._reported[1] > is_busy):
            await self._drain()
        if state != self._reported or self._until_heartbeat() <= 0:
            await self._send(state)
        return _COUNT_SECONDS if is_busy else self._until_heartbeat()

    async def _drain(self) -> None:
        """A long backlog must not make this replica look dead, or reads would go on without it."""
        draining = asyncio.wrap_future(self._drains.join())
        try:
            while not (await asyncio.wait([draining], timeout=self._heartbeat_seconds))[0]:
                with suppress(StoreError):
                    await self._send(self._reported)
            if isinstance(draining.exception(), OSError):
                await self._send(self._reported)
            draining.result()
        finally:
            draining.cancel()

    async def _send(self, state: tuple[int, int]) -> None:
        polled_every = self.cluster.poll_seconds
        await self._in_thread(self.cluster.report, *state)
        self._reported, self._reported_at = state, time.monotonic()
        if self.cluster.poll_seconds < polled_every:
            self._to_follow.set()

    def _until_heartbeat(self) -> float:
        return self._reported_at + self._heartbeat_seconds - time.monotonic()


async def _repeat(step: Callable[[], Awaitable[float]], woken: asyncio.Event) -> None:
    """`step` returns how long to wait for the next one, unless `woken` comes first."""
    while True:
        woken.clear()
        try:
            pause = await step()
        except Exception as error:
            if not isinstance(error, StoreError):
                logger.exception("This replica could not keep in step with the others.")
            pause = _RETRY_SECONDS
        with suppress(TimeoutError):
            async with asyncio.timeout(pause):
                await woken.wait()
