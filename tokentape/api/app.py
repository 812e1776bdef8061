"""The REST API as an ASGI application."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from tokentape.api import admin, batches, feeds, images, trajectories
from tokentape.api.admission import LABELLING, ReadAdmission
from tokentape.api.parameters import Backend, UnsyncedStore
from tokentape.api.responses import Json, error_response, handle_errors


def create_api(backend: Backend, metrics: CollectorRegistry) -> FastAPI:
    app = FastAPI(
        title="Tokentape",
        version=version("tokentape"),
        default_response_class=Json,
        # FastAPI's pages load scripts from other hosts.
        docs_url=None,
        redoc_url=None,
    )
    app.state.backend, app.state.metrics = backend, metrics
    app.state.labelling = asyncio.Semaphore(LABELLING)
    # `include_router` would analyse every route again, during the first request.
    for module in (trajectories, feeds, batches, images, admin):
        app.router.routes.extend(module.router.routes)
    app.router.routes.extend(router.routes)
    handle_errors(app)
    app.add_middleware(ReadAdmission)
    return app


router = APIRouter(default_response_class=Json)
# Requests that wait for a locked database may hold all the other threads.
_SCRAPES = ThreadPoolExecutor(4, "metrics")


@router.get("/healthz")
async def healthz() -> Json:
    """The process is alive."""
    return Json({"status": "ok"})


# Not in a thread: requests that wait for the database may hold them all.
@router.get("/readyz")
async def readyz(store: UnsyncedStore) -> Json:
    """Calls are being captured. With the database away they still are, into the journal."""
    if error := store.recorder.journal_error:
        return error_response(503, f"Calls are not being captured: {error}")
    return Json(
        {
            "status": "ok",
            "database": store.recorder.database_error is None,
            "upstream": any(u["healthy"] and not u["drained"] for u in store.upstreams()),
            "lost_calls": store.recorder.lost_calls,
            "paused": store.controls.is_paused,
        }
    )


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    loop = asyncio.get_running_loop()
    text = await loop.run_in_executor(_SCRAPES, generate_latest, request.app.state.metrics)
    return Response(text, media_type=CONTENT_TYPE_LATEST)
