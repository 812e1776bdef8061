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
from tokentape.viewer import pages
from tokentape.viewer.pages import PageData
from tokentape.viewer.rendering import render


class _Assets(StaticFiles):
    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers["cache-control"] = "no-cache"  # An upgrade must not meet old scripts.
        return response


def create_viewer(source: PageData) -> Starlette:
    routes = [
        Route("/", pages.show_overview),
        Route("/trajectories", pages.show_trajectories),
        Route("/groups", pages.show_groups),
        Route("/group", pages.show_group),
        Route("/trajectories/{id}", pages.show_trajectory),
        Route("/trajectories/{id}/calls/{exchange}", pages.show_trajectory),
        Route("/trajectories/{id}/records/{record}", pages.show_record),
        Route("/exchanges/{id}", pages.show_exchange),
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
