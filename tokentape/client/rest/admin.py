"""The operations that steer a running server. Each is a method of both clients."""

from typing import Any, TypedDict, Unpack

from tokentape.client.documents import plain
from tokentape.client.rest.operations import API, Listing, Request, Steps
from tokentape.client.rest.routes import trajectory_path
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject


class Pins(TypedDict, total=False):
    """Settings that replace an agent's own. `max_tokens` is a cap."""

    model: str
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float
    max_tokens: int


def control() -> Steps[JsonObject]:
    """Get `paused`, `weight_version`, the server's `pins` and the `replicas`."""
    state: JsonObject = yield Request("GET", f"{API}/control")
    return state


def pause(timeout: float = 600) -> Steps[None]:
    """Make new calls wait, and return once the running ones are over. An error leaves it so."""
    yield Request("POST", f"{API}/pause", body=_body(timeout=timeout), waits=timeout)


def resume(weight_version: str | int | None = None) -> Steps[None]:
    """Let calls go on, under a new weight version if one is given."""
    yield Request("POST", f"{API}/resume", body=_version(weight_version))


def set_weight_version(weight_version: str | int | None) -> Steps[None]:
    """Set the version of the generations for which the engine names none."""
    yield Request("PUT", f"{API}/weight-version", body=_version(weight_version))


def pin(trajectory_id: str | None = None, **pins: Unpack[Pins]) -> Steps[None]:
    """Replace the settings pinned for all calls, or for one trajectory's. No settings unpins."""
    path = API if trajectory_id is None else trajectory_path(trajectory_id)
    yield Request("PUT", f"{path}/pins", body=_body(**pins))


def issue_key(
    trajectory_id: str,
    *,
    run: str | None = None,
    group: str | None = None,
    expires_in: float | None = None,
) -> Steps[str]:
    """Get an API key that writes to this trajectory only, for `expires_in` seconds or a day."""
    body = _body(run=run, group=group, expires_in=expires_in)
    issued = yield Request("POST", f"{trajectory_path(trajectory_id)}/keys", body=body)
    return str(issued["key"])


def upstreams() -> Listing[JsonObject]:
    """List the engines, with their health and running calls."""
    return Listing(f"{API}/upstreams", dict)


def add_upstream(url: str) -> Steps[None]:
    """Add an engine, or take a drained one back."""
    yield Request("POST", f"{API}/upstreams", body=_body(url=url))


def drain_upstream(url: str) -> Steps[None]:
    """Send an engine no more calls. Those that are running finish."""
    yield Request("POST", f"{API}/upstreams/drain", body=_body(url=url))


def _version(version: str | int | None) -> bytes:
    return _body(weight_version=None if version is None else str(version))


def _body(**values: Any) -> bytes:
    return jsonio.dumps(plain({name: value for name, value in values.items() if value is not None}))
