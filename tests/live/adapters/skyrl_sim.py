"""SkyRL's `FullyAsyncTrainerSim` runs a step, whose batch then gets the real advantages."""

# ruff: noqa: E402
import asyncio
import typing
from pathlib import Path
from unittest import mock

import typing_extensions

# SkyRL is written for Python 3.12, and on 3.11 pydantic takes only this one.
typing.TypedDict = typing_extensions.TypedDict

import httpx
import torch
from datasets import Dataset
from scripted import (
    GIVEN,
    MAX_TOKENS,
    SEES,
    SIZE,
    TEMPERATURE,
    async_agent,
    prompt,
    report,
    row,
    seen,
)
from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import (
    RemoteInferenceClient,
)
from skyrl.train.config import SkyRLTrainConfig
from skyrl.train.dataset import PromptDataset
from skyrl.train.fully_async_trainer_sim import FullyAsyncTrainerSim
from skyrl.train.generators.base import BatchMetadata, TrajectoryID
from skyrl.train.utils.tracking import Tracking
from transformers import AutoModelForImageTextToText, AutoTokenizer

from tokentape.trainers.skyrl import Generator

PIXELS = ("pixel_values", "image_grid_thw")
rows, dropped = [], []
model = SEES and AutoModelForImageTextToText.from_pretrained(GIVEN.model)


def scored(found, inputs):
    """Give a row the model's logprobs, as a micro-batch of one, and cut off a blank image."""
    ids, trained = torch.tensor([found["tokens"]]), torch.tensor(found["trained"], dtype=int)
    marks = (ids == model.config.image_token_id).long()
    logits = model(ids, mm_token_type_ids=marks, **inputs).logits[0, trained - 1]
    own = (logits / TEMPERATURE).log_softmax(-1).gather(1, ids[0, trained, None])[:, 0]
    end = max(found["trained"], default=0) + 1
    found |= {"tokens": found["tokens"][:end], "scored": own.tolist()}
    return found | seen(inputs if marks[0, :end].any() else None)


class Watched(FullyAsyncTrainerSim):
    async def _run_training(self, batch):
        batch["values"] = None
        batch = self.compute_advantages_and_returns(batch)
        for n, tokens in enumerate(batch["sequences"]):
            is_reply = batch["response_mask"][n] == 1
            names = ("loss_mask", "rollout_logprobs", "advantages")
            mask, logprobs, advantages = (batch[name][n][is_reply] for name in names)
            rows.append(row(tokens[batch["attention_mask"][n] == 1], mask, logprobs, advantages[0]))
            if SEES:
                rows[-1] = scored(rows[-1], {name: batch[name][n] for name in PIXELS})
        dropped.append(self.all_metrics["generate/num_dropped"])
        return await super()._run_training(batch)


count = len(GIVEN.plans)
settings = {
    "data.dataloader.num_workers": 0,
    "generator.step_wise_trajectories": True,
    "generator.vision_language_generator": SEES,
    "generator.n_samples_per_prompt": SIZE,
    "generator.sampling_params.temperature": TEMPERATURE,
    "generator.sampling_params.max_generate_length": MAX_TOKENS,
    "generator.inference_engine.served_model_name": Path(GIVEN.model).name,
    "generator.inference_engine.enable_ray_prometheus_stats": False,
    "trainer.policy.model.path": GIVEN.model,
    "trainer.train_batch_size": count,
    "trainer.policy_mini_batch_size": count,
    "trainer.epochs": 1,
    "trainer.eval_interval": 0,
    "trainer.ckpt_interval": 0,
    "trainer.resume_mode": "none",
    "trainer.enable_ray_gpu_monitor": False,
    "trainer.placement.colocate_all": False,
    "trainer.algorithm.grpo_norm_by_std": True,
    "trainer.algorithm.policy_loss_type": "rollout_is",
    "trainer.fully_async.enabled": True,
    "trainer.fully_async.num_parallel_generation_workers": count,
    "trainer.fully_async.simulate_training": True,
    "trainer.fully_async.simulate_training_step_seconds": 0,
}
cfg = SkyRLTrainConfig.from_cli_overrides([f"{name}={value}" for name, value in settings.items()])
tokenizer = AutoTokenizer.from_pretrained(GIVEN.model)
Dataset.from_list([{"prompt": prompt(n), "name": n} for n in GIVEN.plans]).to_parquet("t.parquet")
engines = RemoteInferenceClient(GIVEN.engine, [GIVEN.control], 1)
with mock.patch("ray.init", side_effect=AssertionError):
    trainer = Watched(
        cfg=cfg,
        tracker=Tracking("test", "test", "console"),
        tokenizer=tokenizer,
        train_dataset=PromptDataset("t.parquet", tokenizer, 512, num_workers=1),
        inference_engine_client=engines,
        generator=Generator(async_agent, cfg, engines, url=GIVEN.url),
    )
    asyncio.run(trainer.train())


def fragile(rollout, task):
    request = {"model": "any", "messages": task["prompt"]}
    httpx.post(f"{rollout.base_url}/chat/completions", json=request, timeout=300)
    return task["reward"]


cfg.generator.apply_overlong_filtering = cfg.generator.zero_reward_on_non_stop = True
evaluation = {
    "prompts": [prompt("a")] * 3,
    "env_extras": [{"reward": reward} for reward in (1, 1, None)],
    "trajectory_ids": [TrajectoryID("a", number) for number in range(3)],
    "sampling_params": {"max_tokens": 2},
    "batch_metadata": BatchMetadata(1, "eval"),
}
cut = asyncio.run(Generator(fragile, cfg, engines, url=GIVEN.url, run="cut").generate(evaluation))
report(rows=rows, dropped=dropped, cut=[cut[name] for name in ("rewards", "loss_masks")])
