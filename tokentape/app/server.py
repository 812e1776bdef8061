"""The whole server as one ASGI application: proxy, REST, viewer, journal drain and worker."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry
from starlette.responses import RedirectResponse
from starlette.types import Receive, Scope, Send

from tokentape.api.admission import waiting
from tokentape.api.app import create_api
from tokentape.api.parameters import Backend
from tokentape.app.building import build_options, make_tokenizers, note_build_options, token_bytes
from tokentape.app.guard import Guard
from tokentape.app.metrics import StateCollector, registry_for_calls
from tokentape.app.settings import ServerSettings, parse_pins
from tokentape.app.stopping import answer_if_interrupted, end_requests
from tokentape.app.store import open_database, open_recorder
from tokentape.app.worker_process import WorkerProcess
from tokentape.capture_store.database import StoreUnavailableError
from tokentape.cluster.controls import Controls
from tokentape.cluster.replica import Replica
from tokentape.engines.base import Extras
from tokentape.preserve.finder import Finder
from tokentape.preserve.preserver import Preserver
from tokentape.preserve.seams import SeamProcess
from tokentape.proxy.admission.access import Access
from tokentape.proxy.admission.limits import Bodies
from tokentape.proxy.admission.previous import Responses
from tokentape.proxy.app import Proxy
from tokentape.proxy.attempt import Dispatcher
from tokentape.proxy.offloading import ParsingProcess
from tokentape.proxy.recorder import CallRecorder
from tokentape.proxy.upstreams.pool import Pool
from tokentape.proxy.upstreams.upstream import Upstream
from tokentape.tokenization.templates.process import RenderProcess
from tokentape.viewer.app import create_viewer
from tokentape.viewer.pages.source import PageData
from tokentape.worker.builder import Builder
from tokentape.worker.indexer import Indexer
from tokentape.worker.reader import RecordReader

logger = logging.getLogger(__name__)

_READ_PATIENCE_SECONDS = 30


class App:
    def __init__(self, settings: ServerSettings) -> None:
        self._database = database = open_database(settings)
        try:
            database.check_schema()
            if build_options(settings) or not settings.no_worker:  # Or else a worker's own hold.
                note_build_options(settings, database)
        except StoreUnavailableError as error:
            logger.warning("%s. Calls will wait in the journal.", error)
        self._recorder = recorder = open_recorder(settings, database)
        self._worker = WorkerProcess(settings, background=not settings.no_worker)
        # It starts on first use. Calls wait for it, so it has the relay's own priority.
        self._renderer = WorkerProcess(settings, background=False, niceness=0)
        self._parser = WorkerProcess(settings, background=False, niceness=0)
        self._rendering = RenderProcess(self._renderer.call)
        self._controls = controls = Controls(parse_pins(settings.pin))
        kind: Callable[..., Upstream] = Upstream
        if settings.token_route:
            kind = _token_upstream(settings, self._rendering, controls)
        connect = partial(kind, engine=settings.engine, key=settings.upstream_key)
        connect = partial(connect, tokenizers=make_tokenizers(settings))
        self._pool = pool = Pool(settings.upstream, connect)
        self._upstream_timeout = settings.upstream_timeout
        self._requests: set[asyncio.Task[Any]] = set()
        timeout = settings.replica_timeout
        self._replica = Replica(database, recorder, controls, pool.configure, timeout)
        cluster = self._replica.cluster
        metrics = CollectorRegistry()
        metrics.register(StateCollector(database, recorder, pool, controls))

        self._preserver = None
        if settings.preserve_history:
            self._preserver = Preserver(
                Finder(cluster, settings.history_cache_mb << 20),
                SeamProcess(self._rendering),
                make_tokenizers(settings),
                restores_calls=settings.restore_tool_calls,
            )
        extras = Extras(settings.top_logprobs, settings.routed_experts, settings.sampling_masks)
        self._calls = CallRecorder(
            recorder,
            registry_for_calls(metrics),
            controls,
            Responses(cluster),
            self._preserver,
            ParsingProcess(self._parser.call),
            logprobs_mode=settings.logprobs_mode,
            required=settings.require_capture,
        )
        self._proxy = Proxy(
            Access(settings.api_key, settings.admin_key, any_host=settings.insecure),
            Bodies(settings.max_requests_mb << 20),
            Dispatcher(pool, controls, extras, self._preserver, native=settings.native),
            self._calls,
            run=settings.run,
        )

        self._builder = Builder(database, self._worker.derive)
        self._indexer = Indexer(database, self._worker.make_entries)
        reader = RecordReader(self._builder, _READ_PATIENCE_SECONDS, waiting, self._indexer)
        backend = Backend(
            database, recorder, reader, cluster, pool.describe, settings.admin_key, controls
        )
        api = create_api(backend, metrics)
        sync, spell = waiting()(cluster.sync), waiting()(partial(self._worker.call, token_bytes))
        pages = PageData(database, reader, sync, spell, controls, bool(settings.api_key))
        api.mount("/ui", create_viewer(pages))
        # This leads a browser to the viewer from the server's bare address.
        api.add_route("/", lambda _: RedirectResponse("ui/"), include_in_schema=False)
        api.router.lifespan_context = self.lifespan
        self._api = Guard(api, settings.admin_key, any_host=settings.insecure)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        extensions = scope.get("extensions", {})
        if scope["type"] == "websocket" and "websocket.http.response" in extensions:
            await send({"type": "websocket.http.response.start", "status": 426, "headers": []})
            await send({"type": "websocket.http.response.body", "body": b""})
        elif scope["type"] == "http" and (task := asyncio.current_task()):
            self._requests.add(task)
            try:
                if self._proxy.handles(scope):
                    await self._proxy(scope, receive, send)
                else:
                    await answer_if_interrupted(self._api, scope, receive, send)
            finally:
                self._requests.discard(task)
        else:
            await self._api(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, _: object = None) -> AsyncIterator[None]:
        """Run the background parts. An ASGI server does this itself."""
        self._recorder.start()
        self._worker.start(self._builder, self._indexer)
        await self._replica.start()
        watching = asyncio.create_task(self._pool.watch(self._controls, self._upstream_timeout))
        try:
            yield
        finally:
            watching.cancel()
            await self._calls.close()
            await self._replica.stop()
            if self._preserver:
                await self._preserver.close()
            self._rendering.close()
            await self._pool.close()
            await asyncio.to_thread(self._stop_storing)

    async def _end_requests(self, seconds: float) -> None:
        await end_requests(self._requests, self._controls, seconds)

    def _stop_storing(self) -> None:
        self._worker.stop()
        self._renderer.stop()
        self._parser.stop()
        if self._recorder.stop():
            self._replica.cluster.leave()
        self._database.close()


def _token_upstream(
    settings: ServerSettings, process: RenderProcess, controls: Controls
) -> Callable[..., Upstream]:
    """These import transformers, which no other server needs in the relay's process."""
    from tokentape.proxy.upstreams.resuming import Resuming
    from tokentape.proxy.upstreams.token_upstream import TokenUpstream
    from tokentape.token_route.route import TokenRoute

    route = TokenRoute(process, settings.response_template)
    if settings.engine == "tinker":
        from tokentape.proxy.upstreams.tinker_upstream import TinkerUpstream

        return partial(TinkerUpstream, route=route)
    resuming = Resuming(controls, settings.upstream_timeout) if settings.resume_aborted else None
    return partial(TokenUpstream, route=route, resuming=resuming)
