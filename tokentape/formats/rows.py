"""From trajectories to the rows of one format."""

from collections import Counter
from dataclasses import dataclass

from tokentape.formats.options import FormatError, LeftOut, Takes
from tokentape.formats.registry import Format, FormatOptions
from tokentape.formats.selection import Material, TrajectoryData, select
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import column_text
from tokentape.model.record import Record


@dataclass(slots=True)
class Shaped:
    rows: list[JsonObject]
    """Token lists are numpy arrays."""
    left_out: Counter[LeftOut]


class Shaper:
    """Makes the rows of one export, and sees to it that RL rows are all of one model."""

    def __init__(self, options: FormatOptions, model: str | None = None) -> None:
        self.options = options
        self.model = model
        """The model of the RL rows so far."""

    def shape(self, source: TrajectoryData) -> Shaped:
        """Return a trajectory's rows. Raise FormatError if they would mix two models."""
        left_out: Counter[LeftOut] = Counter()
        info = source.trajectory
        labels = {"trajectory_id": info.id, "revision": info.revision}
        labels |= {"run": info.run, "group": info.group, "reward": info.reward}
        if self.options.format.is_rl:
            labels["advantage"] = source.advantage
        if self.options.format is Format.ART and info.reward is None:
            del labels["reward"]  # ART refuses null, and a judge may score the trajectory later.
        return Shaped([row | labels for row in self._rows(source, left_out)], left_out)

    def _rows(self, source: TrajectoryData, left_out: Counter[LeftOut]) -> list[JsonObject]:
        format, wanted = self.options.format, self.options.wanted
        records = []
        if wanted.takes is not Takes.CALLS:
            if reason := _why_not(source, format):
                left_out[reason] += 1
                return []
            records = list(select(source, wanted, left_out))
        if format.is_rl:
            self._check_models(records)
        return list(format.shape.rows(Material(source, wanted, records, left_out)))

    def _check_models(self, records: list[Record]) -> None:
        for model in (column_text(record.model) or "" for record in records):
            if self.model not in (None, model):
                raise FormatError(
                    f"The format {self.options.format} takes one model's tokens, and there are "
                    f"{self.model!r} and {model!r}. Choose one with the model filter (--model)."
                )
            self.model = model


def _why_not(source: TrajectoryData, format: Format) -> LeftOut | None:
    if format.is_rl and source.trajectory.has_gap:
        return LeftOut.GAP
    if not source.records:
        return LeftOut.BUILD_ERROR if source.trajectory.build_error else LeftOut.NO_RECORDS
    lacks_advantage = format.shape.needs_advantage and source.advantage is None
    return LeftOut.NO_ADVANTAGE if lacks_advantage else None
