"""The geometry of a plot. Places are percentages of the plot, from its top left."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokentape.capture_store.overview import Timeline
from tokentape.viewer.text import moment

# Fewer steps than this would make each bar a wall.
_MIN_STEPS = 12


@dataclass(frozen=True, slots=True)
class Point:
    x: float
    y: float
    value: float
    label: str


@dataclass(frozen=True, slots=True)
class Plot:
    marks: list[Point]
    width: float
    """Of one step."""
    low: float
    high: float
    first: str
    last: str
    """What stands at the two ends of the axis."""


def plot_over_time(timeline: Timeline, values: Sequence[float | None]) -> Plot:
    steps = max(len(values), _MIN_STEPS)
    *starts, end = (moment(timeline.start + place * timeline.step) for place in range(steps + 1))
    same_day = starts[0].partition(" ")[0]
    return replace(plot(starts, values), last=f"{end.removeprefix(same_day).strip()} UTC")


def plot(labels: Sequence[str], values: Sequence[float | None]) -> Plot:
    """Place the values that there are, on a scale that holds zero."""
    # A database's mean of huge rewards can be infinite.
    values = [value if value is not None and math.isfinite(value) else None for value in values]
    known = [value for value in values if value is not None]
    low, high = -_round_up(-min([0, *known])), _round_up(max([0, *known]))
    high = 1 if high == low else high
    steps, reach = max(len(labels), 1), max(high, -low)
    marks = [
        Point(
            x=round(100 * (place + 0.5) / steps, 2),
            y=round(100 * (high / reach - value / reach) / (high / reach - low / reach), 2),
            value=value,
            label=labels[place],
        )
        for place, value in enumerate(values)
        if value is not None
    ]
    return Plot(marks, 100 / steps, low, high, "".join(labels[:1]), "".join(labels[1:][-1:]))


def _round_up(size: float) -> float:
    """Return an end for the scale that has one significant digit, where floats allow it."""
    if not 1e-300 < size < 1e300:
        return size
    unit: float = 10 ** math.floor(math.log10(size))
    return math.ceil(round(size / unit, 6)) * unit
