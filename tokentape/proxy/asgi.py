"""The little of HTTP that the relay needs, straight on ASGI."""

import asyncio
from collections.abc import Iterable
from typing import Any

from starlette.types import Receive, Send

from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject

Headers = list[tuple[bytes, bytes]]

JSON_HEADERS = [(b"content-type", b"application/json")]
_SHORTEST_SECRET = 8

# They describe one connection or one encoding of the body, and so do not cross a proxy.
_HOP_HEADERS = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade host expect content-length content-encoding accept-encoding".split()
)


class RefusalError(Exception):
    """The proxy itself answers this call, with an error."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code, self.message = status, code, message


class ClientLeftError(Exception):
    pass


def interrupt(task: asyncio.Task[Any], refusal: RefusalError) -> None:
    """Make a request's task give up whatever it waits for, and answer with `refusal`."""
    task.cancel(refusal)


def refusal_in(cancellation: asyncio.CancelledError) -> RefusalError | None:
    """Return what the task was interrupted with. None stands for any other cancellation."""
    return next((why for why in cancellation.args if isinstance(why, RefusalError)), None)


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    lowered = [(name.lower(), value) for name, value in headers]
    named = b",".join(value for name, value in lowered if name == b"connection")
    dropped = _HOP_HEADERS.union(named.lower().replace(b" ", b"").split(b","))
    return [(name, value) for name, value in lowered if name not in dropped]


async def start(send: Send, status: int, headers: Headers) -> None:
    await send({"type": "http.response.start", "status": status, "headers": headers})


async def write(send: Send, data: bytes, *, last: bool = False) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": not last})


async def respond(send: Send, status: int, headers: Headers, body: bytes) -> None:
    await start(send, status, [*headers, (b"content-length", b"%d" % len(body))])
    await write(send, body, last=True)


async def respond_json(send: Send, status: int, body: JsonObject) -> None:
    await respond(send, status, JSON_HEADERS, jsonio.dumps_strict(body))


def redact(text: bytes, secret: bytes) -> bytes:
    """Servers quote a key that they refuse. One as short as "x" is a placeholder, not a secret."""
    return text.replace(secret, b"[redacted]") if len(secret) >= _SHORTEST_SECRET else text


def redacted(text: str, secret: bytes) -> str:
    return redact(jsonio.text_bytes(text), secret).decode(errors="replace")
