"""Keeps one serving process in step with the controls, and answers requests to drain."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial
from typing import Any

from tokentape.capture_store.cluster import Cluster, Membership, Peers, changed_controls
from tokentape.capture_store.database import StoreError
from tokentape.capture_store.ingest.recorder import Recorder
from tokentape.model import controls
from tokentape.proxy.steering import Steering
from tokentape.proxy.upstreams.pool import Pool

logger = logging.getLogger(__name__)

# Other processes' admin calls wait for this poll, and so do reads on other machines.
_POLL_SECONDS = {Peers.NONE: 1.0, Peers.ON_THIS_MACHINE: 0.1, Peers.ON_OTHER_MACHINES: 0.025}
_RETRY_SECONDS = 1.0


class Replica:
    def __init__(
        self, cluster: Cluster, recorder: Recorder, steering: Steering, pool: Pool, heartbeat: float
    ) -> None:
        self._cluster = cluster
        self._membership = Membership(cluster)
        self._recorder = recorder
        self._steering = steering
        self._pool = pool
        self._heartbeat_seconds = heartbeat
        self._applied = 0
        self._reported: tuple[int, int] | None = None
        self._reported_at = 0.0
        self._peers = Peers.NONE
        self._is_stopping = False
        self._woken = asyncio.Event()

    async def join(self) -> None:
        """Register, then take on the controls, so that no pause can fall between the two."""
        with suppress(StoreError):
            await asyncio.to_thread(self._membership.report, 0, 0)
            await self._apply_changes()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        self._cluster.wake_own_replica = partial(loop.call_soon_threadsafe, self._woken.set)
        while not self._is_stopping:
            self._woken.clear()
            try:
                await self._apply_changes()
                await self._report()
                pause = min(_POLL_SECONDS[self._peers], self._heartbeat_seconds)
            except Exception as error:
                if not isinstance(error, StoreError):
                    logger.exception("The controls could not be read.")
                pause = _RETRY_SECONDS
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._woken.wait()

    def stop(self) -> None:
        self._is_stopping = True
        self._woken.set()

    def leave(self) -> None:
        """Stop being waited for, once the journal is drained."""
        with suppress(StoreError, OSError):
            self._membership.leave()

    async def _apply_changes(self) -> None:
        changes, self._applied = await asyncio.to_thread(self._read_changes)
        for name, value in changes.items():
            if name == controls.UPSTREAMS:
                self._pool.configure(value)
            else:
                self._steering.apply(name, value)

    def _read_changes(self) -> tuple[dict[str, Any], int]:
        with self._cluster.database.reading() as connection:
            return changed_controls(connection, self._applied)

    async def _report(self) -> None:
        # Only a pause waits on the count, and otherwise it would change with every poll.
        state = (self._applied, self._steering.in_flight if self._steering.is_paused else 0)
        if state != self._reported:
            await self._drain()
        elif time.monotonic() - self._reported_at < self._heartbeat_seconds:
            return
        self._peers = await asyncio.to_thread(self._membership.report, *state)
        self._reported, self._reported_at = state, time.monotonic()

    async def _drain(self) -> None:
        """A long backlog must not make this replica look dead, or reads would go on without it."""
        draining = asyncio.create_task(asyncio.to_thread(self._recorder.sync))
        while not (await asyncio.wait([draining], timeout=self._heartbeat_seconds))[0]:
            with suppress(StoreError):
                await asyncio.to_thread(self._membership.report, *self._reported or (0, 0))
        draining.result()
