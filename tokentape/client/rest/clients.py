"""`Client` and `AsyncClient`, with their rollouts: the same operations, carried out in two ways."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypedDict, TypeVar, Unpack

from tokentape.client.errors import ApiError
from tokentape.client.rest import routes
from tokentape.client.rest.connection import (
    AsyncConnection,
    Connection,
    async_paged,
    awaited,
    blocking,
    paged,
)
from tokentape.client.rest.operations import Steps
from tokentape.client.rest.routes import Results
from tokentape.client.trajectory import Trajectory
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import new_id
from tokentape.model.trajectory import TrajectoryInfo

_C = TypeVar("_C", Connection, AsyncConnection)


@dataclass(frozen=True)
class _Rollout(Generic[_C]):
    _client: _C = field(repr=False)
    id: str
    run: str | None
    group: str | None
    api_key: str = field(repr=False)
    """The agent's key. On a server with an admin key, it writes to this trajectory only."""

    @property
    def anthropic_base_url(self) -> str:
        """The base URL for Anthropic's SDK and Claude Code, which add `/v1` themselves."""
        names = (("run", self.run), ("group", self.group), ("trajectory", self.id))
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
        return self._client._run(routes.update(self.id, finished=True, **results))

    def trajectory(self) -> Trajectory:
        return self._client._run(routes.trajectory(self.id))


class AsyncRollout(_Rollout[AsyncConnection]):
    async def finish(self, **results: Unpack[Results]) -> TrajectoryInfo:
        """Mark the trajectory as finished, with its `reward`, `metrics` and `metadata`."""
        return await self._client._run(routes.update(self.id, finished=True, **results))

    async def trajectory(self) -> Trajectory:
        return await self._client._run(routes.trajectory(self.id))


class Setup(TypedDict, total=False):
    run: str | None
    group: str | None
    metadata: Mapping[str, Any]
    pins: routes.Pins
    key_expires_in: float
    """Seconds; a day by default."""


def start(
    client: Connection | AsyncConnection, id: str | None, setup: Setup
) -> Steps[tuple[str, str | None, str | None, str]]:
    """Create the trajectory now, so that its group is not finished before it is."""
    labels: JsonObject = dict(setup)
    pins, expires_in = labels.pop("pins", None), labels.pop("key_expires_in", None)
    name = new_id("traj") if id is None else id
    # Pins that are refused must leave no member behind that never finishes.
    if pins:
        yield from routes.pin(name, **pins)
    info = yield from routes.update(name, **labels)
    key = client._api_key or "unused"
    if client._admin_key or expires_in is not None:
        try:
            key = yield from routes.issue_key(
                info.id, run=info.run, group=info.group, expires_in=expires_in
            )
        except ApiError as error:
            # A server without an admin key signs no keys.
            if error.status != 400 or expires_in is not None:
                raise
    return info.id, info.run, info.group, key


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
    upload = blocking(routes.upload)
    delete = blocking(routes.delete)
    exchange = blocking(routes.exchange)
    group = blocking(routes.group)
    stats = blocking(routes.stats)
    check_alive = blocking(routes.check_alive)
    check_ready = blocking(routes.check_ready)
    metrics = blocking(routes.metrics)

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
    upload = awaited(routes.upload)
    delete = awaited(routes.delete)
    exchange = awaited(routes.exchange)
    group = awaited(routes.group)
    stats = awaited(routes.stats)
    check_alive = awaited(routes.check_alive)
    check_ready = awaited(routes.check_ready)
    metrics = awaited(routes.metrics)

    control = awaited(routes.control)
    pause = awaited(routes.pause)
    resume = awaited(routes.resume)
    set_weight_version = awaited(routes.set_weight_version)
    pin = awaited(routes.pin)
    issue_key = awaited(routes.issue_key)
    add_upstream = awaited(routes.add_upstream)
    drain_upstream = awaited(routes.drain_upstream)
    upstreams = async_paged(routes.upstreams)
