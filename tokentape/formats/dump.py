"""The format `exchanges`: a trajectory with its labels and calls, from which nothing is lost."""

from collections.abc import Iterable

from tokentape.model.dump import dump_exchange
from tokentape.model.exchange import Exchange
from tokentape.model.jsonio import JsonObject
from tokentape.model.trajectory import TrajectoryInfo

_LABELS = ("run", "group", "reward", "metrics", "metadata", "finished", "has_gap")


def dump_trajectory(info: TrajectoryInfo, exchanges: Iterable[Exchange]) -> JsonObject:
    """Return what `tokentape import` and `POST /api/v1/import` read."""
    labels = {name: getattr(info, name) for name in _LABELS}
    return {"id": info.id, **labels, "exchanges": list(map(dump_exchange, exchanges))}
