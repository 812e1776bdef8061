"""The two hooks of slime and miles: one generates samples, and one makes advantages of rewards."""

import asyncio
import copy
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Unpack

import httpx
import numpy as np

from tokentape.trainers import Agent, Options, RolloutError
from tokentape.trainers._images import slime_pixels
from tokentape.trainers._runner import Outcome, Policy, Row, Runner, blank_row, captured, new_name

__all__ = ["generate_function", "post_process_rewards"]

_SCALED = ("grpo", "gspo", "cispo")
_CENTRED = (*_SCALED, "reinforce_plus_plus_baseline")
_EPSILON = 1e-6
_TASK = ("prompt", "label", "metadata", "multimodal_inputs")
_REFUSED = {
    "partial_rollout": "an agent cannot go on from half a rollout",
    "group_rm": "the agent gives the reward",
    "lora_rank": "the agent's calls would reach the base model",
}


def generate_function(
    agent: Agent, **options: Unpack[Options]
) -> Callable[..., Coroutine[Any, Any, Any]]:
    """Return the function for `--custom-generate-function-path`."""
    runner = Runner(agent, "slime", takes_images=True, **Options(run="slime") | options)
    router, launch = httpx.Client(timeout=60, trust_env=False), new_name()

    async def generate(args: Any, sample: Any, sampling: Row, evaluation: bool = False) -> Any:
        _check(args)
        task = {name: getattr(sample, name, None) for name in _TASK}
        group = None if evaluation else f"{launch}-{sample.group_index}"
        pins = {"max_tokens": sampling["max_new_tokens"], "seed": sampling.get("sampling_seed")}
        outcome = await runner.run(task, partial(_policy, router, args), group, sampling | pins)
        if evaluation:  # Each sample counts in the score, and none is trained.
            return _sample(args, sample, outcome, (outcome.rows or [_blank(args)])[-1])
        samples = [
            _with_replay(args, _sample(args, sample, outcome, row), row)
            for row in outcome.rows or [_blank(args)]
        ]
        for made, row in zip(samples, outcome.rows, strict=False):
            if row["images"]:
                images, tensors = await asyncio.to_thread(slime_pixels, row, args.hf_checkpoint)
                made.multimodal_inputs, made.multimodal_train_inputs = {"images": images}, tensors
        # The trainers cannot flatten a mix of samples and lists.
        if not (limit := _why_one_row(args, sample)):
            return samples
        if len(samples) > 1:
            raise await runner.split_error(outcome, limit)
        return samples[0]

    return generate


def post_process_rewards(args: Any, samples: list[Any]) -> tuple[list[float], list[float]]:
    """Return rewards and advantages, for `--custom-reward-post-process-path`.

    The trainers' own rule finds groups by position, and counts each row of a split rollout.
    """
    rewards = [sample.get_reward_value(args) for sample in samples]
    present = Counter(sample.index for sample in samples)
    groups: dict[int, dict[int, float]] = defaultdict(dict)
    for sample, reward in zip(samples, rewards, strict=True):
        if present[sample.index] < sample.metadata.get("row_count", 1):
            raise RolloutError(
                f"The batch was trimmed inside the split rollout {sample.metadata['trajectory_id']}"
                ". `tokentape serve --preserve-history` keeps a conversation in one row."
            )
        if sample.status is not sample.Status.FAILED:
            groups[sample.group_index][sample.index] = reward
    if args.advantage_estimator not in _CENTRED or not args.rewards_normalization:
        return rewards, rewards
    is_scaled = args.advantage_estimator in _SCALED and args.grpo_std_normalization
    advantages: dict[int, float] = {}
    for group in groups.values():
        mean = statistics.mean(group.values())
        scale = statistics.stdev(group.values()) + _EPSILON if is_scaled and len(group) > 1 else 1
        advantages |= {index: (reward - mean) / scale for index, reward in group.items()}
    return rewards, [advantages.get(sample.index, 0.0) for sample in samples]


def _check(args: Any) -> None:
    if not args.custom_reward_post_process_path:
        raise RolloutError(
            "A split or dropped rollout would spoil the baselines. Pass "
            f"--custom-reward-post-process-path {__name__}.post_process_rewards."
        )
    for name, reason in _REFUSED.items():
        if getattr(args, name, None):
            raise RolloutError(f"Leave out --{name.replace('_', '-')}: {reason}.")


def _why_one_row(args: Any, sample: Any) -> str | None:
    if args.dynamic_sampling_filter_path:
        return "with --dynamic-sampling-filter-path a rollout is one sample"
    # slime fills a step by `rollout_id`. Without that field, miles trims to a number of samples.
    if not hasattr(sample, "rollout_id") and not args.use_dynamic_global_batch_size:
        return "miles would trim the batch, unless it gets --use-dynamic-global-batch-size"
    return None


def _policy(router: httpx.Client, args: Any) -> Policy:
    """The router drops fields that exact tokens need, so calls go to the engines behind it."""
    address = f"http://{args.sglang_router_ip}:{args.sglang_router_port}"
    if getattr(args, "use_miles_router", False):
        return Policy(router.get(f"{address}/list_workers").raise_for_status().json()["urls"])
    workers = router.get(f"{address}/workers").raise_for_status().json()["workers"]
    if any(worker.get("worker_type", "regular") != "regular" for worker in workers):
        raise RolloutError("Tokentape cannot call separate prefill and decode workers.")
    # A router may list an engine once for each of its ranks, as URL@RANK.
    return Policy([worker["url"].partition("@")[0] for worker in workers])


def _blank(args: Any) -> Row:
    row: Row = blank_row() | {"weight_versions": []}
    row |= {"rollout_top_p_token_ids": [0], "rollout_top_p_token_offsets": [0, 1]}
    if args.use_rollout_routing_replay:
        row["rollout_routed_experts"] = [[list(range(args.moe_router_topk))] * args.num_layers]
    return row


def _sample(args: Any, given: Any, outcome: Outcome, row: Row) -> Any:
    sample = copy.deepcopy(given)
    for name in ("tokens", "response_length", "loss_mask", "rollout_log_probs"):
        setattr(sample, name, row[name])
    sample.status = sample.Status(row["status"])
    sample.weight_versions = [name for name in row["weight_versions"] if name is not None]
    sample.remove_sample = bool(outcome.dropped)
    # With None, the trainer would ask a reward model.
    reward = outcome.reward or 0.0
    keys = [key for key in (args.reward_key, args.eval_reward_key) if key]
    sample.reward = dict.fromkeys(keys, reward) if keys else reward
    sample.metadata |= {"trajectory_id": outcome.rollout.id, "row_count": len(outcome.rows)}
    if hasattr(sample, "rollout_id"):
        sample.rollout_id = sample.index
    return sample


def _with_replay(args: Any, sample: Any, row: Row) -> Any:
    if args.use_rollout_routing_replay:
        experts = captured(row, "rollout_routed_experts", "--token-route --routed-experts K")
        sample.rollout_routed_experts = np.array(experts, np.int32)
    if args.rollout_top_p != 1 and hasattr(sample, "rollout_top_p_token_ids"):
        for name in ("rollout_top_p_token_ids", "rollout_top_p_token_offsets"):
            setattr(sample, name, captured(row, name, "--token-route --sampling-masks"))
    return sample
