"""A trajectory and a group of them, whole and in memory."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Self

from tokentape.client.documents import dump_labels, load_labels, reading
from tokentape.model.dump import dump_exchange, load_exchange
from tokentape.model.exchange import Exchange
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import new_id

_LABELS = ("run", "group", "reward", "metrics", "metadata", "finished", "has_gap", "revision")
_GROUP_LABELS = ("id", "run", "metrics", "metadata")


@dataclass(eq=False, repr=False)
class Trajectory:
    """The exchanges of one rollout, with its reward, metrics and metadata."""

    exchanges: list[Exchange] = field(default_factory=list)
    _: KW_ONLY
    id: str = field(default_factory=lambda: new_id("traj"))
    run: str | None = None
    group: str | None = None
    reward: float | None = None
    metrics: JsonObject = field(default_factory=dict)
    metadata: JsonObject = field(default_factory=dict)
    finished: bool = False
    has_gap: bool = False
    """Whether a call was made that could not be captured."""
    revision: int = 0
    """The server's, as of when this was fetched."""

    def to_json(self) -> JsonObject:
        """Return strict JSON values: one line of `tokentape export --format exchanges`."""
        labels = dump_labels(trajectory_id=self.id, **{n: getattr(self, n) for n in _LABELS})
        return labels | {"exchanges": [dump_exchange(exchange) for exchange in self.exchanges]}

    @classmethod
    def from_json(cls, dumped: JsonObject | str | bytes) -> Self:
        with reading("trajectory", dumped) as given:
            exchanges = [load_exchange(exchange) for exchange in given["exchanges"]]
            return cls(exchanges, id=given["trajectory_id"], **load_labels(given, *_LABELS))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trajectory) and self.to_json() == other.to_json()

    def __repr__(self) -> str:
        return f"<Trajectory {self.id!r}: {len(self.exchanges)} exchanges, reward={self.reward}>"


@dataclass(eq=False)
class TrajectoryGroup:
    """The trajectories of one task, which are compared with each other."""

    trajectories: list[Trajectory] = field(default_factory=list)
    _: KW_ONLY
    id: str | None = None
    run: str | None = None
    metrics: JsonObject = field(default_factory=dict)
    metadata: JsonObject = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.trajectories = list(self.trajectories)

    def to_json(self) -> JsonObject:
        labels = dump_labels(**{name: getattr(self, name) for name in _GROUP_LABELS})
        return labels | {"trajectories": [member.to_json() for member in self]}

    @classmethod
    def from_json(cls, dumped: JsonObject | str | bytes) -> Self:
        with reading("group", dumped) as given:
            members = [Trajectory.from_json(member) for member in given["trajectories"]]
            return cls(members, **load_labels(given, *_GROUP_LABELS))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TrajectoryGroup) and self.to_json() == other.to_json()

    def __iter__(self) -> Iterator[Trajectory]:
        return iter(self.trajectories)

    def __len__(self) -> int:
        return len(self.trajectories)

    def __getitem__(self, index: int) -> Trajectory:
        return self.trajectories[index]
