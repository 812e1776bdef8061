"""Carrying out operations over HTTP, blocking or not."""

import inspect
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, cast

import httpx

from tokentape.client.errors import UnreachableError
from tokentape.client.rest.operations import Listing, Steps, resume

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
                with self._reaching():
                    response = self._http.request(**request.arguments(self._http.timeout))
                request = resume(steps, request, response)
        except StopIteration as stop:
            return cast(T, stop.value)


class AsyncConnection(_Connection[httpx.AsyncClient]):
    _http_type = httpx.AsyncClient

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
                with self._reaching():
                    response = await self._http.request(**request.arguments(self._http.timeout))
                request = resume(steps, request, response)
        except StopIteration as stop:
            return cast(T, stop.value)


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
