"""A trajectory, whole and in memory."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, Self, TypeVar, Unpack, overload

from tokentape.client.documents import dump_labels, load_labels, reading
from tokentape.client.errors import HistoryError
from tokentape.client.histories.chat import ChatHistory
from tokentape.client.histories.converting import MessagesHistory, ResponsesHistory
from tokentape.client.histories.selecting import CompletionsHistory, History, selected, views
from tokentape.client.record import Record
from tokentape.client.rows import RowOptions, Rows, to_rows
from tokentape.client.tokenizing import Options, checked_tree, records_of, tokenizers_for
from tokentape.formats.dump import dump_trajectory
from tokentape.formats.registry import held_whole
from tokentape.model.dump import load_exchange
from tokentape.model.exchange import Exchange
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import new_id
from tokentape.model.trajectory import TrajectoryInfo

_T = TypeVar("_T")

_LABELS = (
    "run",
    "group",
    "reward",
    "metrics",
    "metadata",
    "finished",
    "has_gap",
    "revision",
    "set_aside",
)


@dataclass(eq=False, repr=False)
class Trajectory:
    """The exchanges of one rollout, with its reward, metrics and metadata.

    Wherever it is taken, `model` is a name or a glob, and is needed if there are several.
    """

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
    set_aside: str | None = None
    """If these are the calls from before a restart: the reason for it. They give no rows."""

    @overload
    def histories(
        self, protocol: Literal["chat"], *, model: str | None = None
    ) -> Sequence[ChatHistory]: ...
    @overload
    def histories(
        self, protocol: Literal["messages"], *, model: str | None = None
    ) -> Sequence[MessagesHistory]: ...
    @overload
    def histories(
        self, protocol: Literal["responses"], *, model: str | None = None
    ) -> Sequence[ResponsesHistory]: ...
    @overload
    def histories(
        self, protocol: Literal["completions"], *, model: str | None = None
    ) -> Sequence[CompletionsHistory]: ...
    @overload
    def histories(
        self, protocol: None = None, *, model: str | None = None
    ) -> Sequence[History]: ...
    def histories(
        self, protocol: str | None = None, *, model: str | None = None
    ) -> Sequence[History]:
        """Return an editable copy of each conversation. `protocol` leaves the others' calls out."""
        return views(self.exchanges, selected(self.exchanges, model, protocol), self._record_labels)

    @overload
    def history(self, protocol: Literal["chat"], *, model: str | None = None) -> ChatHistory: ...
    @overload
    def history(
        self, protocol: Literal["messages"], *, model: str | None = None
    ) -> MessagesHistory: ...
    @overload
    def history(
        self, protocol: Literal["responses"], *, model: str | None = None
    ) -> ResponsesHistory: ...
    @overload
    def history(
        self, protocol: Literal["completions"], *, model: str | None = None
    ) -> CompletionsHistory: ...
    @overload
    def history(self, protocol: None = None, *, model: str | None = None) -> History: ...
    def history(self, protocol: Any = None, *, model: str | None = None) -> History:
        """Return the only history, or raise HistoryError with the count."""
        found: Sequence[History] = self.histories(protocol, model=model)
        return self._only(found, "Take histories().")

    @overload
    def tokenize(
        self,
        *,
        multi_history: Literal[False] = False,
        model: str | None = None,
        **options: Unpack[Options],
    ) -> Record: ...
    @overload
    def tokenize(
        self, *, multi_history: Literal[True], model: str | None = None, **options: Unpack[Options]
    ) -> list[Record]: ...
    @overload
    def tokenize(
        self, *, multi_history: bool, model: str | None = None, **options: Unpack[Options]
    ) -> Record | list[Record]: ...
    def tokenize(
        self, *, multi_history: bool = False, model: str | None = None, **options: Unpack[Options]
    ) -> Record | list[Record]:
        """Return the record of the only history, or with `multi_history` those of all."""
        histories = checked_tree(selected(self.exchanges, model)).histories
        if not multi_history:
            self._only(histories, "Pass multi_history=True.")
        tokenizers = tokenizers_for(options)
        records = records_of(histories, self.exchanges, tokenizers, self._record_labels())
        return records if multi_history else records[0]

    def to_rows(self, format: str, **options: Unpack[RowOptions]) -> Rows:
        """Return the records in a trainer's format. Only a group's rows have an advantage."""
        return to_rows([(self._labels(), self.exchanges)], format, options, as_group=False)

    def to_json(self) -> JsonObject:
        """Return strict JSON values: one line of `tokentape export --format exchanges`."""
        dumped = held_whole(dump_trajectory(TrajectoryInfo(**self._labels()), self.exchanges))
        return dumped | dump_labels(**{name: getattr(self, name) for name in _LABELS})

    @classmethod
    def from_json(cls, dumped: JsonObject | str | bytes) -> Self:
        with reading("trajectory", dumped) as given:
            exchanges = [load_exchange(exchange) for exchange in given["exchanges"]]
            return cls(exchanges, id=given["trajectory_id"], **load_labels(given, *_LABELS))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trajectory) and self.to_json() == other.to_json()

    def __repr__(self) -> str:
        return f"<Trajectory {self.id!r}: {len(self.exchanges)} exchanges, reward={self.reward}>"

    def _labels(self) -> JsonObject:
        return {name: getattr(self, name) for name in ("id", *_LABELS)}

    def _record_labels(self) -> JsonObject:
        shared = {name: getattr(self, name) for name in ("run", "group", "reward", "revision")}
        copied = {"metrics": dict(self.metrics), "metadata": dict(self.metadata)}
        return shared | copied | {"trajectory_id": self.id}

    def _only(self, found: Sequence[_T], advice: str) -> _T:
        if len(found) != 1:
            calls = Counter(f"{e.status} {e.protocol}" for e in self.exchanges)
            counts = ", ".join(f"{count} {kind}" for kind, count in calls.items())
            advice = advice if found else f"Its calls: {counts or 'none'}."
            raise HistoryError(f"The trajectory {self.id!r} has {len(found)} histories. {advice}")
        return found[0]
