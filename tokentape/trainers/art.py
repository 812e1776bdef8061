"""A rollout function for ART."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Unpack

import art

from tokentape.trainers import Agent, Options, RolloutError
from tokentape.trainers._runner import Outcome, Policy, Runner, new_name

__all__ = ["rollout_function"]


def rollout_function(
    agent: Agent,
    *,
    group_size: int,
    sampling: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> Callable[..., Coroutine[Any, Any, Any]]:
    """Return a function from a model and a scenario to a `TrajectoryGroup`.

    ART has no sampling settings of its own, so `sampling` gives them.
    """
    runner = Runner(agent, "art", **Options(run="art") | options)

    async def roll_out(model: Any, scenario: Any, config: Any = None) -> Any:
        if not model.inference_base_url:
            raise RolloutError("The model has no engine yet. Call `await model.register(backend)`.")
        # The name holds the step. Groups of several steps can run at once, so the server's one
        # weight version could not tell them apart.
        policy = Policy([model.inference_base_url], model=model.get_inference_name())
        task, group = (
            scenario if isinstance(scenario, Mapping) else {"scenario": scenario},
            new_name(),
        )
        outcomes = await asyncio.gather(
            *(runner.run(task, lambda: policy, group, sampling or {}) for _ in range(group_size))
        )
        return art.TrajectoryGroup(list(map(_member, outcomes)))

    return roll_out


def _member(outcome: Outcome) -> Any:
    """ART keeps an exception apart from the group's trajectories, and so out of the baseline."""
    if outcome.dropped:
        return RolloutError(f"Dropped the rollout {outcome.rollout.id}: {outcome.dropped}")
    (row,) = outcome.rows
    fields = {name: row[name] for name in ("exchanges", "metrics", "metadata")}
    return art.Trajectory.model_validate(fields | {"reward": outcome.reward})
