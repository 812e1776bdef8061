"""Reading JSON bodies.

FastAPI's own reading has no limit, and refuses the content type that `curl -d` sends.
"""

from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message

from tokentape.api.responses import invalid

_SMALL_BYTES = 1 << 20


async def body_parts(request: Request, max_bytes: int, too_large: str) -> AsyncIterator[bytes]:
    """Yield a body as it arrives. Beyond `max_bytes`, refuse it with the message `too_large`."""
    size = 0
    try:
        async for part in request.stream():
            if (size := size + len(part)) > max_bytes:
                raise HTTPException(413, too_large)
            yield part
    except ClientDisconnect as error:
        raise invalid("The body was cut short.") from error


async def read_body(request: Request, max_bytes: int) -> bytes:
    too_large = f"The body is larger than {max_bytes >> 20} MiB."
    return b"".join([part async for part in body_parts(request, max_bytes, too_large)])


class SmallJsonRoute(APIRoute):
    """A route whose body is bounded, and is JSON whatever its content type says."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_as_json(request: Request) -> Response:
            body = await read_body(request, _SMALL_BYTES)

            async def receive() -> Message:
                return {"type": "http.request", "body": body}

            request.scope["headers"] = [(b"content-type", b"application/json")]
            return await handle(Request(request.scope, receive))

        return handle_as_json
