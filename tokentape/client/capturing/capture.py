"""`capture` and `no_capture`."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from importlib.util import find_spec

from tokentape.client.capturing import hook_aiohttp, hook_httpx, hook_requests
from tokentape.client.capturing.scope import Scope, entered
from tokentape.client.trajectory import Trajectory

_installing = threading.Lock()
_uninstalled = {
    "httpx": hook_httpx.install,
    "httpx2": hook_httpx.install,
    "aiohttp": hook_aiohttp.install,
    "requests": hook_requests.install,
}


@contextmanager
def capture(trajectory: Trajectory | None = None) -> Iterator[Trajectory]:
    """Record the model calls of this task, and of the tasks it starts, into a trajectory.

    Requests and responses pass unchanged. The innermost scope takes a call.
    """
    with _installing:
        for name in [name for name in _uninstalled if find_spec(name)]:
            _uninstalled.pop(name)(import_module(name))
    scope = Scope(Trajectory() if trajectory is None else trajectory)
    try:
        with entered(scope):
            yield scope.trajectory
    finally:
        scope.is_over = True
        for tap in list(scope.open_taps):
            tap.record_so_far()


def no_capture() -> AbstractContextManager[None]:
    """Keep the calls inside, such as a judge's, from every enclosing `capture`."""
    return entered(None)
