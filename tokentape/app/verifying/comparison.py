"""Comparing a stored logprob with the raw one that an engine gives now. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokentape.engines.base import Engine
from tokentape.engines.sampling import changes_logits, truncates
from tokentape.engines.token_calls import Score
from tokentape.model.exchange import Logprobs
from tokentape.model.jsonio import JsonObject

_TOKEN_FLOOR, _MEAN_FLOOR = 1e-3, 2e-4
# Trainers report means of 0.01 (dense) to 0.06 (MoE) against their engines in bf16, and a few
# nats for a token that went to other experts. An engine should be no further from itself.
_TOKEN_CEILING, _MEAN_CEILING, _MOST_NOISE = 4.0, 0.2, 0.1
# Fewer tokens than this say too little about a mean.
_TOKENS_FOR_A_MEAN = 32


class Tolerance(NamedTuple):
    token: float
    mean: float

    @classmethod
    def above(cls, noise: Logprobs) -> "Tolerance":
        """Stored tokens were sampled in other batches, and are many more than those of `noise`."""
        return cls(
            np.clip(10 * noise.max(), _TOKEN_FLOOR, _TOKEN_CEILING),
            np.clip(5 * noise.mean(), _MEAN_FLOOR, _MEAN_CEILING),
        )

    def allows(self, errors: Logprobs) -> bool:
        is_mean_off = len(errors) >= _TOKENS_FOR_A_MEAN and errors.mean() > self.mean
        return not (is_mean_off or (errors > self.token).any())


def is_noise(errors: Logprobs) -> bool:
    """Whether rounding can explain how far an engine's scores are from its own fresh samples."""
    return bool(errors.mean() <= _MOST_NOISE and errors.max() <= _TOKEN_CEILING)


def is_comparable(engine: Engine, sampling: JsonObject, mode: str) -> bool:
    """Whether nothing but a temperature below 1 stands between these logprobs and the raw ones."""
    is_processed = mode == "processed"
    if not (is_processed or engine.processes_raw_logprobs):
        return True
    if changes_logits(sampling):
        return False
    if not is_processed or not (temperature := sampling.get("temperature", 1)):
        return True
    is_truncated = engine.truncates_processed_logprobs and truncates(sampling)
    return isinstance(temperature, int | float) and temperature <= 1 and not is_truncated


def errors_of(
    stored: Logprobs, scores: Sequence[Score], temperature: float, slack: float
) -> Logprobs:
    """Return how far each stored logprob is from where it should be, or NaN where that is unclear.

    Under a temperature, it depends on the whole vocabulary. The likeliest tokens bound that, and a
    token counts only if they bound it within `slack`.
    """
    raw = np.array([score.logprob for score in scores])
    if temperature == 1:
        errors: Logprobs = np.abs(stored - raw)
        return errors
    seen, unseen = np.array([_tempered_mass(score.top, temperature) for score in scores]).T
    highest, lowest = raw / temperature - seen, raw / temperature - np.logaddexp(seen, unseen)
    # In the units of a raw logprob, as the engine's noise is.
    errors = np.maximum(np.maximum(stored - highest, lowest - stored), 0) * temperature
    return np.where((highest - lowest <= slack) | (errors > slack), errors, np.nan)


def _tempered_mass(top: list[float], temperature: float) -> tuple[float, float]:
    """Return the log of the listed tokens' mass, and of the most that all others can have."""
    rest = max(1 - np.exp(top).sum(), 1e-30)
    seen = np.logaddexp.reduce(np.array(top) / temperature)
    return seen, np.log(rest) + min(top) * (1 / temperature - 1)
