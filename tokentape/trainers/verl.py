"""An agent loop for verl's default trainer."""

import asyncio
from functools import cache
from typing import Any

import hydra
import numpy as np
import ray
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput

from tokentape.trainers import RolloutError
from tokentape.trainers._images import opened, pixels
from tokentape.trainers._runner import (
    Outcome,
    Policy,
    Row,
    Runner,
    captured,
    has_baseline,
    take_options,
)

__all__ = ["AgentLoop"]

_groups: dict[str, list[asyncio.Task[Outcome]]] = {}
"""The rollouts of each prompt. verl starts them all at once, in one process."""


@cache
def _runner(agent: str, **options: Any) -> Runner:
    """verl makes an agent loop for each rollout."""
    return Runner(hydra.utils.get_object(agent), "verl", takes_images=True, **options)


class AgentLoop(AgentLoopBase):  # type: ignore[misc]
    """Its entry in the agent loops' file has `agent`, a dotted path, and the adapters' options."""

    def __init__(self, *, agent: str, **keywords: Any) -> None:
        options = take_options(keywords)
        super().__init__(**keywords)
        if not self.config.trainer.use_v1:
            raise RolloutError(
                "The older trainer can neither split nor drop a rollout: set trainer.use_v1=true."
            )
        model = self.config.actor_rollout_ref.model
        if (model.lora_rank or model.lora.rank) and not model.lora.merge:
            raise RolloutError(
                "verl serves no LoRA over HTTP: set actor_rollout_ref.model.lora.merge=true."
            )
        self._runner = _runner(agent, **{"run": self.config.trainer.experiment_name} | options)

    async def run(self, sampling_params: Row, **task: Any) -> list[Any]:
        """Return a rollout's rows, of which verl counts only the last in the baseline."""
        uid, config = task["uid"], self.rollout_config
        running = self._runner.run(
            task | {"prompt": list(task["raw_prompt"])},
            self._policy,
            uid,
            {"max_tokens": config.response_length} | sampling_params,
            config.prompt_length + config.response_length,
        )
        group = _groups.setdefault(uid, [])
        group.append(own := asyncio.ensure_future(running))
        try:
            outcome = await own
            await asyncio.wait(group)
        finally:
            _groups.pop(uid, None)
        if len(outcome.rows) > 1 and self.config.algorithm.adv_estimator != "grpo":
            limit = "verl counts those as one only with algorithm.adv_estimator=grpo"
            raise await self._runner.split_error(outcome, limit)
        kept = sum(not other.exception() and not other.result().dropped for other in group)
        is_trained = has_baseline(kept, len(group))
        return [
            await asyncio.to_thread(self._output, row, outcome, is_trained=is_trained)
            for row in outcome.rows
        ]

    def _policy(self) -> Policy:
        balancer = self.server_manager._load_balancer
        address, server = ray.get(balancer.acquire_server.remote(request_id="tokentape"))
        balancer.release_server.remote(server_id=address)
        # A task's own `global_steps` says when it was handed out, and not which weights serve it.
        version = ray.get(server.__ray_call__.remote(lambda actor: actor.global_steps))
        return Policy(ray.get(balancer.get_all_servers.remote()), version)

    def _output(self, row: Row, outcome: Outcome, *, is_trained: bool) -> Any:
        experts = None
        if self.rollout_config.enable_rollout_routing_replay:
            listed = captured(row, "routed_experts", "--token-route --routed-experts K")
            experts = np.array(listed, np.int32)
        oldest, newest = outcome.versions
        names = ("prompt_ids", "response_ids", "response_logprobs", "num_turns", "metrics")
        return AgentLoopOutput(
            **{name: row[name] for name in names},
            response_mask=[bit * is_trained for bit in row["response_mask"]],
            **self._images(row),
            routed_experts=experts,
            reward_score=outcome.reward,
            extra_fields={
                "reward_extra_info": {},
                "min_global_steps": oldest,
                "max_global_steps": newest,
                "trajectory_id": row["trajectory_id"],
            },
        )

    def _images(self, row: Row) -> Row:
        """verl makes the tensors itself, and never looks whether they fit the ids."""
        if not row["images"]:
            return {}
        images = opened(row["multi_modal_data"]["images"], row["images"])
        kwargs = dict(self.mm_processor_kwargs or {}) | (row["mm_processor_kwargs"] or {})
        pixels(self.processor, images, row["prompt_ids"] + row["response_ids"], kwargs)
        return {"multi_modal_data": {"images": images}, "mm_processor_kwargs": kwargs}
