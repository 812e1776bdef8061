"""The whole server as one ASGI application: proxy, REST, journal drain and worker."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from prometheus_client import CollectorRegistry
from starlette.types import Receive, Scope, Send

from tokentape.api.app import create_api
from tokentape.api.backend import Backend
from tokentape.app.metrics import CountingSink
from tokentape.app.settings.server import ServerSettings
from tokentape.app.store import open_database, open_recorder
from tokentape.app.ui import mount_viewer
from tokentape.app.worker_process import WorkerProcess
from tokentape.capture_store.database import StoreUnavailableError
from tokentape.proxy.app import Proxy
from tokentape.proxy.upstream import Upstream
from tokentape.worker.reader import RecordReader

logger = logging.getLogger(__name__)


class App:
    def __init__(self, settings: ServerSettings) -> None:
        self._database = database = open_database(settings)
        try:
            database.check_schema()
        except StoreUnavailableError as error:
            logger.warning("%s. Calls will wait in the journal.", error)
        self._recorder = recorder = open_recorder(settings, database)
        self._worker = WorkerProcess(settings, background=not settings.no_worker)
        metrics = CollectorRegistry()
        self._proxy = Proxy(
            Upstream(settings.upstream, settings.engine, settings.upstream_key),
            CountingSink(recorder, metrics),
            run=settings.run,
            logprobs_mode=settings.logprobs_mode,
        )
        reader = RecordReader(database, self._worker.build)
        backend = Backend(database, recorder, reader, recorder.sync)
        self._api = create_api(backend, metrics)
        mount_viewer(self._api, backend, settings)
        self._api.router.lifespan_context = self.lifespan

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_proxied = scope["type"] == "http" and self._proxy.handles(scope)
        await (self._proxy if is_proxied else self._api)(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, _: object = None) -> AsyncIterator[None]:
        """Run the background parts. An ASGI server does this itself."""
        self._recorder.start()
        self._worker.start()
        discovery = asyncio.create_task(self._proxy.upstream.discover([]))
        try:
            yield
        finally:
            discovery.cancel()
            await self._proxy.upstream.close()
            await asyncio.to_thread(self._recorder.stop)
            await asyncio.to_thread(self._worker.stop)
            self._database.close()


def create_app(**settings: Any) -> App:
    """Return the server as an ASGI app. The keywords are the options of `tokentape serve`."""
    return App(ServerSettings(**settings))
