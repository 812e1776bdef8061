"""One adapter for each trainer. Each is a module of its own, and only that imports the trainer."""

from collections.abc import Awaitable, Callable
from typing import Any, SupportsFloat, TypedDict

from tokentape import Rollout, TokentapeError

__all__ = ["Agent", "Options", "RolloutError"]

_Reward = SupportsFloat | None
Agent = Callable[[Rollout, dict[str, Any]], _Reward | Awaitable[_Reward]]
"""Runs an agent against `rollout.base_url` on one task, and returns its reward."""


class Options(TypedDict, total=False):
    """What every adapter takes."""

    url: str
    """The Tokentape server."""
    run: str
    """The run that its trajectories are filed under."""
    max_drops: int
    """How many rollouts in a row may be dropped before training stops."""


class RolloutError(TokentapeError):
    """Training cannot go on without a wrong row or baseline. The message names the remedy."""
