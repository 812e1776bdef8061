"""Has TRL train on a `dpo`, `openai` or `trl-chat` export, loaded as it is.

Runs in the lab's `trainers` environment. Takes the format, whose export has its name, and a model.
Prints the text that the trainer made of each row, and its losses.
"""

import json
import sys

from datasets import load_dataset
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

format, weights = sys.argv[1:]
kind, config = (DPOTrainer, DPOConfig) if format == "dpo" else (SFTTrainer, SFTConfig)
settings = {"max_steps": 2, "learning_rate": 1e-4, "logging_steps": 1, "save_strategy": "no"}
rows = load_dataset("json", data_files=f"{format}/*/*.jsonl", split="train")
arguments = config("out", max_length=None, bf16=False, use_cpu=True, **settings)
trainer = kind(weights, args=arguments, train_dataset=rows)
trainer.train()
names = ("prompt_ids", "chosen_ids", "rejected_ids") if format == "dpo" else ("input_ids",)
decode = trainer.processing_class.decode
texts = [[decode(row[name]) for name in names] for row in trainer.train_dataset]
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
print("\n" + json.dumps({"texts": texts, "losses": losses}))
