"""Writes a Qwen3-VL with random weights. Arguments: the output folder, the tokenizers' folder."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from labkit.builders.tiny_qwen3 import CONFIG, GENERATION_CONFIG, MLP_WIDTH, VOCABULARY_SIZE, WIDTH

# The vision tower's early features are added after the first layer, so a second must read them.
LAYERS = 2
PATCH = 16
MERGE = 2
FRAMES = 2
POSITIONS = 64

_TEXT = {
    name: value
    for name, value in CONFIG.items()
    if name not in ("architectures", "transformers_version", "rope_theta")
} | {
    "model_type": "qwen3_vl_text",
    "num_hidden_layers": LAYERS,
    # A slow rotation would leave a picture's rows and columns without effect.
    "rope_theta": 1e4,
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5]},
}
_VISION = {
    "model_type": "qwen3_vl",
    "depth": 2,
    "deepstack_visual_indexes": [0],
    "hidden_size": WIDTH,
    "out_hidden_size": WIDTH,
    "intermediate_size": MLP_WIDTH,
    "num_heads": 1,
    "hidden_act": "gelu_pytorch_tanh",
    "in_channels": 3,
    "patch_size": PATCH,
    "spatial_merge_size": MERGE,
    "temporal_patch_size": FRAMES,
    "num_position_embeddings": POSITIONS,
}
_CONFIG = {
    "architectures": ["Qwen3VLForConditionalGeneration"],
    "model_type": "qwen3_vl",
    "text_config": _TEXT,
    "vision_config": _VISION,
    "vision_start_token_id": 151652,
    "vision_end_token_id": 151653,
    "image_token_id": 151655,
    "video_token_id": 151656,
    "tie_word_embeddings": True,
    "torch_dtype": "float32",
    "transformers_version": "4.57.0",
}
# One token for each 32 by 32 pixels, from 4 to 1024 of them. The "edges" count pixels.
_PROCESSOR = {
    "processor_class": "Qwen3VLProcessor",
    "size": {"shortest_edge": 64 * 64, "longest_edge": 1024 * 1024},
    "patch_size": PATCH,
    "merge_size": MERGE,
    "temporal_patch_size": FRAMES,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
_FILES = {
    "config.json": _CONFIG,
    "generation_config.json": GENERATION_CONFIG,
    "preprocessor_config.json": _PROCESSOR | {"image_processor_type": "Qwen2VLImageProcessorFast"},
    "video_preprocessor_config.json": _PROCESSOR
    | {"video_processor_type": "Qwen3VLVideoProcessor"},
}

_Shapes = dict[str, tuple[int, ...]]


def _language_model() -> _Shapes:
    layer: _Shapes = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": (MLP_WIDTH, WIDTH) for name in ("gate", "up")}
    layer["mlp.down_proj"] = (WIDTH, MLP_WIDTH)
    norms = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")
    layer |= dict.fromkeys(norms, (WIDTH,))
    layers = {f"layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()}
    return {"embed_tokens": (VOCABULARY_SIZE, WIDTH), "norm": (WIDTH,), **layers}


def _vision_tower() -> _Shapes:
    merged = WIDTH * MERGE**2
    block = {
        "norm1": (WIDTH,),
        "norm2": (WIDTH,),
        "attn.qkv": (3 * WIDTH, WIDTH),
        "attn.proj": (WIDTH, WIDTH),
        "mlp.linear_fc1": (MLP_WIDTH, WIDTH),
        "mlp.linear_fc2": (WIDTH, MLP_WIDTH),
    }
    shapes: _Shapes = {"patch_embed.proj": (WIDTH, 3, FRAMES, PATCH, PATCH)}
    shapes |= {f"blocks.{n}.{name}": shape for n in range(2) for name, shape in block.items()}
    for merger, normed in (("merger", WIDTH), ("deepstack_merger_list.0", merged)):
        shapes[f"{merger}.norm"] = (normed,)
        shapes[f"{merger}.linear_fc1"] = (merged, merged)
        shapes[f"{merger}.linear_fc2"] = (WIDTH, merged)
    return shapes


def main(output: Path, tokenizers: Path) -> None:
    """Write the model. The seed is fixed, so every machine gets the same weights."""
    shutil.copytree(tokenizers / "qwen3", output, dirs_exist_ok=True)
    shutil.copyfile(tokenizers / "templates" / "qwen3_vl.jinja", output / "chat_template.jinja")
    for name, settings in _FILES.items():
        (output / name).write_text(json.dumps(settings, indent=2))
    random = np.random.default_rng(0)

    def draw(shape: tuple[int, ...]) -> np.ndarray:
        return np.ones(shape) if len(shape) == 1 else random.normal(0, 0.2, shape)

    weights = {f"language_model.{name}.weight": draw(s) for name, s in _language_model().items()}
    weights["visual.pos_embed.weight"] = draw((POSITIONS, WIDTH))
    for name, shape in _vision_tower().items():
        weights[f"visual.{name}.weight"] = draw(shape)
        weights[f"visual.{name}.bias"] = np.zeros(shape[0])
    tensors = {f"model.{name}": value.astype(np.float32) for name, value in weights.items()}
    (output / "model.safetensors").write_bytes(save(tensors, metadata={"format": "pt"}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
