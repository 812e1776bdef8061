"""TRL's `GRPOTrainer` takes two steps, and then meets a rollout that splits."""

from types import SimpleNamespace
from unittest import mock

import torch
from datasets import Dataset
from scripted import GIVEN, MAX_TOKENS, SIZE, agent, prompt, report, row
from trl import GRPOConfig

from tokentape.trainers import RolloutError
from tokentape.trainers.trl import GRPOTrainer

steps = {}


class Watched(GRPOTrainer):
    def compute_loss(self, model, inputs, *arguments, **options):
        for n, advantage in enumerate(inputs["advantages"]):
            is_real = inputs["completion_mask"][n] == 1
            before = inputs["prompt_ids"][n][inputs["prompt_mask"][n] == 1]
            tokens = torch.cat([before, inputs["completion_ids"][n][is_real]])
            rest = (inputs[name][n][is_real] for name in ("tool_mask", "sampling_per_token_logps"))
            steps.setdefault(self.state.global_step, []).append(row(tokens, *rest, advantage))
        return super().compute_loss(model, inputs, *arguments, **options)


def trainer_for(names):
    config = GRPOConfig(
        "out",
        run_name="+".join(names),
        max_steps=2,
        per_device_train_batch_size=SIZE,
        gradient_accumulation_steps=len(names),
        num_generations=SIZE,
        max_completion_length=MAX_TOKENS,
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=GIVEN.engine,
        learning_rate=1e-5,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
    )
    tasks = Dataset.from_list([{"prompt": prompt(name), "name": name} for name in names])
    return Watched(GIVEN.model, agent=agent, url=GIVEN.url, args=config, train_dataset=tasks)


# Sending weights to vLLM takes NCCL, so the engine keeps those of the first step.
settings = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False}
without_nccl = SimpleNamespace(
    sync_weights=lambda: None,
    return_sampling_mask=False,
    vllm_client=SimpleNamespace(get_server_info=lambda: {"model_config": settings}),
)
with mock.patch("trl.trainer.grpo_trainer.VLLMGeneration", return_value=without_nccl):
    trainer = trainer_for([name for name in GIVEN.plans if name != "splitting"])
    before = trainer.model.model.norm.weight.clone()
    trainer.train()
    moved = float((trainer.model.model.norm.weight - before).abs().max())
    try:
        stop = trainer_for(["splitting"]).train() and None
    except RolloutError as error:
        stop = str(error)
report(rows=steps[0] + steps[1], moved=moved, logs=trainer.state.log_history[:2], stop=stop)
