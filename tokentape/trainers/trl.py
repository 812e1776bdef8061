"""TRL's `GRPOTrainer` and `AsyncGRPOTrainer`, with rollouts and rewards from an agent.

`SFTTrainer` is for exports that have images.
"""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import trl
from accelerate.utils import broadcast_object_list
from transformers import DataCollatorForSeq2Seq
from trl.trainer import async_grpo_trainer as asynchronous

from tokentape.trainers import Agent, RolloutError
from tokentape.trainers._images import opened, pixels, processor_kwargs
from tokentape.trainers._runner import (
    Outcome,
    Policy,
    Row,
    Runner,
    captured,
    new_name,
    take_options,
)

__all__ = ["AsyncGRPOTrainer", "GRPOTrainer", "SFTTrainer"]


def _sampling(config: Any) -> Row:
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    own = {name: getattr(config, name, None) for name in names}
    overrides = getattr(config, "generation_kwargs", None) or {}
    return own | {"max_tokens": config.max_completion_length} | overrides


def _options(keywords: Row) -> Any:
    """Separate our keywords from TRL's, and refuse those whose job the agent does."""
    for name in ("reward_funcs", "rollout_func", "tools", "environment_factory"):
        if name in keywords:
            raise TypeError(f"The agent runs the tools and gives the reward, so leave out {name}.")
    return {"run": keywords["args"].run_name or "trl"} | take_options(keywords)


def agent_reward(agent_reward: list[float | None], **_: Any) -> list[float | None]:
    """TRL leaves a None out of its group's baseline."""
    return agent_reward


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """Takes `agent` and the adapters' options in place of `reward_funcs`."""

    def __init__(self, model: Any, *, agent: Agent, args: Any, **keywords: Any) -> None:
        if not (args.use_vllm and args.vllm_mode == "server"):
            raise RolloutError(
                'The agent needs a server that TRL updates: set use_vllm=True, vllm_mode="server".'
            )
        keywords["args"] = args
        self._runner = Runner(agent, "trl-grpo", **_options(keywords))
        super().__init__(model, reward_funcs=agent_reward, rollout_func=self._roll_out, **keywords)

    def _generate_and_score_completions(self, inputs: list[Row]) -> Any:
        self._tasks = inputs  # A `rollout_func` is given only the prompts.
        return super()._generate_and_score_completions(inputs)

    def _roll_out(self, *_: object) -> Row:
        # A group can lie across processes, which must agree on its name.
        (batch,) = broadcast_object_list([f"step-{self.state.global_step}-{new_name()}"])
        # In a notebook, this thread already has an event loop.
        with ThreadPoolExecutor(1) as thread:
            rows = thread.submit(asyncio.run, self._gather(batch)).result()
        columns = ("prompt_ids", "completion_ids", "logprobs", "env_mask", "agent_reward")
        return {name: [row[name] for row in rows] for name in columns}

    async def _gather(self, batch: str) -> list[Row]:
        args = self.args
        engine = args.vllm_server_base_url or f"{args.vllm_server_host}:{args.vllm_server_port}"
        policy = Policy([engine], self.state.global_step)
        size = self.num_generations if self.model.training else self.num_generations_eval

        async def run(place: int, task: Row) -> Row:
            group = f"{batch}-{place // size}"
            outcome = await self._runner.run(task, lambda: policy, group, _sampling(args))
            if len(outcome.rows) > 1:
                limit = "GRPOTrainer takes one (AsyncGRPOTrainer takes any number)"
                raise await self._runner.split_error(outcome, limit)
            return (outcome.rows or [self._blank()])[0] | {"agent_reward": outcome.reward}

        first = self.accelerator.process_index * len(self._tasks)
        return await asyncio.gather(*(run(*item) for item in enumerate(self._tasks, first)))

    def _blank(self) -> Row:
        """Holds a dropped rollout's place, and trains nothing."""
        ids = [self.eos_token_ids[0]]
        return {"prompt_ids": ids, "completion_ids": ids, "logprobs": [0.0], "env_mask": [0]}


