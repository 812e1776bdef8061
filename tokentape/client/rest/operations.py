"""REST operations without their I/O, so that the sync and the async client share each one.

An operation is a generator: it yields requests, is sent the body of each answer, and returns its
result.
"""

import re
import time
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date
from itertools import count, takewhile
from math import inf
from random import uniform
from typing import Any, Generic, TypeVar

import httpx

from tokentape.client.errors import ApiError, NotFoundError, TooFewGroupsError
from tokentape.formats.registry import ARROW
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject, as_object

T = TypeVar("T")

API = "/api/v1"
_RETRY_SECONDS, _FIRST_PAUSE, _LONGEST_PAUSE = 60.0, 0.2, 4.0
_SURROGATE = re.compile("[\ud800-\udfff]")
_HINTS = {401: " Pass the server's --admin-key as admin_key=, or set TOKENTAPE_ADMIN_KEY."}


@dataclass(frozen=True, slots=True)
class Request:
    method: str
    path: str
    params: Mapping[str, Any] = field(default_factory=dict)
    body: bytes | None = None
    is_text: bool = False
    """Whether the answer is text instead of JSON."""
    is_bytes: bool = False
    is_arrow: bool = False
    """Whether to ask for a page of rows as Arrow."""
    waits: float = 0
    """The seconds for which the server is asked to wait. Our timeout must outlast them."""
    is_repeatable: bool = True
    """Whether to send it again after a 503, though it may have had its effect."""

    def pauses(self, timeout: httpx.Timeout) -> Iterator[float]:
        """Yield how long to wait after each 503, for a time that begins with the first."""
        patience = min(_RETRY_SECONDS, timeout.read or inf, self.waits or inf)
        deadline = time.monotonic() + (patience if self.is_repeatable else 0)
        # Spread out, since many rollouts may have been refused at once.
        pauses = (uniform(0.5, 1) * min(_FIRST_PAUSE * 2**n, _LONGEST_PAUSE) for n in count())
        yield from takewhile(lambda pause: time.monotonic() + pause < deadline, pauses)

    def arguments(self, timeout: httpx.Timeout) -> JsonObject:
        """Return the keywords of httpx's `request`."""
        params = {name: _spell(value) for name, value in self.params.items() if value is not None}
        for name, text in params.items():
            if _SURROGATE.search("".join([name, *text])):
                raise ValueError(f"{name!r}={text!r} has a lone surrogate, which no URL can hold.")
        headers = {} if self.body is None else {"content-type": "application/json"}
        headers |= {"accept": ARROW} if self.is_arrow else {}
        if self.waits and timeout.read:
            timeout = httpx.Timeout(**timeout.as_dict() | {"read": timeout.read + self.waits})
        target = {"method": self.method, "url": self.path, "params": params}
        return target | {"content": self.body, "headers": headers, "timeout": timeout}

    def read(self, response: httpx.Response) -> Any:
        """Return the answer's body, or raise the error that it stands for."""
        status = response.status_code
        if response.is_success and self.is_bytes:
            return response.content
        if response.is_success and (self.is_text or not response.content):
            return response.text
        if response.is_success and response.headers.get("content-type") == ARROW:
            from tokentape.formats.arrow import read_page  # pyarrow is slow to import.

            return read_page(response.content)
        body = jsonio.load_object(response.content)
        if response.is_success and body is not None:
            return body
        error = as_object(as_object(body).get("error"))
        if not isinstance(error.get("message"), str):
            raise ApiError(
                f"{self.method} {response.url} answered HTTP {status} with "
                f"{response.text[:200]!r}. Is this the address of a Tokentape server?",
                status,
            )
        if error.get("type") == "too_few_groups":
            too_few = TooFewGroupsError(error["message"], status, error["type"])
            too_few.usable, too_few.skipped = error["usable"], Counter(error["skipped"])
            raise too_few
        kind = NotFoundError if status == 404 else ApiError
        raise kind(error["message"] + _HINTS.get(status, ""), status, error.get("type"))


Steps = Generator[Request, Any, T]


def resume(steps: Steps[T], request: Request, response: httpx.Response) -> Request:
    """Go on with an operation: with the answer's body, or with its error raised inside."""
    try:
        body = request.read(response)
    except ApiError as error:
        return steps.throw(error)
    return steps.send(body)


@dataclass(slots=True)
class Listing(Generic[T]):
    """A list that the server hands out in pages."""

    path: str
    parse: Callable[[JsonObject], T]
    params: Mapping[str, Any] = field(default_factory=dict)
    cursor: str | None = None
    left_out: Counter[str] = field(default_factory=Counter)
    caveats: Counter[str] = field(default_factory=Counter)
    is_arrow: bool = False

    def page(self) -> Steps[tuple[list[T], str | None, bool]]:
        """Return the items after `cursor`, the next cursor, and whether more items follow."""
        params = {**self.params, "cursor": self.cursor}
        page = yield Request("GET", self.path, params, is_arrow=self.is_arrow)
        self.left_out.update(page.get("left_out"))
        self.caveats.update(page.get("caveats"))
        if pending := page.get("pending"):
            warnings.warn(
                f"This list may lack some trajectories: {pending:,} are not indexed or built yet.",
                stacklevel=2,
            )
        return [self.parse(item) for item in page["data"]], page["next_cursor"], page["has_more"]

    def whole(self) -> Steps[list[T]]:
        found: list[T] = []
        has_more = True
        while has_more:
            items, self.cursor, has_more = yield from self.page()
            found += items
        return found


def _spell(value: Any) -> str | list[str]:
    if isinstance(value, frozenset):
        return sorted(value)
    if isinstance(value, date):
        return value.isoformat()
    return jsonio.as_text(value)
