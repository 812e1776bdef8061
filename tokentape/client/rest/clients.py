"""`Client` and `AsyncClient`: the same operations, carried out over HTTP in two ways."""

import asyncio
import inspect
import os
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypedDict, TypeVar, Unpack, cast

import httpx

from tokentape.client.errors import ApiError, UnreachableError
from tokentape.client.rest import batching, routes
from tokentape.client.rest.operations import Listing, Request, Steps, resume
from tokentape.client.rest.routes import Results
from tokentape.client.trajectory import Trajectory
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import new_id
from tokentape.model.trajectory import TrajectoryInfo

P = ParamSpec("P")
T = TypeVar("T")
_Http = TypeVar("_Http", httpx.Client, httpx.AsyncClient)


class _Connection(Generic[_Http]):
    _http_type: type[_Http]

    def __init__(
        self,
        url: str,
        *,
        admin_key: str | None = None,
        api_key: str | None = None,
        timeout: float | None = 600,
        **httpx_options: Any,
    ) -> None:
        """The keys are the server's, by default from its environment variables.

        `api_key` is only handed to rollouts, and only where no key can be issued for each. Other
        keywords go to httpx's client.
        """
        if not url.lower().startswith(("http://", "https://")):
            raise ValueError(f"{url!r} is no server address such as 'http://localhost:8400'.")
        self.url = url.rstrip("/").removesuffix("/v1")
        # Thousands of rollouts may end at once, and must queue for a connection without failing.
        patience = httpx.Timeout(timeout, connect=min(timeout or 10, 10), pool=None)
        self._http: _Http = self._http_type(base_url=self.url, timeout=patience, **httpx_options)
        self._api_key = api_key or os.environ.get("TOKENTAPE_API_KEY")
        self._admin_key = admin_key or os.environ.get("TOKENTAPE_ADMIN_KEY")
        if self._admin_key:
            self._http.headers["authorization"] = f"Bearer {self._admin_key}"
        self._options: dict[str, Any] = {**httpx_options, "timeout": timeout}

    def __reduce__(self) -> tuple[Callable[[str], Self], tuple[str]]:
        """A copy, as in another process, has the keys and opens its own connections."""
        keys: dict[str, Any] = {"admin_key": self._admin_key, "api_key": self._api_key}
        return partial(type(self), **keys, **self._options), (self.url,)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx.RequestError as error:
            address = self._http.base_url.copy_with(userinfo=b"")
            raise UnreachableError(
                f"Tokentape at {address} did not answer: {error!r}. Is `tokentape serve` running?"
            ) from error


class Connection(_Connection[httpx.Client]):
    _http_type = httpx.Client

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, steps: Steps[T]) -> T:
        try:
            request = next(steps)
            while True:
                request = resume(steps, request, self._send(request))
        except StopIteration as stop:
            return cast(T, stop.value)

    def _send(self, request: Request) -> httpx.Response:
        pauses = request.pauses(self._http.timeout)
        while True:
            with self._reaching():
                response = self._http.request(**request.arguments(self._http.timeout))
            if response.status_code != 503 or (pause := next(pauses, None)) is None:
                return response
            time.sleep(pause)


class AsyncConnection(_Connection[httpx.AsyncClient]):
    _http_type = httpx.AsyncClient

    @cached_property
    def _connections(self) -> asyncio.Semaphore:
        """Requests queue here. In httpx's own queue, their cost is quadratic."""
        limits = self._options.get("limits", httpx.Limits(max_connections=100))
        return asyncio.Semaphore(limits.max_connections or sys.maxsize)

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, steps: Steps[T]) -> T:
        try:
            request = next(steps)
            while True:
                request = resume(steps, request, await self._send(request))
        except StopIteration as stop:
            return cast(T, stop.value)

    async def _send(self, request: Request) -> httpx.Response:
        pauses = request.pauses(self._http.timeout)
        while True:
            async with self._connections:
                with self._reaching():
                    response = await self._http.request(**request.arguments(self._http.timeout))
            if response.status_code != 503 or (pause := next(pauses, None)) is None:
                return response
            await asyncio.sleep(pause)


class _Pages(Generic[T]):
    _listing: Listing[T]

    @property
    def cursor(self) -> str | None:
        """The place after the last page that was read to its end."""
        return self._listing.cursor

    @property
    def left_out(self) -> Counter[str]:
        """For a trainer's rows: how many records the pages so far left out, by reason."""
        return self._listing.left_out

    @property
    def caveats(self) -> Counter[str]:
        """For RL rows: how many records the pages so far kept with each caveat."""
        return self._listing.caveats


