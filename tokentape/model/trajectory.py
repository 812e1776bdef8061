"""What is known about a trajectory apart from its exchanges."""

from dataclasses import dataclass, field

from tokentape.model import clock
from tokentape.model.jsonio import JsonObject


@dataclass(slots=True)
class TrajectoryInfo:
    id: str
    run: str | None = None
    group: str | None = None
    reward: float | None = None
    metrics: JsonObject = field(default_factory=dict)
    metadata: JsonObject = field(default_factory=dict)
    finished: bool = False
    has_gap: bool = False
    """Whether a call was answered but could not be captured."""
    grouping_tie: bool = False
    revision: int = 0
    """Rises with every change, across the whole store."""
    created_at: int = 0
    updated_at: int = 0
    models: list[str] = field(default_factory=list)
    exchange_count: int = 0
    record_count: int | None = None
    """None while the records are behind the exchanges."""
    build_error: str | None = None
    name: str | None = None
    """What its calls name. It is the id too, unless another run used it first."""
    set_aside: str | None = None
    """If these are the calls from before a restart: the reason for it."""
    truncated: bool | None = None
    """Whether it was cut short. None until its records are built."""

    def to_json(self) -> JsonObject:
        fields = {name: getattr(self, name) for name in self.__slots__}
        return fields | {name: clock.to_iso(fields[name]) for name in ("created_at", "updated_at")}


@dataclass(frozen=True, slots=True)
class Filters:
    """Selects trajectories. `since` (inclusive) and `until` (exclusive) bound `created_at`."""

    model: str | None = None
    run: str | None = None
    group: str | None = None
    since: int | None = None
    until: int | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    finished: bool | None = None
    metadata: tuple[tuple[str, str], ...] = ()
