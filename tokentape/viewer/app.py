"""The viewer as an ASGI application."""

from http import HTTPStatus
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from tokentape.capture_store.database import StoreError
from tokentape.viewer.pages import group, lists, overview, run, trajectory
from tokentape.viewer.pages.source import PageData
from tokentape.viewer.rendering import render


class _Assets(StaticFiles):
    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers["cache-control"] = "no-cache"  # An upgrade must not meet old scripts.
        return response


def create_viewer(source: PageData) -> Starlette:
    routes = [
        Route("/", overview.show_overview),
        Route("/trajectories", lists.show_trajectories),
        Route("/groups", lists.show_groups),
        Route("/group", group.show_group),
        Route("/runs", lists.show_runs),
        Route("/run", run.show_run),
        Route("/trajectories/{id}", trajectory.show_trajectory),
        Route("/trajectories/{id}/calls/{exchange}", trajectory.show_trajectory),
        Route("/trajectories/{id}/records/{record}", trajectory.show_record),
        Route("/exchanges/{id}", trajectory.show_exchange),
        Mount("/static", _Assets(packages=[(__package__, "static")])),
    ]
    app = Starlette(
        routes=routes, exception_handlers=dict.fromkeys((HTTPException, StoreError), _explain)
    )
    app.state.source = source
    return app


def _explain(request: Request, error: Exception) -> Response:
    status, message = (
        (error.status_code, error.detail) if isinstance(error, HTTPException) else (503, str(error))
    )
    return render(request, "error", status, title=HTTPStatus(status).phrase, message=message)
