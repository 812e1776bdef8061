"""One rollout on a server: where its agent calls, and how it ends."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypedDict, TypeVar, Unpack

from tokentape.client import routes
from tokentape.client.connection import AsyncConnection, Connection
from tokentape.client.operations import Steps
from tokentape.client.routes import Results
from tokentape.client.trajectory import Trajectory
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
    """The key to give the agent. It opens this trajectory's model routes and nothing else."""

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
    run: str
    group: str
    metadata: Mapping[str, Any]


def start(id: str | None, **setup: Unpack[Setup]) -> Steps[tuple[str, str | None, str | None, str]]:
    """Create the trajectory now, so that its group is not finished before it is."""
    info = yield from routes.update(new_id("traj") if id is None else id, **setup)
    return info.id, info.run, info.group, "unused"
