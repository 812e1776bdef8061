"""TRL's rollout worker runs the adapter's loop in its own process, and scores one group."""

from unittest import mock

from accelerate import PartialState
from datasets import Dataset
from scripted import GIVEN, MAX_TOKENS, SIZE, async_agent, prompt, report, row
from transformers import AutoTokenizer
from trl.trainer import async_grpo_trainer as theirs

from tokentape.trainers.trl import AsyncGRPOTrainer

if __name__ == "__main__":
    PartialState(cpu=True)
    config = theirs.AsyncGRPOConfig(
        "out",
        num_generations=SIZE,
        max_concurrent_rollouts=SIZE,
        max_completion_length=MAX_TOKENS,
        vllm_server_base_url=GIVEN.engine,
        use_cpu=True,
        bf16=False,
    )
    # The trainer's own constructor needs FlashAttention and NCCL. This is what it does with ours.
    with mock.patch.object(theirs.AsyncGRPOTrainer, "__init__", return_value=None):
        trainer = AsyncGRPOTrainer(GIVEN.model, agent=async_agent, url=GIVEN.url, args=config)
    tokenizer = AutoTokenizer.from_pretrained(GIVEN.model)
    worker = theirs.AsyncRolloutWorker(
        config,
        loop_cls=trainer.loop_cls,
        model_name="tiny-qwen3",
        dataset=Dataset.from_list([{"prompt": prompt(n), "name": n} for n in GIVEN.plans]),
        reward_funcs=[],
        processing_class=tokenizer,
        eos_token_ids=[tokenizer.eos_token_id],
        **trainer._rollout_loop_kwargs,
    )
    worker.update_model_version(7)
    # Any group that gives tokens uses this up, so the loop stops after the first that does.
    worker.token_allowance.value = 1
    worker.start()
    try:
        samples = []
        while len(samples) < GIVEN.row_count:
            worker.check_health(300)
            if not worker.rollout_buffer.empty():
                item = worker.rollout_buffer.get()
                samples += [item] * isinstance(item, theirs.RolloutSample)
            worker._process.join(0.1)
    finally:
        worker.stop()
    rows = [
        row(s.input_ids, s.completion_mask, s.old_log_probs, s.advantage)
        | {"top_token_ids": s.sampler_ids[s.completion_mask == 1].tolist()}
        for s in samples
    ]
    report(rows=rows)
