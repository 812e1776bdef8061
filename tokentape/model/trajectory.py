"""What is known about a trajectory apart from its exchanges."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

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
    token_count: int | None = None
    """Of all its records. None while they are behind the exchanges."""
    created: bool = field(default=False, compare=False)
    """Only in the answer to an update: whether that made the trajectory."""

    def to_json(self) -> JsonObject:
        fields = {name: getattr(self, name) for name in self.__slots__ if name != "created"}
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
    q: str | None = None
    tool: str | None = None
    user: str | None = None
    request_metadata: tuple[tuple[str, str], ...] = ()
    min_length: int | None = None
    max_length: int | None = None
    min_metric: tuple[tuple[str, float], ...] = ()
    max_metric: tuple[tuple[str, float], ...] = ()

    @property
    def needs_index(self) -> bool:
        return bool(self.request_metadata) or (self.q, self.tool, self.user) != (None,) * 3

    @property
    def needs_records(self) -> bool:
        return (self.min_length, self.max_length) != (None, None)

    def known_at_once(self) -> "Filters":
        """Return those that do not depend on the worker."""
        searched = replace(self, q=None, tool=None, user=None, request_metadata=())
        return replace(searched, min_length=None, max_length=None)


KEYED_FILTERS = ("metadata", "request_metadata", "min_metric", "max_metric")
"""In a URL these are `NAME.KEY=VALUE`."""
MAX_LENGTH = 1 << 62
_MAX_KEYS = 32


def is_keyed(name: str) -> bool:
    kind, dot, _ = name.partition(".")
    return bool(dot) and kind in KEYED_FILTERS


def keyed_filters(parameters: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Read them from among a URL's parameters, as keywords of `Filters`, or raise ValueError."""
    found: dict[str, list[tuple[str, Any]]] = {kind: [] for kind in KEYED_FILTERS}
    for name, text in parameters:
        if is_keyed(name):
            kind, _, key = name.partition(".")
            try:
                found[kind].append((key, keyed_value(kind, text)))
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
            if len(found[kind]) > _MAX_KEYS:
                raise ValueError(f"A query takes at most {_MAX_KEYS} {kind} filters")
    return {kind: tuple(pairs) for kind, pairs in found.items()}


def split_pair(pair: str) -> tuple[str, str]:
    """Read an entry of one of `KEYED_FILTERS` as people type it, or raise ValueError."""
    key, equals, text = pair.partition("=")
    if not equals:
        raise ValueError(f"expected KEY=VALUE, got {pair!r}")
    return key, text


def keyed_value(kind: str, text: str) -> float | str:
    """Read the value of one of `KEYED_FILTERS`, or raise ValueError."""
    return finite(text) if kind.endswith("_metric") else text


def finite(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{text!r} is not a finite number, such as 0.5")
    return value


class Sort(StrEnum):
    """A minus puts the highest first. Those without a reward or a record are always last."""

    TIME = "time"
    NEWEST = "-time"
    REWARD = "reward"
    BEST = "-reward"
    LENGTH = "length"
    LONGEST = "-length"

    @property
    def by(self) -> "Sort":
        return Sort(self.removeprefix("-"))

    @property
    def descends(self) -> bool:
        return self is not self.by

    @property
    def last(self) -> float:
        return -math.inf if self.descends else math.inf

    def value_of(self, info: TrajectoryInfo) -> float:
        """Return what orders it before its time and id do, unless this is by time."""
        length = info.token_count if info.record_count else None
        value = info.reward if self.by is Sort.REWARD else length
        return self.last if value is None else value


def is_reward(value: Any) -> bool:
    """Whether a value of JSON is a number, or a boolean, that a float can hold."""
    return isinstance(value, int | float) and abs(value) < 2**1023
