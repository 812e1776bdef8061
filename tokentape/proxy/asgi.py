"""The little of HTTP that the relay needs, straight on ASGI."""

from collections.abc import Iterable

from starlette.types import Receive, Send

from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject
from tokentape.protocols.compression import ZLIB_ENCODINGS, decompress

Headers = list[tuple[bytes, bytes]]

MAX_BODY_BYTES = 64 << 20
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


async def read_body(receive: Receive, headers: dict[bytes, bytes]) -> bytes:
    """Return the request's body, decompressed."""
    _check_size(int(headers.get(b"content-length", 0)))
    parts = []
    size = 0
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientLeftError
        parts.append(message.get("body", b""))
        _check_size(size := size + len(parts[-1]))
        if not message.get("more_body"):
            return _decompress(b"".join(parts), headers.get(b"content-encoding", b""))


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


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"The request body is larger than {MAX_BODY_BYTES >> 20} MiB."
        raise RefusalError(413, "body_too_large", message)


def _decompress(body: bytes, header: bytes) -> bytes:
    encoding = header.decode("latin-1").strip().lower()
    if encoding in ("", "identity"):
        return body
    if encoding not in (*ZLIB_ENCODINGS, "zstd"):
        message = f"Content-Encoding {encoding!r} is not supported. Use gzip, zstd or none."
        raise RefusalError(415, "unsupported_encoding", message)
    if not (plain := decompress(body, encoding, MAX_BODY_BYTES)):
        raise RefusalError(400, "corrupt_body", f"The request body is not valid {encoding} data.")
    _check_size(len(plain))
    return plain