class _RolloutLoop(asynchronous.AsyncRolloutLoop):  # type: ignore[misc]
    def __init__(self, *, agent: Agent, options: Any, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._runner, self._launch = Runner(agent, "trl-grpo", **options), new_name()
        self._tasks: dict[int, list[Row]] = {}

    def _repeat_iterator(self) -> Iterator[tuple[int, int, Row | None]]:
        for group_id, row_index, task in super()._repeat_iterator():
            if task is not None:  # `generate_one` is given only the prompt.
                self._tasks.setdefault(group_id, []).append(task)
            yield group_id, row_index, task

    def _policy(self) -> Policy:
        # A rollout keeps the LoRA that it began with, whose name holds the version.
        version = None if self.lora_name else self.model_version
        return Policy([self.vllm_server_url], version, self._request_model)

    async def generate_one(self, prompt: Any, tools: Any, group_id: int = 0) -> Any:
        task = self._tasks[group_id].pop()
        if not self._tasks[group_id]:
            del self._tasks[group_id]
        group = f"{self._launch}-{group_id}"
        # TRL would drop a row beyond its budget alone, and train the rest of the rollout.
        sampling, budget = _sampling(self.config), self.config.token_budget or None
        return self._rollout(await self._runner.run(task, self._policy, group, sampling, budget))

    def _rollout(self, outcome: Outcome) -> Any:
        turns = list(map(self._turn, outcome.rows))
        sampled = [
            token
            for turn in turns
            for token, is_trained in zip(turn.output_ids, turn.output_mask, strict=True)
            if is_trained
        ]
        text = self.tokenizer.decode(sampled, skip_special_tokens=True)
        completion = [{"role": "assistant", "content": text}]
        return asynchronous.Rollout(
            completion, sampled, turns, reward=outcome.reward, rollout_id=outcome.rollout.id
        )

    def _turn(self, row: Row) -> Any:
        """A whole row is one turn, whose mask leaves out what lies between the replies."""
        mask, likeliest = row["env_mask"], None
        kept: list[list[int]] | None = None
        if self.sampling_replay:
            masks = captured(row, "sampling_mask", "--token-route --sampling-masks")
            kept = [ids if bit else [] for ids, bit in zip(masks, mask, strict=True)]
        if count := self.num_sampler_logprobs:
            top_ids = captured(row, "top_token_ids", f"--top-logprobs {count}")
            tops = (
                {token: value for token, value in zip(*pair, strict=True) if token >= 0}
                for pair in zip(top_ids, row["top_logprobs"], strict=True)
            )
            likeliest = [next(tops) if bit else {} for bit in mask]
        return asynchronous.TurnRecord(
            row["prompt_ids"], row["completion_ids"], row["logprobs"], mask, kept, likeliest
        )


class AsyncGRPOTrainer(asynchronous.AsyncGRPOTrainer):  # type: ignore[misc]
    """Takes `agent` and the adapters' options in place of `reward_funcs`."""

    loop_cls = _RolloutLoop

    def __init__(self, model: Any, *, agent: Agent, args: Any, **keywords: Any) -> None:
        keywords["args"] = args
        self._rollout_loop_kwargs = {"agent": agent, "options": _options(keywords)}
        super().__init__(model, **keywords)


class SFTTrainer(trl.SFTTrainer):  # type: ignore[misc]
    """Takes a `trl-sft` export with images. TRL's own would render and tokenize messages anew."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if self._is_vision_dataset:
            self._signature_columns = ["input_ids", "labels", "images", "image_info"]
            self.data_collator = _Collator(self.processing_class)


class _Collator:
    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._pad = DataCollatorForSeq2Seq(processor.tokenizer)
        processor.tokenizer.padding_side = "right"

    def __call__(self, rows: list[Row]) -> Row:
        batch = dict(self._pad([{n: row[n] for n in ("input_ids", "labels")} for row in rows]))
        if not (entries := [entry for row in rows for entry in row["image_info"]]):
            return batch
        images = opened([picture for row in rows for picture in row["images"]], entries)
        ids = [token for row in rows for token in row["input_ids"]]
        tensors, marks = pixels(self._processor, images, ids, processor_kwargs(entries))
        is_image = (batch["input_ids"] == self._processor.image_token_id).long()
        return batch | tensors | dict.fromkeys(marks, is_image)
