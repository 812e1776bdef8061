"""Running an ASGI application on a socket."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from starlette.types import ASGIApp

_BACKLOG = 4096
# Longer than clients keep an idle connection, or one would be closed just as it is reused.
_KEEPALIVE_SECONDS = 120


def bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=_BACKLOG)


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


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
