"""The format `exchanges`: a trajectory with its labels and calls, from which nothing is lost."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from tokentape.model.dump import dump_exchange, load_exchange
from tokentape.model.exchange import Exchange, TokenIds
from tokentape.model.jsonio import JsonObject, fields_set
from tokentape.model.names import check_name, column_text
from tokentape.model.trajectory import TrajectoryInfo, is_reward

_LABELS: dict[str, tuple[type, ...]] = {
    "run": (str,),
    "group": (str,),
    "reward": (float, int),
    "metrics": (dict,),
    "metadata": (dict,),
    "finished": (bool,),
    "has_gap": (bool,),
    "set_aside": (str,),
}


@dataclass(slots=True)
class Reply:
    """What a file says of a reply, beside its message."""

    name: str
    """What an error calls it."""
    model: str | None = None
    started_at: int | None = None
    prompt_token_ids: TokenIds | None = None
    token_ids: TokenIds | None = None
    logprobs: list[Any] | None = None
    usage: JsonObject = field(default_factory=dict)
    generation: JsonObject = field(default_factory=dict)
    """Further fields of its generation, as `exchange` has those of its call."""
    exchange: JsonObject = field(default_factory=dict)


@dataclass(slots=True)
class Chat:
    """A conversation from outside the store."""

    request: JsonObject
    """A Chat request's other fields."""
    messages: list[JsonObject]
    replies: dict[int, Reply]
    """Those that are trained and so become calls, by their place."""


@dataclass(slots=True)
class IncomingTrajectory:
    """A trajectory from outside the store."""

    LABELS: ClassVar = frozenset(_LABELS)

    id: str
    labels: JsonObject
    """Only those that are set, so that importing never removes one."""
    exchanges: Iterable[Exchange]
    """They may be made as they are taken, once, and raise ValueError then."""
    chats: list[Chat] = field(default_factory=list)
    """What its calls are made up from, if they were not captured."""
    unread: set[str] = field(default_factory=set)
    """What the line holds that no record will."""

    @property
    def is_text(self) -> bool:
        return bool(self.chats)


def dump_trajectory(info: TrajectoryInfo, exchanges: Iterable[Exchange]) -> JsonObject:
    """Return what `tokentape import` and `POST /api/v1/import` read.

    Its exchanges are an iterator, since each repeats the conversation so far.
    """
    labels = {name: getattr(info, name) for name in _LABELS}
    return {"trajectory_id": info.id, **labels, "exchanges": map(dump_exchange, exchanges)}


def load_trajectory(dumped: JsonObject) -> IncomingTrajectory:
    """Read what `dump_trajectory` wrote. Raise ValueError, naming the cause, for all else."""
    name = checked_id("trajectory", dumped.get("trajectory_id", dumped.get("id")))
    if not isinstance(dumped["exchanges"], list | Iterator):
        raise ValueError("exchanges must be a list, as `--format exchanges` writes it")
    return IncomingTrajectory(name, load_labels(dumped), map(_loaded, dumped["exchanges"]))


def _loaded(dumped: Any) -> Exchange:
    exchange = load_exchange(dumped)
    checked_id("exchange", exchange.id)
    return exchange


def load_labels(row: JsonObject) -> JsonObject:
    labels = fields_set(row, *_LABELS)
    for name, value in labels.items():
        if name == "reward" and not is_reward(value):
            raise ValueError(f"the reward {value!r} must be a finite number, without quotes")
        if name in ("run", "group"):
            labels[name] = checked_id(name, value)
        elif name == "set_aside":
            labels[name] = column_text(value or None)
        elif not isinstance(value, _LABELS[name]):
            raise ValueError(
                f"{name} must be {'an object' if dict in _LABELS[name] else 'a boolean'}"
            )
    if not all(isinstance(v, int | float | None) for v in labels.get("metrics", {}).values()):
        raise ValueError("a metric is a number, a boolean or null")
    return {
        name: float(value) if name == "reward" else value
        for name, value in labels.items()
        if value or name == "reward"
    }


def checked_id(kind: str, name: Any) -> str:
    if type(name) not in (str, int):
        raise ValueError(f"the {kind} id must be text, not {name!r}")
    return check_name(kind, str(name))
