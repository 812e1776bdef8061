"""The geometry of a plot over time. Places are percentages of the plot, from its top left."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tokentape.capture_store.overview import Timeline

# Fewer steps than this would make each bar a wall.
_MIN_STEPS = 12


@dataclass(frozen=True, slots=True)
class Point:
    x: float
    y: float
    value: float
    start: int


@dataclass(frozen=True, slots=True)
class Plot:
    marks: list[Point]
    width: float
    """Of one step."""
    low: float
    high: float
    start: int
    end: int


def plot(timeline: Timeline, values: Sequence[float | None]) -> Plot:
    """Place the values that there are, on a scale that holds zero."""
    known = [value for value in values if value is not None]
    low, high = -_round_up(-min([0, *known])), _round_up(max([0, *known]))
    high = 1 if high == low else high
    steps = max(len(values), _MIN_STEPS)
    marks = [
        Point(
            x=round(100 * (place + 0.5) / steps, 2),
            y=round(100 * ((high - value) / (high - low)), 2),
            value=value,
            start=timeline.start + place * timeline.step,
        )
        for place, value in enumerate(values)
        if value is not None
    ]
    end = timeline.start + steps * timeline.step
    return Plot(marks, 100 / steps, low, high, timeline.start, end)


def _round_up(size: float) -> float:
    """Return an end for the scale that has one significant digit, where floats allow it."""
    if not 1e-300 < size < 1e300:
        return size
    unit: float = 10 ** math.floor(math.log10(size))
    return math.ceil(round(size / unit, 6)) * unit
