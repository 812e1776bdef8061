"""The hook in requests. A stream is tapped at urllib3, where every way to read it meets."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from tokentape.client.capturing.scope import sending, start_tap
from tokentape.client.capturing.tap import Tap


def install(requests: Any) -> None:
    send = requests.Session.send

    @functools.wraps(send)
    def tapped_send(session: Any, request: Any, **options: Any) -> Any:
        encoding = request.headers.get("content-encoding", "")
        if not (tap := start_tap(request.method, request.url, encoding, lambda: request.body)):
            return send(session, request, **options)
        with sending(tap):
            response = send(session, request, **options)
        tap.begin(response.status_code, response.headers)
        if response._content is False and hasattr(response.raw, "read_chunked"):
            _follow(response, tap)
        else:
            tap.feed(response._content or b"", is_decoded=True)
            tap.end()
        return response

    requests.Session.send = tapped_send


def _follow(response: Any, tap: Tap) -> None:
    """Replace methods of this one response. Its other readers are built on these."""
    raw = response.raw
    read_chunked, close = raw.read_chunked, response.close

    def tapped(read: Callable[..., bytes]) -> Callable[..., bytes]:
        def tapped_read(amt: int | None = None, decode_content: Any = None, **more: Any) -> bytes:
            with tap.watching():
                data = read(amt, decode_content, **more)
            is_decoded = raw.decode_content if decode_content is None else decode_content
            tap.feed(data or b"", is_decoded=is_decoded)
            # The socket may be done while decoded bytes still wait for the caller.
            if raw.isclosed() and not len(getattr(raw, "_decoded_buffer", b"")):
                tap.end()
            return data

        return tapped_read

    def tapped_chunks(amt: int | None = None, decode_content: Any = None) -> Iterator[bytes]:
        with tap.watching():
            for chunk in read_chunked(amt, decode_content):
                tap.feed(chunk, is_decoded=bool(decode_content))
                yield chunk
        tap.end()

    def tapped_close() -> None:
        tap.close()
        close()

    for name in ("read", "read1"):
        if hasattr(raw, name):
            setattr(raw, name, tapped(getattr(raw, name)))
    raw.read_chunked, response.close = tapped_chunks, tapped_close
