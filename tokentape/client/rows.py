"""Trajectories in a trainer's shape, by the code that REST and the export use."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, SupportsFloat

from tokentape.client.tokenizing import Options, built_outlines, one_model, tokenizers_for
from tokentape.formats.registry import Format, FormatOptions, Shaper, held_whole
from tokentape.formats.selection import Baseline, Caveat, Include, TrajectoryData, named
from tokentape.model.exchange import Exchange, ends_cut_short
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import is_of_model, one_of
from tokentape.model.record import Record, labelled
from tokentape.model.trajectory import TrajectoryInfo
from tokentape.tokenization.outlines import lazy_records
from tokentape.tokenization.records import as_built


class RowOptions(Options, total=False):
    model: str | None
    max_tokens: int | None
    """A longer record is left out whole."""
    include: Collection[str]
    """Any of `side-calls`, `retries` and `images`."""
    exclude: Collection[str]
    """Any of `grammar`, `truncation`, `no_weight_version` and `image_ranges_unknown`."""
    scale_advantages: bool
    records: Sequence[Record]
    """Records that you made, as of edited histories, to shape in place of the trajectories' own."""


class Rows(list[JsonObject]):
    """A list of rows, whose token lists are numpy arrays."""

    def __init__(self) -> None:
        super().__init__()
        self.left_out: Counter[str] = Counter()
        """How many records have no row, by reason."""
        self.caveats: Counter[str] = Counter()
        """How many records of an RL format are kept with each caveat."""


def to_rows(
    members: Sequence[tuple[JsonObject, list[Exchange]]],
    format: str,
    options: RowOptions,
    *,
    as_group: bool,
) -> Rows:
    """Shape trajectories, each given as its labels and its exchanges."""
    rest: Any = dict(options)
    selector, given = rest.pop("model", None), rest.pop("records", None)
    chosen = FormatOptions(
        one_of(Format, format),
        selector and _models([e for _, exchanges in members for e in exchanges], selector),
        rest.pop("max_tokens", None),
        frozenset(one_of(Include, name) for name in names_in(rest.pop("include", ()))),
        rest.pop("scale_advantages", False),
        frozenset(one_of(Caveat, name) for name in names_in(rest.pop("exclude", ()))),
    )
    tokenizers = tokenizers_for(rest)
    infos = [TrajectoryInfo(**labels) for labels, _ in members]
    if strays := {record.trajectory_id for record in given or ()} - {info.id for info in infos}:
        raise ValueError(f"Some records are of other trajectories: {list(strays)}.")
    rewards = [check_reward(info.id, info.reward) for info in infos if info.reward is not None]
    baseline = Baseline.of(rewards) if as_group else None
    rows, shaper = Rows(), Shaper(chosen)

    def source_of(info: TrajectoryInfo, exchanges: list[Exchange]) -> TrajectoryData:
        info.truncated = ends_cut_short(exchanges)
        source = TrajectoryData(info, [], {exchange.id: exchange for exchange in exchanges})
        if given is not None:
            source.records = labelled([r for r in given if r.trajectory_id == info.id], info)
        elif not chosen.format.shape.is_dump:
            outlines = built_outlines(exchanges, tokenizers)
            source.trajectory = info = as_built(info, outlines, exchanges)
            source.records = lazy_records(info, outlines, source.exchanges)
        if baseline and info.reward is not None:
            source.advantage = baseline.advantage(
                float(info.reward), scaled=chosen.scale_advantages
            )
        return source

    def sources() -> Iterator[TrajectoryData]:
        return map(source_of, infos, (exchanges for _, exchanges in members))

    for source in sources():
        source.members = sources if as_group else None
        shaped = shaper.shape(source)
        rows += map(held_whole, shaped.rows)
        rows.left_out.update(named(shaped.left_out))
        rows.caveats.update(named(shaped.caveats))
    return rows


def _models(exchanges: list[Exchange], selector: str) -> str | None:
    is_prefix = selector.endswith("*") and any(is_of_model(e.model, selector) for e in exchanges)
    return selector if is_prefix else one_model(exchanges, selector)


def names_in(include: Collection[str]) -> frozenset[str]:
    return frozenset([include] if isinstance(include, str) else include)


def check_reward(trajectory_id: str, reward: SupportsFloat) -> float:
    """A NaN would spoil a whole group's advantages, and sent as null it would remove the reward."""
    if not math.isfinite(number := float(reward)):
        raise ValueError(f"The reward of {trajectory_id!r} is {number}. It must be finite or None.")
    return number
