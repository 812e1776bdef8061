"""The hooks import no trainer. `tests/live/test_adapters.py` runs them in the real loop."""

import asyncio
import enum
from argparse import Namespace
from dataclasses import dataclass, field

import pytest

from tests.support.upstream import Upstream
from tests.trainers.test_runner import plain, raising, splitting
from tokentape.trainers import RolloutError
from tokentape.trainers.slime import generate_function, post_process_rewards


@dataclass
class MilesSample:
    Status = enum.Enum("Status", {n.upper(): n for n in ("completed", "truncated", "failed")})

    group_index: int = 0
    index: int = 0
    prompt: str = "a"
    label: str | None = None
    metadata: dict = field(default_factory=dict)

    def get_reward_value(self, args):
        return self.reward[args.reward_key] if args.reward_key else self.reward


@dataclass
class SlimeSample(MilesSample):
    rollout_id: int | None = None
    rollout_top_p_token_ids: list | None = None


@pytest.fixture
def workers(upstream):
    return [{"url": f"{upstream.url}@{rank}", "worker_type": "regular"} for rank in (0, 1)]


@pytest.fixture
def args(workers):
    with Upstream(answer=lambda seen, reply: reply.send({"workers": workers})) as router:
        unset = ("dynamic_sampling_filter_path", "use_dynamic_global_batch_size", "reward_key")
        yield Namespace(
            **dict.fromkeys((*unset, "eval_reward_key", "use_rollout_routing_replay")),
            sglang_router_ip="127.0.0.1",
            sglang_router_port=router.url.rpartition(":")[2],
            custom_reward_post_process_path="tokentape.trainers.slime.post_process_rewards",
            advantage_estimator="grpo",
            rewards_normalization=True,
            grpo_std_normalization=False,
            rollout_top_p=1.0,
        )


@pytest.fixture
def generate(tape, args):
    def generate(agent, sample, reward=1, **options):
        hook = generate_function(lambda *given: agent(*given) * reward, url=tape.url)
        return asyncio.run(hook(args, sample, {"max_new_tokens": 9}, **options))

    return generate


@pytest.mark.parametrize("reward_key", [None, "score"])
def test_a_rollout_counts_once_in_its_own_group_wherever_its_rows_lie(reward_key, generate, args):
    args.reward_key = reward_key
    plans = [(0, splitting, 3), (1, plain, 20), (0, plain, 1), (0, raising, 9), (1, plain, 10)]
    samples = [
        sample
        for index, (group, agent, reward) in enumerate(plans)
        for sample in generate(agent, SlimeSample(group, index), reward)
    ]

    rewards, advantages = post_process_rewards(args, samples)
    args.grpo_std_normalization = True
    _, scaled = post_process_rewards(args, samples)

    assert [sample.rollout_id for sample in samples] == [0, 0, 1, 2, 3, 4]
    assert [any(sample.loss_mask) for sample in samples] == [1, 1, 1, 1, 0, 1]
    assert rewards == [3, 3, 20, 1, 0, 10]
    assert advantages == [1, 1, 5, -1, 0, -5]
    assert scaled == pytest.approx([sign / 2**0.5 for sign in (1, 1, 1, -1, 0, -1)], abs=1e-5)


def test_an_estimator_without_a_baseline_gets_the_rewards(generate, args):
    args.advantage_estimator = "ppo"

    assert post_process_rewards(args, generate(splitting, SlimeSample(), 3)) == ([3, 3], [3, 3])


def test_a_batch_that_was_trimmed_inside_a_rollout_stops_training(generate, args):
    args.use_dynamic_global_batch_size = True

    with pytest.raises(RolloutError, match=r"trimmed inside.*--preserve-history"):
        post_process_rewards(args, generate(splitting, MilesSample())[:1])


@pytest.mark.parametrize(
    ("kind", "filter_path", "flag"),
    [(MilesSample, None, "--use-dynamic-global"), (SlimeSample, "f", "--dynamic-sampling")],
)
def test_where_a_rollout_must_be_one_sample_a_split_stops_training(
    kind, filter_path, flag, generate, args
):
    args.dynamic_sampling_filter_path = filter_path

    assert isinstance(generate(plain, kind()), kind)
    with pytest.raises(RolloutError, match=f"{flag}.*--preserve-history"):
        generate(splitting, kind())


def test_a_split_rollout_counts_once_in_an_evaluation(generate):
    assert generate(splitting, SlimeSample(), 3, evaluation=True).reward == 3


@pytest.mark.parametrize(
    ("name", "value", "remedy"),
    [
        ("custom_reward_post_process_path", None, "trainers.slime.post_process_rewards"),
        ("partial_rollout", True, "--partial-rollout"),
        ("group_rm", True, "--group-rm"),
        ("lora_rank", 8, "--lora-rank"),
        ("use_rollout_routing_replay", True, "--routed-experts"),
        ("rollout_top_p", 0.9, "--sampling-masks"),
    ],
)
def test_a_setting_that_would_train_wrongly_names_its_remedy(name, value, remedy, generate, args):
    setattr(args, name, value)

    with pytest.raises(RolloutError, match=remedy):
        generate(plain, SlimeSample())


def test_prefill_workers_are_refused(generate, workers):
    workers[0]["worker_type"] = "prefill"

    with pytest.raises(RolloutError, match="prefill and decode"):
        generate(plain, SlimeSample())
