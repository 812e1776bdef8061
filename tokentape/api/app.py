"""The REST API as an ASGI application."""

from importlib.metadata import version

from fastapi import FastAPI
from prometheus_client import CollectorRegistry

from tokentape.api import admin, feeds, health, imports, trajectories
from tokentape.api.backend import Backend
from tokentape.api.responses import Json, handle_errors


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
    for router in (trajectories.router, feeds.router, imports.router, admin.router):
        app.include_router(router, prefix="/api/v1")
    app.include_router(health.router)
    handle_errors(app)
    return app
