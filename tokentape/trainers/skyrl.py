"""A generator for SkyRL's trainers."""

import asyncio
from collections import Counter
from typing import Any, Unpack

from skyrl.backends.skyrl_train.inference_servers.utils import resolve_policy_model_name
from skyrl.train.generators.base import GeneratorInterface
from skyrl.train.generators.utils import get_rollout_metrics

from tokentape.trainers import Agent, Options, RolloutError
from tokentape.trainers._images import blank_image, slime_pixels
from tokentape.trainers._runner import Policy, Row, Runner, blank_row, has_baseline, new_name

__all__ = ["Generator"]

# Rows come in slime's format, which also says whether the last reply was cut short.
_STOP_REASONS = {"completed": "stop", "truncated": "length", "failed": "error"}


class Generator(GeneratorInterface):  # type: ignore[misc]
    """What an experiment's `get_generator` returns."""

    def __init__(
        self, agent: Agent, cfg: Any, inference_engine_client: Any, **options: Unpack[Options]
    ) -> None:
        if not cfg.generator.step_wise_trajectories:
            raise RolloutError(
                "A split or dropped rollout would spoil the baselines. Set "
                "generator.step_wise_trajectories=true."
            )
        options = Options(run=cfg.trainer.run_name) | options
        self._sees = cfg.generator.vision_language_generator
        self._runner = Runner(agent, "slime", takes_images=self._sees, **options)
        self._engines, self._model = inference_engine_client, resolve_policy_model_name(cfg)
        self._settings, self._weights = cfg.generator, cfg.trainer.policy.model.path

    async def generate(self, input_batch: Row) -> Row:
        """Return each rollout's rows together. SkyRL counts only the last in the baseline."""
        ids, prompts, batch = input_batch["trajectory_ids"], input_batch["prompts"], new_name()
        extras = input_batch["env_extras"] or [{}] * len(prompts)
        sampling = input_batch["sampling_params"] or {}
        outcomes = await asyncio.gather(
            *(
                self._runner.run(
                    extra | {"prompt": prompt}, self._policy, f"{batch}-{id.instance_id}", sampling
                )
                for id, prompt, extra in zip(ids, prompts, extras, strict=True)
            )
        )
        sizes = Counter(id.instance_id for id in ids)
        kept = Counter(id.instance_id for id, o in zip(ids, outcomes, strict=True) if not o.dropped)
        is_evaluating = getattr(input_batch.get("batch_metadata"), "training_phase", "") == "eval"
        steps, shown = [], []
        for id, outcome in zip(ids, outcomes, strict=True):
            # SkyRL needs a row of every prompt.
            rows = outcome.rows or (
                [] if kept[id.instance_id] and not is_evaluating else [blank_row()]
            )
            is_trained = has_baseline(kept[id.instance_id], sizes[id.instance_id])
            reward = outcome.reward or 0.0
            if any(row.get("truncated") for row in rows):
                is_trained = is_trained and not self._settings.apply_overlong_filtering
                reward = 0.0 if self._settings.zero_reward_on_non_stop else reward
            shown += rows
            steps += [
                _step(row, is_trained=is_trained)
                | {"rewards": reward, "trajectory_ids": id}
                | {"is_last_step": row is rows[-1]}
                for row in rows
            ]
        output: Row = {name: [step[name] for step in steps] for name in steps[0]}
        if self._sees:
            output |= await asyncio.to_thread(self._with_pixels, steps, shown)
        last = [step for step in steps if step["is_last_step"]]
        metrics = get_rollout_metrics(*([s[n] for s in last] for n in ("response_ids", "rewards")))
        dropped = {"generate/num_dropped": len(ids) - kept.total()}
        return output | {"rollout_metrics": metrics | dropped}

    def _with_pixels(self, steps: list[Row], rows: list[Row]) -> Row:
        """A row without an image gets a blank one after its last token, where it changes no loss.

        SkyRL drops all pixels if a batch's first group has none, and Qwen-VL fails on empty ones.
        """
        tail, blank = blank_image(self._weights)
        made = [
            step | slime_pixels(row, self._weights)[1]
            if row.get("images")
            else _followed(step, tail) | blank
            for step, row in zip(steps, rows, strict=True)
        ]
        return {name: [step[name] for step in made] for name in made[0]}

    def _policy(self) -> Policy:
        engines = self._engines
        return Policy([engines.get_endpoint_url()], engines.weight_version, self._model)


def _step(row: Row, *, is_trained: bool) -> Row:
    start = len(row["tokens"]) - row["response_length"]
    return {
        "prompt_token_ids": row["tokens"][:start],
        "response_ids": row["tokens"][start:],
        "loss_masks": [bit * is_trained for bit in row["loss_mask"]],
        "rollout_logprobs": row["rollout_log_probs"],
        "stop_reasons": _STOP_REASONS[row["status"]],
    }


def _followed(step: Row, ids: list[int]) -> Row:
    ends: Row = {
        "response_ids": ids,
        "loss_masks": [0] * len(ids),
        "rollout_logprobs": [0.0] * len(ids),
    }
    return step | {name: step[name] + end for name, end in ends.items()}
