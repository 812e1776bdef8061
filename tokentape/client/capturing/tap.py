"""Which calls a scope takes, and watching their bytes go by in any HTTP library. No I/O."""

import bisect
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Concatenate, ParamSpec
from urllib.parse import urlsplit

from tokentape.client.trajectory import Trajectory
from tokentape.engines.exchanges import Outcome, chat_form, read_exchange
from tokentape.engines.registry import author_of
from tokentape.model import clock, jsonio
from tokentape.model.exchange import Exchange
from tokentape.model.jsonio import Document, JsonObject
from tokentape.protocols import sse
from tokentape.protocols.base import Assembler, Previous, Wire
from tokentape.protocols.compression import decoder
from tokentape.protocols.registry import WIRES

logger = logging.getLogger(__name__)

P = ParamSpec("P")


def _while_open(
    step: Callable[Concatenate["Tap", P], None],
) -> Callable[Concatenate["Tap", P], None]:
    """Skip the step once the call is over, and keep its faults from the caller."""

    @functools.wraps(step)
    def guarded(tap: "Tap", /, *args: P.args, **kwargs: P.kwargs) -> None:
        if tap not in tap.open_taps:
            return
        try:
            step(tap, *args, **kwargs)
        except Exception:
            logger.exception("A call could not be captured. It goes on unharmed.")
            tap.trajectory.has_gap = True
            tap.open_taps.discard(tap)

    return guarded


class Tap:
    def __init__(
        self,
        trajectory: Trajectory,
        open_taps: set["Tap"],
        wire: Wire,
        body: bytes,
        request: JsonObject,
    ) -> None:
        self.trajectory, self.open_taps = trajectory, open_taps
        self._wire, self._body, self._request = wire, body, request
        self._started_at = clock.now()
        self._first_byte_at: int | None = None
        self._status: int | None = None
        self._decode = decoder("")
        self._pieces: list[bytes] = []
        self._parser = sse.Parser()
        self._assembler: Assembler | None = None
        self._exchange: Exchange | None = None
        open_taps.add(self)

    @_while_open
    def attempt(self, step: Callable[[], object]) -> None:
        """Run a step that relies on an HTTP library's insides, which differ between releases."""
        step()

    @_while_open
    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        self._status, self._first_byte_at = status, clock.now()
        self._decode = decoder(headers.get("content-encoding", ""))
        kind = headers.get("content-type", "").lower()
        if status < 300 and kind.startswith(sse.MEDIA_TYPE.decode()):
            self._assembler = self._wire.assembler(self._request)

    @_while_open
    def feed(self, data: bytes, *, is_decoded: bool) -> None:
        """Take the bytes that the caller is about to get."""
        data = data if is_decoded else self._decode(data)
        if self._assembler is None:
            self._pieces.append(data)
        # The caller may stop at any event from the finish on, and never close the stream.
        elif self._read(self._parser.feed(data)) and self._assembler.finished:
            self._publish()

    @_while_open
    def end(self, *, broken_by: str | None = None, disconnected: bool = False) -> None:
        self._read(self._parser.close())
        self._publish(broken_by, disconnected)
        self.open_taps.discard(self)

    def close(self) -> None:
        """The caller will read no more."""
        self.end(disconnected=True)

    @_while_open
    def record_so_far(self) -> None:
        """Put the call into the trajectory as it stands. Reading on brings it up to date."""
        self._publish(disconnected=True)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """End the call if the library fails inside. A cancelled read may yet be tried again."""
        try:
            yield
        except Exception as error:
            self.end(broken_by=f"{type(error).__name__}: {error}")
            raise

    def _read(self, events: list[sse.Event]) -> bool:
        chunks = [chunk for e in events if e.data and (chunk := jsonio.load_object(e.data))]
        for chunk in chunks:
            assert self._assembler is not None
            self._assembler.add(chunk)
        return bool(chunks)

    def _outcome(self, broken_by: str | None, disconnected: bool) -> Outcome:
        if self._status is None:
            return Outcome(error=broken_by, disconnected=disconnected)
        if assembler := self._assembler:
            left = disconnected and not (assembler.finished or assembler.error)
            return Outcome.of_stream(
                self._status, assembler, broken_by=broken_by, disconnected=left
            )
        outcome = Outcome.of_body(self._status, b"".join(self._pieces))
        if outcome.response is None:
            outcome.error, outcome.disconnected = broken_by, disconnected and outcome.succeeded
        return outcome

    def _publish(self, broken_by: str | None = None, disconnected: bool = False) -> None:
        outcome = self._outcome(broken_by, disconnected)
        exchange = read_exchange(
            self._wire.protocol,
            self._body,
            self._request,
            outcome,
            author_of(outcome.response or {}),
            trajectory_id=self.trajectory.id,
            started_at=self._started_at,
            first_byte_at=self._first_byte_at,
            streamed=self._assembler is not None,
        )
        exchange.response_body = Document(exchange.response_body.raw)
        if self._exchange is None:
            exchange.chat_body = chat_form(self._wire, self._request, self._previous())
            self._exchange = exchange
            bisect.insort(self.trajectory.exchanges, exchange, key=attrgetter("started_at"))
            return
        for name in {each.name for each in fields(Exchange)} - {"id", "chat_body"}:
            setattr(self._exchange, name, getattr(exchange, name))

    def _previous(self) -> Previous | None:
        named = self._request.get("previous_response_id")
        for earlier in reversed(self.trajectory.exchanges) if named else ():
            if earlier.response_id == named and (previous := Previous.of(earlier)):
                return previous
        return None


