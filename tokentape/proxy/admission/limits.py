"""Reading a request's body, and refusing one that would cost the other calls too much."""

import asyncio
import time
from typing import Any

from starlette.types import Receive

from tokentape.model.jsonio import JsonObject
from tokentape.protocols.choices import as_count, choice_count
from tokentape.protocols.completions import prompts_of
from tokentape.protocols.compression import ZLIB_ENCODINGS, decompress
from tokentape.proxy.asgi import ClientLeftError, RefusalError, interrupt

MAX_BODY_BYTES = 64 << 20
MAX_SEND_SECONDS = 120
MAX_MESSAGES = 20_000
MAX_CHOICES = 16_384
MAX_VALUES = 2_000_000
MAX_OBJECTS = 500_000
"""Of objects, arrays and strings, each of which costs far more to parse than a number."""

# Whatever a body of this size holds, the loop can inflate and parse it without a long stall.
_SMALL_BYTES = 2 << 20
_SLICE_BYTES = 1 << 18
_SWEEPS_PER_LIMIT = 20


class Bodies:
    """The request bodies in this process. Each counts from its first byte until `release`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._held = 0
        self._arriving: dict[asyncio.Task[Any], float] = {}
        self._sweep: asyncio.TimerHandle | None = None

    async def read(self, receive: Receive, headers: dict[bytes, bytes]) -> bytes:
        """Return the request's body, decompressed and safe to parse."""
        self._check_room(stated := int(headers.get(b"content-length", 0)), stated)
        body = await self._receive(receive)
        try:
            if encoding := headers.get(b"content-encoding"):
                plain = await _decompressed(body, encoding)
                self._hold(len(plain), len(plain) - len(body))
                body = plain
            if len(body) > _SMALL_BYTES:
                await _check_values(body)
        except BaseException:
            self.release(body)
            raise
        return body

    def release(self, body: bytes) -> None:
        self._held -= len(body)

    async def _receive(self, receive: Receive) -> bytes:
        task = asyncio.current_task()
        assert task
        self._arriving[task] = time.monotonic()
        self._sweep = self._sweep or self._next_sweep()
        parts, size = [], 0
        try:
            while (message := await receive())["type"] != "http.disconnect":
                parts.append(part := message.get("body", b""))
                self._hold(size + len(part), len(part))
                size += len(part)
                if not message.get("more_body"):
                    return b"".join(parts)
            raise ClientLeftError
        except BaseException:
            self._held -= size
            raise
        finally:
            del self._arriving[task]

    def _hold(self, size: int, added: int) -> None:
        self._check_room(size, added)
        self._held += added

    def _check_room(self, size: int, added: int) -> None:
        if size > MAX_BODY_BYTES:
            message = f"The request body is larger than {MAX_BODY_BYTES >> 20} MiB."
            raise RefusalError(413, "body_too_large", message)
        if self._held + added > self._max_bytes:
            message = (
                f"The requests in this server already fill its {self._max_bytes >> 20} MiB "
                "(--max-requests-mb). Try again."
            )
            raise RefusalError(503, "overloaded", message)

    def _next_sweep(self) -> asyncio.TimerHandle:
        """One timer serves all requests, most of which arrive at once."""
        seconds = MAX_SEND_SECONDS / _SWEEPS_PER_LIMIT
        return asyncio.get_running_loop().call_later(seconds, self._refuse_slow_senders)

    def _refuse_slow_senders(self) -> None:
        message = f"The request body did not arrive within {MAX_SEND_SECONDS} s."
        for task, since in self._arriving.items():
            if time.monotonic() - since > MAX_SEND_SECONDS:
                interrupt(task, RefusalError(408, "body_too_slow", message))
        self._sweep = self._next_sweep() if self._arriving else None


def check_counts(request: JsonObject) -> None:
    """Refuse a model call with too many messages, or one that asks for too many choices."""
    for name in ("messages", "input"):
        if isinstance(items := request.get(name), list) and len(items) > MAX_MESSAGES:
            message = f"`{name}` has {len(items):,} items, and the limit is {MAX_MESSAGES:,}."
            raise RefusalError(400, "too_many_messages", message)
    each = max(choice_count(request), as_count(request.get("best_of")))
    if each * len(prompts_of(request)) > MAX_CHOICES:
        message = (
            f"The request asks for more than {MAX_CHOICES:,} choices: `n` or `best_of`, times "
            "the number of prompts."
        )
        raise RefusalError(400, "too_many_choices", message)


async def _decompressed(body: bytes, header: bytes) -> bytes:
    encoding = header.decode("latin-1").strip().lower()
    if encoding in ("", "identity"):
        return body
    if encoding not in (*ZLIB_ENCODINGS, "zstd"):
        message = f"Content-Encoding {encoding!r} is not supported. Use gzip, zstd or none."
        raise RefusalError(415, "unsupported_encoding", message)
    plain = body if len(body) > _SMALL_BYTES else decompress(body, encoding, _SMALL_BYTES)
    if plain and len(plain) > _SMALL_BYTES:
        plain = await asyncio.to_thread(decompress, body, encoding, MAX_BODY_BYTES)
    if not plain:
        raise RefusalError(400, "corrupt_body", f"The request body is not valid {encoding} data.")
    return plain


async def _check_values(body: bytes) -> None:
    """Count the JSON's values without making them, a slice at a time.

    A parser cannot be stopped, and holds the GIL in any thread. 64 MiB of tiny objects would take
    it seconds and gigabytes.
    """
    commas = containers = quotes = 0
    escape = b""
    for start in range(0, len(body), _SLICE_BYTES):
        text = escape + body[start : start + _SLICE_BYTES]
        if b"\\" in text:
            text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        pieces = text.split(b'"')
        outside = b"".join(pieces[quotes % 2 :: 2])
        quotes += len(pieces) - 1
        commas += outside.count(b",")
        containers += outside.count(b"{") + outside.count(b"[")
        if commas >= MAX_VALUES or containers + quotes // 2 > MAX_OBJECTS:
            message = (
                f"The request's JSON has more than {MAX_VALUES:,} values, or more than "
                f"{MAX_OBJECTS:,} objects, arrays and strings."
            )
            raise RefusalError(413, "too_many_values", message)
        await asyncio.sleep(0)
