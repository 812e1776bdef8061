"""Score token sequences with transformers, as a trainer would. Runs in the lab's vLLM environment.

Takes a model folder, reads a JSON list of sequences, and prints each token's logprob. A sequence is
a list of ids, or an object with `token_ids`, `images` (each file in base64, in order) and, if any
were sent, the `processor` settings. The ids are taken as they are, already expanded.

Given a second folder and a count, it reads that many tokens under the first weights, and goes on
from their cache under the second, as an engine does that is updated in place.
"""

import base64
import io
import json
import sys
from typing import Any

import torch
from PIL import Image, ImageOps
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    DynamicCache,
    PreTrainedModel,
)

POSITIONS_AT_ONCE = 256


def load(folder: str) -> PreTrainedModel:
    """Load a model, with its vision tower if it has one."""
    sees = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    kind = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32).eval()


def decode(encoded: str) -> Image.Image:
    """Open an image as vLLM does: upright, and on white where it is transparent."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(base64.b64decode(encoded))))
    image = image.convert("RGBA")
    flat = Image.new("RGB", image.size, "white")
    flat.paste(image, mask=image)
    return flat


def score_with_images(model: PreTrainedModel, sequence: dict[str, Any]) -> list[float | None]:
    """Return the logprobs of one sequence, taking only the pixels from the model's processor."""
    ids, images = sequence["token_ids"], [decode(image) for image in sequence["images"]]
    if not images:
        return score(model, ids)
    processor = AutoImageProcessor.from_pretrained(model.name_or_path)
    pixels = dict(processor([images], return_tensors="pt", **(sequence.get("processor") or {})))
    if "image_grid_thw" in pixels:
        pixels["mm_token_type_ids"] = (torch.tensor([ids]) == model.config.image_token_id).int()
    return score(model, ids, **pixels)


def score(
    model: PreTrainedModel,
    ids: list[int],
    cache: DynamicCache | None = None,
    **pixels: torch.Tensor,
) -> list[float | None]:
    """Return the logprobs of one sequence. Nothing predicts its first token."""
    tokens = torch.tensor(ids)
    output = model.base_model(tokens[None], past_key_values=cache, **pixels)
    hidden = output.last_hidden_state[0, :-1]
    scores: list[float | None] = [None]
    # In pieces, since the logits of a long sequence would not fit in memory.
    pieces = zip(hidden.split(POSITIONS_AT_ONCE), tokens[1:].split(POSITIONS_AT_ONCE), strict=True)
    for states, targets in pieces:
        logprobs = model.get_output_embeddings()(states).log_softmax(-1)
        scores += logprobs.gather(1, targets[:, None])[:, 0].tolist()
    return scores


def score_across_update(
    old: PreTrainedModel, new: PreTrainedModel, ids: list[int], cached: int
) -> list[float | None]:
    """Return the logprobs of one sequence, of whose tokens `old` has read the first `cached`."""
    cache = DynamicCache()
    old.base_model(torch.tensor([ids[:cached]]), past_key_values=cache, use_cache=True)
    return score(old, ids[: cached + 1]) + score(new, ids[cached:], cache)[1:]


if __name__ == "__main__":
    first, *second = map(load, sys.argv[1:3])
    found = []
    with torch.no_grad():
        for sequence in json.load(sys.stdin):
            if second:
                found.append(score_across_update(first, *second, sequence, int(sys.argv[3])))
            elif isinstance(sequence, dict):
                found.append(score_with_images(first, sequence))
            else:
                found.append(score(first, sequence))
    json.dump(found, sys.stdout)
