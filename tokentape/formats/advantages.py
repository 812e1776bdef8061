"""Comparing a trajectory's reward with those of its group."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

_EPSILON = 1e-6


@dataclass(frozen=True, slots=True)
class Baseline:
    mean: float
    deviation: float

    @classmethod
    def of(cls, rewards: Sequence[float]) -> "Baseline | None":
        """Take one reward for each rewarded trajectory, however many records it has."""
        if not rewards:
            return None
        # These are exact, so neither the rewards' order nor rounding gives equals an advantage.
        deviation = statistics.stdev(rewards) if len(rewards) > 1 else 0.0
        return cls(statistics.mean(rewards), deviation)

    def advantage(self, reward: float, *, scaled: bool = False) -> float:
        return (reward - self.mean) / (self.deviation + _EPSILON if scaled else 1)
