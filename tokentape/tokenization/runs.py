"""A record's flags as runs of equal values, so that work on them grows with turns, not tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokentape.model.record import Flags, TokenFlag


class Runs(NamedTuple):
    values: Flags
    ends: NDArray[np.int64]

    @classmethod
    def of(cls, values: Sequence[int] | Flags, ends: Sequence[int] | NDArray[np.int64]) -> "Runs":
        """Drop the empty runs and merge equal neighbours, so that equal flags have equal runs."""
        is_filled = np.diff(ends, prepend=0) > 0
        filled, filled_ends = np.asarray(values, np.uint8)[is_filled], np.asarray(ends, np.int64)
        is_last = np.append(filled[1:] != filled[:-1], True)[: len(filled)]
        return cls(filled[is_last], filled_ends[is_filled][is_last])

    @classmethod
    def of_flags(cls, flags: Flags) -> "Runs":
        ends = np.append(np.flatnonzero(flags[1:] != flags[:-1]) + 1, len(flags))[: len(flags)]
        return cls(flags[ends - 1], ends)

    @property
    def length(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0

    @property
    def sizes(self) -> NDArray[np.int64]:
        return np.diff(self.ends, prepend=0)

    def flags(self, start: int = 0) -> Flags:
        """Return the flags of the tokens from `start` on."""
        return np.repeat(self.values, np.diff(self.ends.clip(start), prepend=start))

    def replaced_from(self, start: int, flags: Flags) -> "Runs":
        kept, tail = int(self.ends.searchsorted(start)) + 1, Runs.of_flags(flags)
        return Runs.of(
            np.concatenate([self.values[:kept], tail.values]),
            np.concatenate([self.ends[:kept].clip(max=start), tail.ends + start]),
        )

    def flagged(self, flag: TokenFlag, ranges: Sequence[tuple[int, int]]) -> int:
        """Return how many tokens in the ranges have the flag."""
        so_far = np.cumsum(self.sizes * (self.values & flag.value > 0))
        edges = np.array(ranges, np.int64).reshape(-1, 2)
        before = np.interp(edges, np.append(0, self.ends), np.append(0, so_far))
        return round(float(np.diff(before).sum()))