class Pages(_Pages[T]):
    """A list that is fetched as it is read. Reading a feed again gives what has changed since."""

    def __init__(self, connection: Connection, listing: Listing[T]) -> None:
        self._run, self._listing = connection._run, listing

    def __iter__(self) -> Iterator[T]:
        has_more = True
        while has_more:
            items, cursor, has_more = self._run(self._listing.page())
            yield from items
            self._listing.cursor = cursor


class AsyncPages(_Pages[T]):
    """`Pages`, for `async for`."""

    def __init__(self, connection: AsyncConnection, listing: Listing[T]) -> None:
        self._run, self._listing = connection._run, listing

    async def __aiter__(self) -> AsyncIterator[T]:
        has_more = True
        while has_more:
            items, cursor, has_more = await self._run(self._listing.page())
            for item in items:
                yield item
            self._listing.cursor = cursor


def blocking(operation: Callable[P, Steps[T]]) -> Callable[Concatenate[Connection, P], T]:
    def method(self: Connection, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._run(operation(*args, **kwargs))

    return _described_as(operation, method)


def awaited(
    operation: Callable[P, Steps[T]],
) -> Callable[Concatenate[AsyncConnection, P], Coroutine[Any, Any, T]]:
    async def method(self: AsyncConnection, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._run(operation(*args, **kwargs))

    return _described_as(operation, method)


def paged(listing: Callable[P, Listing[T]]) -> Callable[Concatenate[Connection, P], Pages[T]]:
    def method(self: Connection, /, *args: P.args, **kwargs: P.kwargs) -> Pages[T]:
        return Pages(self, listing(*args, **kwargs))

    return _described_as(listing, method)


def async_paged(
    listing: Callable[P, Listing[T]],
) -> Callable[Concatenate[AsyncConnection, P], AsyncPages[T]]:
    def method(self: AsyncConnection, /, *args: P.args, **kwargs: P.kwargs) -> AsyncPages[T]:
        return AsyncPages(self, listing(*args, **kwargs))

    return _described_as(listing, method)


def _described_as(operation: Callable[..., Any], method: T) -> T:
    """Let `help()` show the operation's name, text and parameters for the method."""
    for name in ("__name__", "__doc__"):
        setattr(method, name, getattr(operation, name))
    parameters = inspect.signature(operation).parameters.values()
    receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(method)["__signature__"] = inspect.Signature([receiver, *parameters])
    return method


_C = TypeVar("_C", Connection, AsyncConnection)


@dataclass(frozen=True)
class _Rollout(Generic[_C]):
    _client: _C = field(repr=False)
    id: str
    run: str | None
    group: str | None
    api_key: str = field(repr=False)
    """The agent's key. On a server with an admin key, it writes to this trajectory only."""
    name: str
    """What it was started as. That is its `id` too, unless another run used it first."""

    @property
    def anthropic_base_url(self) -> str:
        """The base URL for Anthropic's SDK and Claude Code, which add `/v1` themselves."""
        names = (("run", self.run), ("group", self.group), ("trajectory", self.name))
        path = (f"/{kind[0]}/{routes.segment(kind, name)}" for kind, name in names if name)
        return self._client.url + "".join(path)

    @property
    def base_url(self) -> str:
        """The base URL for OpenAI's SDK and whatever is like it."""
        return f"{self.anthropic_base_url}/v1"

    @property
    def env(self) -> dict[str, str]:
        """The environment variables that point an agent's process at this rollout."""
        return {
            "OPENAI_BASE_URL": self.base_url,
            "OPENAI_API_KEY": self.api_key,
            "ANTHROPIC_BASE_URL": self.anthropic_base_url,
            "ANTHROPIC_API_KEY": self.api_key,
        }


class Rollout(_Rollout[Connection]):
    def finish(self, **results: Unpack[Results]) -> TrajectoryInfo:
        """Mark the trajectory as finished, with its `reward`, `metrics` and `metadata`."""
        return self._client._run(routes.update(self.id, in_run=self.run, finished=True, **results))

    def restart(self, reason: str | None = None) -> TrajectoryInfo:
        """Set the calls so far aside for another attempt, and return their trajectory."""
        return self._client._run(routes.restart(self.id, run=self.run, reason=reason))

    def trajectory(self) -> Trajectory:
        return self._client._run(routes.trajectory(self.id, run=self.run))


class AsyncRollout(_Rollout[AsyncConnection]):
    async def finish(self, **results: Unpack[Results]) -> TrajectoryInfo:
        """Mark the trajectory as finished, with its `reward`, `metrics` and `metadata`."""
        return await self._client._run(
            routes.update(self.id, in_run=self.run, finished=True, **results)
        )

    async def restart(self, reason: str | None = None) -> TrajectoryInfo:
        """Set the calls so far aside for another attempt, and return their trajectory."""
        return await self._client._run(routes.restart(self.id, run=self.run, reason=reason))

    async def trajectory(self) -> Trajectory:
        return await self._client._run(routes.trajectory(self.id, run=self.run))


class Setup(TypedDict, total=False):
    run: str | None
    group: str | None
    metadata: Mapping[str, Any]
    pins: routes.Pins
    key_expires_in: float
    """Seconds; a day by default."""


def start(
    client: Connection | AsyncConnection, id: str | None, setup: Setup
) -> Steps[tuple[str, str | None, str | None, str, str]]:
    """Create the trajectory now, so that its group is not finished before it is."""
    labels: JsonObject = dict(setup)
    pins, expires_in = labels.pop("pins", None), labels.pop("key_expires_in", None)
    name = new_id("traj") if id is None else id
    # Pins that are refused must leave no member behind that never finishes.
    if pins:
        yield from routes.pin(name, run=setup.get("run"), **pins)
    info = yield from routes.update(name, in_run=setup.get("run"), **labels)
    name = info.name or info.id
    key = client._api_key or "unused"
    if client._admin_key or expires_in is not None:
        try:
            key = yield from routes.issue_key(
                name, run=info.run, group=info.group, expires_in=expires_in
            )
        except ApiError as error:
            # A server without an admin key signs no keys.
            if error.status != 400 or expires_in is not None:
                raise
    return info.id, info.run, info.group, key, name


class Client(Connection):
    """A Tokentape server's REST API. One client may serve many threads."""

    def rollout(self, id: str | None = None, **setup: Unpack[Setup]) -> Rollout:
        """Start a trajectory, and return the address and key for its agent."""
        return Rollout(self, *self._run(start(self, id, setup)))

    trajectories = paged(routes.trajectories)
    exchanges = paged(routes.exchanges)
    histories = paged(routes.histories)
    records = paged(routes.records)
    rows = paged(routes.rows)
    groups = paged(routes.groups)
    info = blocking(routes.info)
    trajectory = blocking(routes.trajectory)
    update = blocking(routes.update)
    restart = blocking(routes.restart)
    upload = blocking(routes.upload)
    delete = blocking(routes.delete)
    exchange = blocking(routes.exchange)
    group = blocking(routes.group)
    stats = blocking(routes.stats)
    check_alive = blocking(routes.check_alive)
    check_ready = blocking(routes.check_ready)
    metrics = blocking(routes.metrics)

    image = blocking(routes.image)
    update_exchange = blocking(routes.update_exchange)
    update_group = blocking(batching.update_group)
    batch = blocking(batching.batch)
    delete_batch = blocking(batching.delete_batch)
    batches = paged(batching.batches)

    control = blocking(routes.control)
    pause = blocking(routes.pause)
    resume = blocking(routes.resume)
    set_weight_version = blocking(routes.set_weight_version)
    pin = blocking(routes.pin)
    issue_key = blocking(routes.issue_key)
    add_upstream = blocking(routes.add_upstream)
    drain_upstream = blocking(routes.drain_upstream)
    upstreams = paged(routes.upstreams)


class AsyncClient(AsyncConnection):
    """`Client` for asyncio: await each call, and read each list with `async for`."""

    async def rollout(self, id: str | None = None, **setup: Unpack[Setup]) -> AsyncRollout:
        """Start a trajectory, and return the address and key for its agent."""
        return AsyncRollout(self, *await self._run(start(self, id, setup)))

    trajectories = async_paged(routes.trajectories)
    exchanges = async_paged(routes.exchanges)
    histories = async_paged(routes.histories)
    records = async_paged(routes.records)
    rows = async_paged(routes.rows)
    groups = async_paged(routes.groups)
    info = awaited(routes.info)
    trajectory = awaited(routes.trajectory)
    update = awaited(routes.update)
    restart = awaited(routes.restart)
    upload = awaited(routes.upload)
    delete = awaited(routes.delete)
    exchange = awaited(routes.exchange)
    group = awaited(routes.group)
    stats = awaited(routes.stats)
    check_alive = awaited(routes.check_alive)
    check_ready = awaited(routes.check_ready)
    metrics = awaited(routes.metrics)

    image = awaited(routes.image)
    update_exchange = awaited(routes.update_exchange)
    update_group = awaited(batching.update_group)
    batch = awaited(batching.batch)
    delete_batch = awaited(batching.delete_batch)
    batches = async_paged(batching.batches)

    control = awaited(routes.control)
    pause = awaited(routes.pause)
    resume = awaited(routes.resume)
    set_weight_version = awaited(routes.set_weight_version)
    pin = awaited(routes.pin)
    issue_key = awaited(routes.issue_key)
    add_upstream = awaited(routes.add_upstream)
    drain_upstream = awaited(routes.drain_upstream)
    upstreams = async_paged(routes.upstreams)
