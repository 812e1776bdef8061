"""Which trajectory, if any, takes the calls of the running task."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from tokentape.client.capturing.tap import Tap
from tokentape.client.trajectory import Trajectory
from tokentape.model import jsonio
from tokentape.protocols.compression import decoder
from tokentape.protocols.registry import WIRES

logger = logging.getLogger(__name__)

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
    method: str | None, url: object, content_encoding: str, body: Callable[[], object]
) -> Tap | None:
    """Return a tap if a scope wants this request. `body` gives bytes or text, if it has them."""
    scope = current.get()
    if scope is None or scope.is_over or method != "POST":
        return None
    try:
        path = urlsplit(str(url)).path.rstrip("/")
        wire = next((wire for wire in _LONGEST_PATH_FIRST if path.endswith(wire.path)), None)
        if wire is None:
            return None
        sent = body()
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
