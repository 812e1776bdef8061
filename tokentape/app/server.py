"""The whole server as one ASGI application: proxy, REST, viewer, journal drain and worker."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from fastapi import FastAPI
from prometheus_client import CollectorRegistry
from starlette.responses import RedirectResponse
from starlette.types import Receive, Scope, Send

from tokentape.api.app import create_api
from tokentape.api.backend import Backend
from tokentape.app.building import token_bytes
from tokentape.app.guard import Guard
from tokentape.app.metrics import CountingSink, StateCollector
from tokentape.app.preserving import make_preserver
from tokentape.app.replica import Replica
from tokentape.app.settings import ServerSettings, parse_pins
from tokentape.app.store import open_database, open_recorder, sync_all
from tokentape.app.worker_process import WorkerProcess
from tokentape.capture_store.cluster import Cluster
from tokentape.capture_store.database import Database, StoreError, StoreUnavailableError
from tokentape.capture_store.queries import find_response
from tokentape.engines.base import Extras
from tokentape.model.exchange import Exchange
from tokentape.preserve.preserver import Preserver
from tokentape.proxy.admission.access import Access
from tokentape.proxy.admission.previous import Lookup, Responses
from tokentape.proxy.app import Proxy
from tokentape.proxy.asgi import RefusalError
from tokentape.proxy.capturing import Capturing, Sink
from tokentape.proxy.dispatch import Dispatcher
from tokentape.proxy.steering import Steering
from tokentape.proxy.upstreams.pool import Pool
from tokentape.proxy.upstreams.upstream import Upstream
from tokentape.viewer.app import create_viewer
from tokentape.viewer.source import PageData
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


def make_proxy(
    settings: ServerSettings,
    pool: Pool,
    steering: Steering,
    sink: Sink,
    lookup: Lookup,
    preserver: Preserver | None,
) -> Proxy:
    extras = Extras(settings.top_logprobs, settings.routed_experts)
    capturing = Capturing(
        sink,
        steering,
        Responses(lookup),
        logprobs_mode=settings.logprobs_mode,
        required=settings.require_capture,
        preserver=preserver,
    )
    return Proxy(
        Access(settings.api_key, settings.admin_key, any_host=settings.insecure),
        Dispatcher(pool, steering, extras, native=settings.native, preserver=preserver),
        capturing,
        run=settings.run,
    )


def response_lookup(database: Database, sync: Callable[[], None]) -> Lookup:
    def find(response_id: str, caller: str) -> Exchange | None:
        with database.reading() as connection:
            return find_response(connection, response_id, caller)

    def lookup(response_id: str, caller: str) -> Exchange | None:
        try:
            if exchange := find(response_id, caller):
                return exchange
            sync()  # It may still be in a journal.
            return find(response_id, caller)
        except StoreError as error:
            message = f"The response {response_id!r} cannot be looked up: the store is unavailable."
            raise RefusalError(503, "store_unavailable", message) from error

    return lookup


def mount_viewer(api: FastAPI, backend: Backend, worker: WorkerProcess) -> None:
    """Serve the viewer at /ui/, and lead a browser there from the server's bare address."""
    spell = partial(worker.call, token_bytes)
    source = PageData(backend.database, backend.records, backend.sync, spell)
    api.mount("/ui", create_viewer(source))
    api.add_route("/", lambda _: RedirectResponse("ui/"), include_in_schema=False)
