"""Reading JSON bodies.

FastAPI's own reading has no limit, and refuses the content type that `curl -d` sends.
"""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message

from tokentape.api.responses import invalid

_SMALL_BYTES = 1 << 20


async def read_body(request: Request, max_bytes: int) -> bytes:
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > max_bytes:
                raise HTTPException(413, f"The body is larger than {max_bytes >> 20} MiB.")
    except ClientDisconnect as error:
        raise invalid("The body was cut short.") from error
    return bytes(body)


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
