"""Reads exports that have images with `datasets` and the trainers' own types, and trains on one.

Runs in the lab's `adapters` environment. Takes a folder of exports by format, and a model.
"""

import hashlib
import json
import sys

import torch
from datasets import load_dataset
from miles.utils.types import Sample
from PIL.Image import Image
from tinker import types as tinker
from transformers import AutoModelForImageTextToText
from trl import SFTConfig
from verl.experimental.agent_loop.agent_loop import AgentLoopOutput

from tokentape.trainers import RolloutError
from tokentape.trainers.trl import SFTTrainer

folder, model = sys.argv[1:]


def load(format):
    return load_dataset("parquet", data_files=f"{folder}/{format}/*/*.parquet", split="train")


def sizes(pictures):
    assert all(isinstance(picture, Image) for picture in pictures)
    return [picture.size for picture in pictures]


def from_slime(row):
    sample = Sample.from_dict(row)
    sample.validate()
    return sizes(sample.multimodal_inputs["images"])


def from_tinker(row):
    chunks = [{k: v for k, v in c.items() if v is not None} for c in row["model_input"]["chunks"]]
    given = tinker.ModelInput.model_validate({"chunks": chunks})
    assert given.length == len(row["loss_fn_inputs"]["target_tokens"]["data"])
    return [hashlib.sha256(c.data).hexdigest() for c in given.chunks if c.type == "image"]


def losses(rows):
    settings = {"max_steps": 2, "logging_steps": 1, "learning_rate": 1e-3, "save_strategy": "no"}
    settings |= {"per_device_train_batch_size": len(rows), "use_cpu": True, "bf16": False}
    weights = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    trainer = SFTTrainer(weights, SFTConfig("sft", **settings), train_dataset=rows)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def refusal(rows):
    """A processor that gives an image another number of tokens must not go unnoticed."""
    other = json.dumps({"size": {"shortest_edge": 65536, "longest_edge": 262144}})

    def resized(row):
        return {"image_info": [entry | {"processor_kwargs": other} for entry in row["image_info"]]}

    try:
        losses(rows.map(resized))
    except RolloutError as error:
        return str(error)


seeing = {
    name: load(name).filter(lambda row: row["images"]) for name in ("verl", "slime", "tinker")
}
found = {
    "records": [sizes([i["image"] for i in row["images"]]) for row in load("records")],
    "trl-sft": [sizes(row["images"]) for row in load("trl-sft")],
    "verl": [sizes(AgentLoopOutput(**row).multi_modal_data["images"]) for row in seeing["verl"]],
    "slime": list(map(from_slime, seeing["slime"])),
    "tinker": list(map(from_tinker, seeing["tinker"])),
    "losses": losses(load("trl-sft")),
    "refusal": refusal(load("trl-sft")),
}
print("\n" + json.dumps(found))