_LONGEST_PATH_FIRST = sorted(WIRES, key=lambda wire: -len(wire.path))
# Other APIs use the same paths: an MCP client posts to /messages.
_MODEL_CALL_FIELDS = ("model", "messages", "prompt", "input")


@dataclass(slots=True)
class Scope:
    trajectory: Trajectory
    open_taps: set[Tap] = field(default_factory=set)
    is_over: bool = False
    """A task that was started inside the scope still sees it after its end."""


current: ContextVar[Scope | None] = ContextVar("tokentape_capture", default=None)


@contextmanager
def entered(scope: Scope | None) -> Iterator[None]:
    token = current.set(scope)
    try:
        yield
    finally:
        current.reset(token)


def start_tap(
    method: str | None, url: Callable[[], object], body: Callable[[], tuple[object, str]]
) -> Tap | None:
    """Return a tap if a scope wants this request. A fault in `url` or `body` spares the call.

    `body` gives the bytes or text, if the request has them, and their Content-Encoding.
    """
    scope = current.get()
    if scope is None or scope.is_over or method != "POST":
        return None
    try:
        path = urlsplit(str(url())).path.rstrip("/")
        wire = next((wire for wire in _LONGEST_PATH_FIRST if path.endswith(wire.path)), None)
        if wire is None:
            return None
        sent, content_encoding = body()
        if not isinstance(sent, str | bytes | bytearray):
            raise ValueError("its body is a stream, which only the HTTP library may read")
        data = decoder(content_encoding)(sent.encode() if isinstance(sent, str) else bytes(sent))
    except Exception as error:
        logger.warning("A call cannot be captured: %s", error)
        scope.trajectory.has_gap = True
        return None
    request = jsonio.load_object(data)
    if request is None or request.keys().isdisjoint(_MODEL_CALL_FIELDS):
        return None
    return Tap(scope.trajectory, scope.open_taps, wire, data, request)


@contextmanager
def sending(tap: Tap) -> Iterator[None]:
    """Hide the scope from any HTTP library below this one, so that the call is recorded once."""
    try:
        with entered(None), tap.watching():
            yield
    except BaseException:
        tap.close()
        raise
