"""Writes a mixture-of-experts Qwen3. Arguments: the output folder, the folder of tiny-qwen3."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from labkit.builders.tiny_qwen3 import CONFIG, MLP_WIDTH, WIDTH

# All different, so that a test notices axes that were swapped.
LAYERS = 3
EXPERTS = 8
EXPERTS_PER_TOKEN = 2

_CONFIG = CONFIG | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": LAYERS,
    "num_experts": EXPERTS,
    "num_experts_per_tok": EXPERTS_PER_TOKEN,
    "moe_intermediate_size": MLP_WIDTH,
    "norm_topk_prob": True,
    # SGLang cannot tie them in this architecture.
    "tie_word_embeddings": False,
}


def main(output: Path, dense: Path) -> None:
    """Give each layer the dense model's attention, and random experts from a fixed seed."""
    shutil.copytree(dense, output, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
    (output / "config.json").write_text(json.dumps(_CONFIG, indent=2))
    random = np.random.default_rng(0)
    source = load_file(dense / "model.safetensors")
    weights = {"lm_head.weight": source["model.embed_tokens.weight"]}
    for layer in range(LAYERS):
        prefix = f"model.layers.{layer}."
        weights[f"{prefix}mlp.gate.weight"] = random.normal(0, 0.2, (EXPERTS, WIDTH))
        for name, value in sorted(source.items()):
            copy = name.replace("model.layers.0.", prefix)
            if ".mlp." not in name:
                weights[copy] = value
                continue
            for expert in range(EXPERTS):
                own = copy.replace(".mlp.", f".mlp.experts.{expert}.")
                weights[own] = random.normal(0, 0.2, value.shape)
    tensors = {name: value.astype(np.float32) for name, value in weights.items()}
    (output / "model.safetensors").write_bytes(save(tensors, metadata={"format": "pt"}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
