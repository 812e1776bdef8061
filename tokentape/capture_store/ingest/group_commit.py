"""Waiting for the disk from the event loop, with one sync for all who wait."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")


class GroupCommit(Generic[T]):
    """A thread that commits whatever has come since it last looked, and wakes the loop once.

    `commit` says of each item whether it succeeded, and must not raise. It also gets the items
    whose waiters were cancelled. All waiters are on one event loop.
    """

    def __init__(self, commit: Callable[[Sequence[T]], Sequence[bool]]) -> None:
        self._commit = commit
        self._groups: SimpleQueue[list[tuple[T, asyncio.Future[bool]]] | None] = SimpleQueue()
        self._gathered: list[tuple[T, asyncio.Future[bool]]] = []
        self._thread: threading.Thread | None = None

    def join(self, item: T) -> asyncio.Future[bool]:
        loop = asyncio.get_running_loop()
        if not self._gathered:
            # Waking the thread at once would give each call of this turn of the loop its own sync.
            loop.call_soon(self._hand_over)
        self._gathered.append((item, future := loop.create_future()))
        return future

    def stop(self) -> None:
        if self._thread:
            self._groups.put(None)
            self._thread.join()
            self._thread = None

    def _hand_over(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="sync", daemon=True)
            self._thread.start()
        self._groups.put(self._gathered)
        self._gathered = []

    def _run(self) -> None:
        while group := self._groups.get():
            while not self._groups.empty():
                if (more := self._groups.get()) is None:
                    self._groups.put(None)
                    break
                group += more
            results = self._commit([item for item, _ in group])
            futures = [future for _, future in group]
            with suppress(RuntimeError):  # The loop is closed, so nobody waits.
                futures[-1].get_loop().call_soon_threadsafe(_wake, futures, results)


def _wake(futures: Sequence[asyncio.Future[bool]], results: Sequence[bool]) -> None:
    for future, result in zip(futures, results, strict=True):
        if not future.cancelled():
            future.set_result(result)
