"""The whole server as one ASGI application: proxy, REST, viewer, journal drain and worker."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from prometheus_client import CollectorRegistry
from starlette.types import Receive, Scope, Send

from tokentape.api.app import create_api
from tokentape.api.backend import Backend
from tokentape.app.guard import Guard
from tokentape.app.metrics import CountingSink, StateCollector
from tokentape.app.preserving import make_preserver
from tokentape.app.relaying import make_proxy, response_lookup
from tokentape.app.replica import Replica
from tokentape.app.settings.proxy import parse_pins
from tokentape.app.settings.server import ServerSettings
from tokentape.app.store import open_database, open_recorder, sync_all
from tokentape.app.ui import mount_viewer
from tokentape.app.worker_process import WorkerProcess
from tokentape.capture_store.cluster import Cluster
from tokentape.capture_store.database import StoreUnavailableError
from tokentape.proxy.pool import Pool
from tokentape.proxy.steering import Steering
from tokentape.proxy.upstream import Upstream
from tokentape.worker.reader import RecordReader

logger = logging.getLogger(__name__)

_MAX_HEARTBEAT_SECONDS = 5.0


class App:
    def __init__(self, settings: ServerSettings) -> None:
        self._database = database = open_database(settings)
        try:
            database.check_schema()
        except StoreUnavailableError as error:
            logger.warning("%s. Calls will wait in the journal.", error)
        self._recorder = recorder = open_recorder(settings, database, settings.max_journal_mb << 20)
        self._worker = WorkerProcess(settings, background=not settings.no_worker)
        connect = partial(Upstream, engine=settings.engine, key=settings.upstream_key)
        self._pool = pool = Pool(settings.upstream, connect)
        steering = Steering(parse_pins(settings.pin))
        cluster = Cluster(database, recorder.journal, settings.replica_timeout)
        heartbeat = min(settings.replica_timeout / 4, _MAX_HEARTBEAT_SECONDS)
        self._replica = Replica(cluster, recorder, steering, pool, heartbeat)
        sync = partial(sync_all, recorder, cluster)

        metrics = CollectorRegistry()
        metrics.register(StateCollector(database, recorder, pool))
        sink = CountingSink(recorder, metrics)
        # It starts on first use. Calls wait for it, so it has the relay's own priority.
        self._renderer = WorkerProcess(settings, background=False, niceness=0)
        self._preserver = None
        if settings.preserve_history:
            self._preserver = make_preserver(settings, self._renderer, cluster, sync)
        lookup = response_lookup(database, sync)
        self._proxy = make_proxy(settings, pool, steering, sink, lookup, self._preserver)

        reader = RecordReader(database, self._worker.build)
        backend = Backend(
            database, recorder, reader, sync, cluster, pool.describe, settings.admin_key
        )
        api = create_api(backend, metrics)
        mount_viewer(api, backend, worker=self._worker)
        api.router.lifespan_context = self.lifespan
        self._api = Guard(api, settings.admin_key, any_host=settings.insecure)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket" and "websocket.http.response" in scope.get(
            "extensions", {}
        ):
            await send({"type": "websocket.http.response.start", "status": 426, "headers": []})
            await send({"type": "websocket.http.response.body", "body": b""})
        elif scope["type"] == "http" and self._proxy.handles(scope):
            await self._proxy(scope, receive, send)
        else:
            await self._api(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, _: object = None) -> AsyncIterator[None]:
        """Run the background parts. An ASGI server does this itself."""
        self._recorder.start()
        self._worker.start()
        await self._replica.join()
        following = asyncio.create_task(self._replica.run())
        watching = asyncio.create_task(self._pool.watch())
        try:
            yield
        finally:
            watching.cancel()
            self._replica.stop()
            await following
            if self._preserver:
                await self._preserver.close()
            await self._pool.close()
            await asyncio.to_thread(self._stop_storing)

    def _stop_storing(self) -> None:
        self._worker.stop()
        self._renderer.stop()
        if self._recorder.stop():
            self._replica.leave()
        self._database.close()
