"""A group of trajectories."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Self, Unpack

from tokentape.client.documents import dump_labels, load_labels, reading
from tokentape.client.record import Record
from tokentape.client.rows import RowOptions, Rows, to_rows
from tokentape.client.tokenizing import Options, one_model
from tokentape.client.trajectory import Trajectory
from tokentape.model.exchange import Status
from tokentape.model.jsonio import JsonObject

_LABELS = ("id", "run", "metrics", "metadata")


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

    def tokenize(
        self, *, multi_history: bool = False, model: str | None = None, **options: Unpack[Options]
    ) -> list[Record]:
        """Return each member's only record, or with `multi_history` all of them, in order."""
        calls = (e for member in self for e in member.exchanges if e.status is Status.COMPLETE)
        model = one_model(calls, model)
        records = []
        for member in self._labelled_members():
            found = member.tokenize(multi_history=multi_history, model=model, **options)
            records += found if isinstance(found, list) else [found]
        return records

    def to_rows(self, format: str, **options: Unpack[RowOptions]) -> Rows:
        """Return the members' records in a trainer's format, with their advantages."""
        members = [(member._labels(), member.exchanges) for member in self._labelled_members()]
        return to_rows(members, format, options, as_group=True)

    def to_json(self) -> JsonObject:
        """Return strict JSON values."""
        labels = dump_labels(**{name: getattr(self, name) for name in _LABELS})
        return labels | {"trajectories": [member.to_json() for member in self]}

    @classmethod
    def from_json(cls, dumped: JsonObject | str | bytes) -> Self:
        with reading("group", dumped) as given:
            members = [Trajectory.from_json(member) for member in given["trajectories"]]
            return cls(members, **load_labels(given, *_LABELS))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TrajectoryGroup) and self.to_json() == other.to_json()

    def __iter__(self) -> Iterator[Trajectory]:
        return iter(self.trajectories)

    def __len__(self) -> int:
        return len(self.trajectories)

    def __getitem__(self, index: int) -> Trajectory:
        return self.trajectories[index]

    def _labelled_members(self) -> list[Trajectory]:
        """Return the members under the group's name and run, where it has them."""
        return [replace(m, group=self.id or m.group, run=self.run or m.run) for m in self]
