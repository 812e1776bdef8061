"""Routes for whatever watches the server."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from tokentape.api.backend import UnsyncedStore
from tokentape.api.responses import Json, error_response

router = APIRouter()


@router.get("/healthz")
async def healthz() -> Json:
    """The process is alive."""
    return Json({"status": "ok"})


# Not in a thread: reads that wait for the database may hold them all.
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
        }
    )


@router.get("/metrics")
def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    return Response(generate_latest(request.app.state.metrics), media_type=CONTENT_TYPE_LATEST)
