"""What a route is given: the store, and its checked parameters."""

import asyncio
import base64
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Query, Request, Response
from fastapi.routing import APIRoute
from pydantic import AfterValidator, BaseModel, ConfigDict
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Message

from tokentape.api.admission import waiting_on_the_loop
from tokentape.api.responses import Json, Uncopied, invalid
from tokentape.capture_store.database import Database
from tokentape.capture_store.ingest.recorder import Recorder
from tokentape.cluster.controls import Controls
from tokentape.cluster.membership import Cluster
from tokentape.formats.registry import json_parts
from tokentape.model import clock, jsonio
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import check_name
from tokentape.model.terms import checked_phrase
from tokentape.model.trajectory import KEYED_FILTERS, MAX_LENGTH, Filters, is_keyed, keyed_filters
from tokentape.worker.reader import RecordReader


@dataclass(frozen=True, slots=True)
class Backend:
    database: Database
    recorder: Recorder
    records: RecordReader
    cluster: Cluster
    upstreams: Callable[[], list[JsonObject]]
    admin_key: str | None
    controls: Controls


async def _as_it_is(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


UnsyncedStore = Annotated[Backend, Depends(_as_it_is)]


async def _up_to_date(request: Request, backend: UnsyncedStore) -> AsyncIterator[Backend]:
    async with waiting_on_the_loop():
        await backend.cluster.synced()
    async with request.app.state.labelling if request.method == "PATCH" else nullcontext():
        yield backend


Store = Annotated[Backend, Depends(_up_to_date)]


_T = TypeVar("_T")

DEFAULT_LIMIT = 100
MAX_LIMIT = 1000
BAD_CURSOR = "cursor: this is no `next_cursor` of this route."
MAX_PAGE_BYTES = 32 << 20
YEAR_SECONDS = 365 * clock.DAY_SECONDS
PREPARE_SECONDS = 2.0
"""For how long a list indexes and builds what its filters go by."""

Limit = Annotated[int, Query(ge=1, le=MAX_LIMIT)]
Cursor = Annotated[str | None, Query(description="The `next_cursor` of the page before.")]
RunOrEmpty = Annotated[str | None, AfterValidator(lambda run: run and check_name("run", run))]
Run = Annotated[
    RunOrEmpty,
    Query(description="Picks among the trajectories of one name. Empty picks the one with no run."),
]
_Time = Annotated[str | None, Query(description="ISO 8601; compared with `created_at`.")]
_Reward = Annotated[float | None, Query(allow_inf_nan=False)]
_Length = Annotated[int | None, Query(ge=0, le=MAX_LENGTH, description="Tokens in all records.")]
_Phrase = Annotated[
    str | None,
    Query(description="A phrase in the conversation."),
    AfterValidator(lambda text: None if text is None else checked_phrase(text)),
]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


def _filters(
    request: Request,
    model: str | None = None,
    run: str | None = None,
    group: str | None = None,
    since: _Time = None,
    until: _Time = None,
    min_reward: _Reward = None,
    max_reward: _Reward = None,
    finished: bool | None = None,
    q: _Phrase = None,
    tool: Annotated[str | None, Query(description="A tool that was called.")] = None,
    user: Annotated[str | None, Query(description="The `user` that a request named.")] = None,
    min_length: _Length = None,
    max_length: _Length = None,
) -> Filters:
    try:
        more = keyed_filters(request.query_params.multi_items())
    except ValueError as error:
        raise invalid(f"{error}.") from error
    more |= {"q": q, "tool": tool, "user": user, "min_length": min_length, "max_length": max_length}
    start, end = _time("since", since), _time("until", until)
    return Filters(model, run, group, start, end, min_reward, max_reward, finished, **more)


Filtered = Annotated[Filters, Depends(_filters)]


def only(*names: str, filters: bool = False) -> Any:
    """Refuse other parameters, since a misspelt filter would quietly select everything."""
    known = [*names, *(name for name in Filters.__slots__ if filters and name not in KEYED_FILTERS)]

    async def check(request: Request) -> None:
        for name in request.query_params:
            if name not in known and not (filters and is_keyed(name)):
                choices = ", ".join([*known, *(f"{kind}.KEY" for kind in KEYED_FILTERS if filters)])
                raise invalid(
                    f"{name!r} is no parameter of this route. It takes: {choices or 'none'}."
                )

    return Depends(check)


def encode_cursor(*parts: int | str) -> str:
    return base64.urlsafe_b64encode(jsonio.dumps(parts)).decode().rstrip("=")


def decode_cursor(cursor: str | None, *kinds: type, optional: int = 0) -> Any:
    """Return the cursor's parts, which must be of these types, or None without a cursor.

    The last `optional` parts may be missing.
    """
    if not cursor:
        return None
    try:
        parts = jsonio.loads(base64.urlsafe_b64decode(cursor + "=="))
    except ValueError:
        parts = None
    if (
        not isinstance(parts, list)
        or tuple(map(type, parts)) not in (kinds, kinds[: len(kinds) - optional])
        or not all(map(_fits, parts))
    ):
        raise invalid(BAD_CURSOR)
    return tuple(parts)


class Page:
    """The items of an answer. One can hold a whole conversation, so bytes are bounded as well."""

    def __init__(self, limit: int) -> None:
        self._limit, self.count, self._size = limit, 0, 0
        self._body = bytearray(b'{"data":[')

    @property
    def is_full(self) -> bool:
        return self.count == self._limit or (self.count > 0 and self._size >= MAX_PAGE_BYTES)

    def add(self, item: JsonObject) -> None:
        self._size = self._hold(item)
        self.count += 1

    def response(self, next_cursor: str | None, *, has_more: bool, **more: Any) -> Response:
        return self._written({"next_cursor": next_cursor, "has_more": has_more} | more)

    def _hold(self, item: JsonObject) -> int:
        """Return how many bytes the page has with this item."""
        self._body += b"," if self.count else b""
        for part in json_parts(item):
            self._body += part
        return len(self._body)

    def _written(self, rest: JsonObject) -> Response:
        self._body += b"]," + jsonio.dumps(rest)[1:]
        return Uncopied(memoryview(self._body), media_type=Json.media_type)


def paged(
    items: Sequence[_T],
    limit: int,
    position: Callable[[_T], tuple[int | str, ...]],
    to_json: Callable[[_T], JsonObject],
    **more: Any,
) -> Response:
    """Answer with up to `limit` items. One more than that shows that there is another page."""
    page = Page(limit)
    while page.count < len(items) and not page.is_full:
        page.add(to_json(items[page.count]))
    has_more = len(items) > page.count
    cursor = encode_cursor(*position(items[page.count - 1])) if has_more else None
    return page.response(cursor, has_more=has_more, **more)


def _fits(part: int | str) -> bool:
    return part.isprintable() if isinstance(part, str) else 0 <= part < 1 << 63


def _time(name: str, text: str | None) -> int | None:
    if text is None:
        return None
    try:
        # An unescaped "+" in a query string arrives as a space.
        return clock.from_iso(text[:11] + text[11:].replace(" ", "+"))
    except ValueError as error:
        raise invalid(f"{name}: {error}.") from error


_SMALL_BYTES = 1 << 20
_SILENCE_SECONDS = 60


async def body_parts(request: Request, max_bytes: int, too_large: str) -> AsyncIterator[bytes]:
    """Yield a body as it arrives. Beyond `max_bytes`, refuse it with the message `too_large`."""
    size, parts = 0, request.stream()
    try:
        while part := await asyncio.wait_for(anext(parts), _SILENCE_SECONDS):
            if (size := size + len(part)) > max_bytes:
                raise HTTPException(413, too_large)
            yield part
    except TimeoutError:
        message = f"No more of the body has come for {_SILENCE_SECONDS} s."
        raise HTTPException(408, message, {"connection": "close"}) from None
    except ClientDisconnect as error:
        raise invalid("The body was cut short.") from error


# FastAPI's own reading has no limit, and refuses the content type that `curl -d` sends.
async def read_body(request: Request, max_bytes: int) -> bytes:
    too_large = f"The body is larger than {max_bytes >> 20} MiB."
    return b"".join([part async for part in body_parts(request, max_bytes, too_large)])


class SmallJsonRoute(APIRoute):
    """A route whose body is bounded, and is JSON whatever its content type says."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_as_json(request: Request) -> Response:
            body = await read_body(request, _SMALL_BYTES)

            unread: list[Message] = [{"type": "http.request", "body": body}]

            async def receive() -> Message:
                return unread.pop() if unread else await request.receive()

            others = [header for header in request.scope["headers"] if header[0] != b"content-type"]
            request.scope["headers"] = [*others, (b"content-type", b"application/json")]
            return await handle(Request(request.scope, receive))

        return handle_as_json
