"""Doing some work once for all who wait for it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


class Rounds:
    """Runs `work` in a thread of its own. Those who ask during a round share the next one."""

    def __init__(self, work: Callable[[], None], name: str) -> None:
        self._work, self._name = work, name
        self._lock = threading.Lock()
        self._next: Future[None] | None = None
        self._is_running = False

    def join(self) -> Future[None]:
        """Return the outcome of a round that begins after this call. Nobody can cancel it."""
        with self._lock:
            if not self._is_running:
                threading.Thread(target=self._run, name=self._name, daemon=True).start()
                self._is_running = True
            if self._next is None:
                self._next = Future()
                self._next.set_running_or_notify_cancel()
            return self._next

    def _run(self) -> None:
        while True:
            with self._lock:
                outcome, self._next = self._next, None
                self._is_running = outcome is not None
            if outcome is None:
                return
            try:
                self._work()
            except BaseException as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)
