"""Keeps one serving process in step with the controls, and answers requests to drain."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tokentape.capture_store.controls import changed_controls
from tokentape.capture_store.database import Database, StoreError
from tokentape.capture_store.ingest.recorder import Recorder
from tokentape.cluster.controls import UPSTREAMS, Controls
from tokentape.cluster.membership import Cluster

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_MAX_HEARTBEAT_SECONDS = 5.0


class Replica:
    def __init__(
        self,
        database: Database,
        recorder: Recorder,
        controls: Controls,
        set_upstreams: Callable[[dict[str, str]], None],
        timeout_seconds: float,
    ) -> None:
        self.cluster = Cluster(database, recorder, timeout_seconds, while_waiting=self._wake)
        self._recorder = recorder
        self._controls = controls
        self._set_upstreams = set_upstreams
        self._heartbeat_seconds = min(timeout_seconds / 4, _MAX_HEARTBEAT_SECONDS)
        self._applied = 0
        self._reported: tuple[int, int] | None = None
        self._reported_at = 0.0
        self._is_stopping = False
        self._woken = asyncio.Event()
        self._following: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Register, then take on the controls, so that no pause can fall between the two."""
        with suppress(StoreError):
            await asyncio.to_thread(self.cluster.report, 0, 0)
            await self._apply_changes()
        self._following = asyncio.create_task(self._follow())

    async def stop(self) -> None:
        self._is_stopping = True
        self._woken.set()
        if self._following:
            await self._following

    def _wake(self) -> None:
        """A thread that waits for all replicas is not to wait for this one's next poll."""
        if self._following:
            self._following.get_loop().call_soon_threadsafe(self._woken.set)

    async def _follow(self) -> None:
        while not self._is_stopping:
            self._woken.clear()
            try:
                await self._apply_changes()
                await self._report()
                pause = min(self.cluster.poll_seconds, self._heartbeat_seconds)
            except Exception as error:
                if not isinstance(error, StoreError):
                    logger.exception("The controls could not be read.")
                pause = _RETRY_SECONDS
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._woken.wait()

    async def _apply_changes(self) -> None:
        changes, self._applied = await asyncio.to_thread(self._read_changes)
        for name, value in changes.items():
            if name == UPSTREAMS:
                self._set_upstreams(value)
            else:
                self._controls.apply(name, value)

    def _read_changes(self) -> tuple[dict[str, Any], int]:
        with self.cluster.database.reading() as connection:
            return changed_controls(connection, self._applied)

    async def _report(self) -> None:
        # Only a pause waits on the count, and otherwise it would change with every poll.
        state = (self._applied, self._controls.in_flight if self._controls.is_paused else 0)
        if state != self._reported:
            await self._drain()
        elif time.monotonic() - self._reported_at < self._heartbeat_seconds:
            return
        await asyncio.to_thread(self.cluster.report, *state)
        self._reported, self._reported_at = state, time.monotonic()

    async def _drain(self) -> None:
        """A long backlog must not make this replica look dead, or reads would go on without it."""
        draining = asyncio.create_task(asyncio.to_thread(self._recorder.sync))
        while not (await asyncio.wait([draining], timeout=self._heartbeat_seconds))[0]:
            with suppress(StoreError):
                await asyncio.to_thread(self.cluster.report, *self._reported or (0, 0))
        draining.result()
