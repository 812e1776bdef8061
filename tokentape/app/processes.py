"""Running the server in this process, or in several that share its port."""

import gc
import multiprocessing
import os
import signal
import socket
import tempfile
import threading
from functools import partial

from uvicorn.supervisors import Multiprocess

from tokentape.app import logs
from tokentape.app.listening import make_server
from tokentape.app.metrics import SHARED_FOLDER_VARIABLE
from tokentape.app.server import App
from tokentape.app.settings import ServerSettings

_BUSY_SECONDS = 60
_ALLOCATIONS_PER_COLLECTION = 20_000


def run(settings: ServerSettings, listener: socket.socket) -> None:
    """Serve until SIGTERM or SIGINT, then let running calls finish."""
    if settings.workers == 1:
        # Uvicorn raises the signal again once it has drained, which is no failure.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        make_server(_own_app(settings), drain_seconds=settings.drain_seconds).run([listener])
        return
    server = make_server(partial(_child_app, settings), drain_seconds=settings.drain_seconds)
    config = server.config
    config.factory, config.workers = True, settings.workers
    config.timeout_worker_healthcheck = _BUSY_SECONDS
    with tempfile.TemporaryDirectory(prefix="tokentape-metrics-") as folder:
        os.environ[SHARED_FOLDER_VARIABLE] = folder
        Multiprocess(config, [listener]).run()


def _child_app(settings: ServerSettings) -> App:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    logs.configure()
    threading.Thread(target=end_with_parent, daemon=True).start()
    return _own_app(settings)


def _own_app(settings: ServerSettings) -> App:
    """Build the app for a process that does nothing else, so its collector can be tuned."""
    app = App(settings)
    # A full collection would stall every stream while it walks the imported modules.
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    return app
