"""Reads exports with `datasets` and the trainers' own types, and prints what they then hold.

Runs in the lab's `trainers` environment. Takes a folder of exports by format, and a tokenizer.
"""

import json
import sys

import torch
from datasets import Dataset, load_dataset
from miles.utils.types import Sample
from tinker import types as tinker
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import GRPOConfig, GRPOTrainer
from verl.experimental.agent_loop.agent_loop import AgentLoopOutput


def load(format):
    return load_dataset("parquet", data_files=f"{sys.argv[1]}/{format}/*/*.parquet", split="train")


def held(tokens, mask):
    """The mask may cover only the end of the tokens."""
    trained = [token for token, bit in zip(tokens[-len(mask) :], mask, strict=True) if bit]
    return {"tokens": tokens, "trained": trained}


def from_verl(row):
    output = AgentLoopOutput(**row).as_dict()
    tokens = torch.cat([output["prompts"], output["responses"]])
    return held(tokens.tolist(), output["response_mask"].tolist())


def from_slime(row):
    sample = Sample.from_dict(row)
    sample.validate()
    return held(sample.tokens, sample.loss_mask)


def from_tinker(row):
    inputs = {name: tinker.TensorData(**value) for name, value in row["loss_fn_inputs"].items()}
    datum = tinker.Datum(tinker.ModelInput.model_validate(row["model_input"]), inputs)
    targets = datum.loss_fn_inputs["target_tokens"].tolist()
    assert datum.model_input.to_ints()[1:] == targets[:-1]
    tokens = [*datum.model_input.to_ints(), targets[-1]]
    return held(tokens, datum.loss_fn_inputs["advantages"].tolist())


def from_grpo_trainer(rows):
    """Train a tiny model for a step, and return what reached the loss."""
    seen = []

    class Trainer(GRPOTrainer):
        def compute_loss(self, model, inputs, *arguments, **options):
            for n, prompt in enumerate(inputs["prompt_ids"]):
                is_real = inputs["completion_mask"][n] == 1
                parts = prompt[inputs["prompt_mask"][n] == 1], inputs["completion_ids"][n][is_real]
                tokens, mask = torch.cat(parts), inputs["tool_mask"][n][is_real]
                seen.append(held(tokens.tolist(), mask.tolist()))
            return super().compute_loss(model, inputs, *arguments, **options)

    tokenizer = AutoTokenizer.from_pretrained(sys.argv[2])
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    LlamaForCausalLM(
        LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    ).save_pretrained("tiny")
    batch = {"per_device_train_batch_size": len(rows), "num_generations": len(rows)}
    Trainer(
        "tiny",
        reward_funcs=lambda reward, **_: reward,
        args=GRPOConfig("grpo", max_steps=1, use_cpu=True, bf16=False, save_strategy="no", **batch),
        train_dataset=Dataset.from_list([{"prompt": "unused"}]),
        processing_class=tokenizer,
        rollout_func=lambda prompts, trainer: rows.to_dict(),
    ).train()
    return seen


found = {
    "records": [held(row["token_ids"], row["loss_mask"]) for row in load("records")],
    "verl": list(map(from_verl, load("verl"))),
    "slime": list(map(from_slime, load("slime"))),
    "tinker": list(map(from_tinker, load("tinker"))),
    "trl-grpo": from_grpo_trainer(load("trl-grpo")),
}
print("\n" + json.dumps(found))
