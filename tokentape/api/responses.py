"""Response bodies and errors."""

from collections.abc import Iterable
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from tokentape.api import schemas
from tokentape.capture_store.database import StoreError
from tokentape.capture_store.naming import AmbiguousNameError
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject
from tokentape.model.validating import cause_of

_ERROR_TYPES = {400: "invalid_request", 413: "body_too_large", 503: "unavailable"}

_ERRORS: dict[int | str, JsonObject] = {
    "4XX": {"model": schemas.Error, "description": "The request is refused."},
    503: {"model": schemas.Error, "description": "Try again."},
}


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return jsonio.dumps_strict(content)


class Uncopied(Response):
    """A body that is sent from its buffer. Starlette takes a memoryview only from 0.38 on."""

    def render(self, content: Any) -> Any:
        return content


def api_router(**options: Any) -> APIRouter:
    return APIRouter(prefix="/api/v1", responses=_ERRORS, default_response_class=Json, **options)


def page(
    items: Iterable[JsonObject], next_cursor: str | None, *, has_more: bool, **more: Any
) -> Json:
    return Json({"data": list(items), "next_cursor": next_cursor, "has_more": has_more} | more)


def invalid(message: str) -> HTTPException:
    return HTTPException(400, message)


def not_found(kind: str, name: str, run: str | None = None) -> HTTPException:
    return HTTPException(404, f"There is no {kind} {name!r}{f' in run {run!r}' if run else ''}.")


def error_response(status: int, message: str, headers: Any = None) -> Json:
    kind = _ERROR_TYPES.get(status) or HTTPStatus(status).name.lower()
    return Json({"error": {"type": kind, "message": message}}, status, headers)


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    async def refused(_: Request, error: HTTPException) -> Json:
        return error_response(error.status_code, error.detail, error.headers)

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Json:
        return error_response(400, "; ".join(map(_describe, error.errors())))

    @app.exception_handler(AmbiguousNameError)
    async def ambiguous(_: Request, error: AmbiguousNameError) -> Json:
        return error_response(409, f"{error}. Say which with ?run=.")

    @app.exception_handler(StoreError)
    async def unavailable(_: Request, error: StoreError) -> Json:
        return error_response(503, str(error), {"retry-after": "1"})

    @app.exception_handler(Exception)
    async def crashed(_: Request, error: Exception) -> Json:
        return error_response(500, f"{type(error).__name__}. The server's log has the details.")


def _describe(problem: JsonObject) -> str:
    place = ".".join(map(str, problem["loc"][1:])) or problem["loc"][0]
    return f"{place}: {cause_of(problem)}"
