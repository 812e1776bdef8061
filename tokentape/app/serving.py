"""Serving on a socket: from a thread, in this process, or in several that share the port."""

import asyncio
import gc
import inspect
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.supervisors import Multiprocess

from tokentape.app import logs
from tokentape.app.metrics import SHARED_FOLDER_VARIABLE
from tokentape.app.server import App
from tokentape.app.server import logger as server_logger
from tokentape.app.settings import ServerSettings
from tokentape.app.stopping import ANSWER_SECONDS
from tokentape.model.names import host_and_port
from tokentape.proxy.upstreams import announcing

_BACKLOG = 4096
# Longer than clients keep an idle connection, or one would be closed just as it is reused.
_KEEPALIVE_SECONDS = 120


def bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=_BACKLOG)


def url_of(listener: socket.socket) -> str:
    return url_at(*listener.getsockname()[:2])


def url_at(host: str, port: int) -> str:
    return f"http://{host_and_port(host, port)}"


def make_server(
    app: Callable[..., Any], *, lifespan: bool = True, drain_seconds: int = 30
) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="on" if lifespan else "off",
        ws="none",
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEPALIVE_SECONDS,
        timeout_graceful_shutdown=drain_seconds,
        log_config=None,
        access_log=False,
        proxy_headers=False,
        # The engine's own are passed on.
        server_header=False,
        date_header=False,
    )
    return uvicorn.Server(config)


@contextmanager
def serving(app: ASGIApp, listener: socket.socket, *, lifespan: bool = True) -> Iterator[str]:
    """Serve from a thread for the length of the block, and give the address."""
    server = make_server(app, lifespan=lifespan)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    url = url_of(listener)
    thread.start()
    while not server.started and thread.is_alive():
        time.sleep(0.01)
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()


_BUSY_SECONDS = 60
_ALLOCATIONS_PER_COLLECTION = 20_000
_SWITCH_SECONDS = 0.001


def run(settings: ServerSettings, listener: socket.socket) -> None:
    """Serve until SIGTERM or SIGINT, then let running calls finish."""
    # Uvicorn's own limit is a last resort: it would answer with a bare 500 and a traceback.
    seconds = settings.drain_seconds + ANSWER_SECONDS + 1
    if settings.workers == 1:
        # Uvicorn raises the signal again once it has drained, which is no failure.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        make_server(_own_app(settings), drain_seconds=seconds).run([listener])
        return
    server = make_server(partial(_child_app, settings), drain_seconds=seconds)
    config = server.config
    config.factory, config.workers = True, settings.workers
    config.timeout_worker_healthcheck = _BUSY_SECONDS
    with tempfile.TemporaryDirectory(prefix="tokentape-metrics-") as folder:
        os.environ[SHARED_FOLDER_VARIABLE] = folder
        takes_target = "target" in inspect.signature(Multiprocess).parameters  # In older releases.
        target: dict[str, Any] = {"target": server.run} if takes_target else {}
        Multiprocess(config, sockets=[listener], **target).run()


class _SignalledApp(App):
    """ASGI tells an app of a shutdown only after its last request, so this one hears the signal."""

    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings)
        self._drain_seconds = settings.drain_seconds

    @asynccontextmanager
    async def lifespan(self, _: object = None) -> AsyncIterator[None]:
        loop, signalled = asyncio.get_running_loop(), asyncio.Event()

        def hear(uvicorns_handler: Any, *arguments: object) -> None:
            loop.call_soon_threadsafe(signalled.set)
            uvicorns_handler(*arguments)

        async def end_when_signalled() -> None:
            await signalled.wait()
            await self._end_requests(self._drain_seconds)

        for number in (signal.SIGINT, signal.SIGTERM):  # Uvicorn puts the old ones back.
            signal.signal(number, partial(hear, signal.getsignal(number)))
        async with super().lifespan():
            ending = asyncio.create_task(end_when_signalled())
            try:
                yield
            finally:
                ending.cancel()


def _child_app(settings: ServerSettings) -> App:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    logs.configure()
    logs.say_once(Path(os.environ[SHARED_FOLDER_VARIABLE]), server_logger, announcing.logger)
    threading.Thread(target=end_with_parent, daemon=True).start()
    return _own_app(settings)


def _own_app(settings: ServerSettings) -> App:
    """Build the app for a process that does nothing else, so its collector can be tuned."""
    app = _SignalledApp(settings)
    # A full collection would stall every stream while it walks the imported modules.
    gc.freeze()
    # The loop waits this long for its turn, each time that a thread runs Python.
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    return app
