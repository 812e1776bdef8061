"""From a row's pictures to the pixels that the engine gave its model."""

import base64
import io
import json
from collections.abc import Sequence
from functools import cache
from typing import Any

from tokentape.trainers import RolloutError
from tokentape.trainers._runner import Row

_PER_TOKEN = ("token_type_ids", "mm_token_type_ids")


@cache
def load_processor(model: str) -> Any:
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(model)  # type: ignore[no-untyped-call]


def opened(pictures: Sequence[Any], entries: Sequence[Row]) -> list[Any]:
    """Return data URLs, or what `datasets` has decoded, as the engine did: upright and in RGB."""
    from PIL import Image, ImageOps  # Only vision models need the extra `images`.

    found = []
    for picture, entry in zip(pictures, entries, strict=True):
        if isinstance(picture, str):
            picture = Image.open(io.BytesIO(base64.b64decode(picture.partition(",")[2])))
        image = ImageOps.exif_transpose(picture)
        if image.has_transparency_data and (colour := _parsed(entry["background"])):
            behind = Image.new("RGBA", image.size, tuple(colour))
            image = Image.alpha_composite(behind, image.convert("RGBA"))
        found.append(image.convert("RGB"))
    return found


def processor_kwargs(entries: Sequence[Row]) -> Row:
    first, *others = (_parsed(entry["processor_kwargs"]) for entry in entries)
    if any(other != first for other in others):
        raise RolloutError("These images had different processor settings. Batch them apart.")
    return dict(first)


def pixels(
    processor: Any, images: Sequence[Any], ids: Sequence[int], kwargs: Row
) -> tuple[Row, list[str]]:
    """Return the images' tensors, and the names of the inputs that mark their tokens.

    Raise RolloutError unless the processor makes as many placeholders as the ids have.
    """
    if not hasattr(processor, "image_token"):
        raise RolloutError("A row has images, and the model has no processor for them.")
    text = "\n".join([processor.image_token] * len(images))
    made = dict(processor(text=[text], images=[list(images)], return_tensors="pt", **kwargs))
    expected = int((made.pop("input_ids") == processor.image_token_id).sum())
    if (served := list(ids).count(processor.image_token_id)) != expected:
        raise RolloutError(
            f"The engine gave {len(images)} images {served} tokens, and the trainer's processor "
            f"gives them {expected}. Give both the same processor settings."
        )
    tensors = {k: v for k, v in made.items() if k not in (*_PER_TOKEN, "attention_mask")}
    return tensors, [name for name in _PER_TOKEN if name in made]


def slime_pixels(row: Row, model: str) -> tuple[list[Any], Row]:
    """Return the images of a row in slime's format, and their tensors."""
    images = opened(row["multimodal_inputs"]["images"], row["images"])
    kwargs = processor_kwargs(row["images"])
    return images, pixels(load_processor(model), images, row["tokens"], kwargs)[0]


@cache
def blank_image(model: str) -> tuple[list[int], Row]:
    """Return the ids and the tensors of a small black picture, for a model like Qwen-VL."""
    from PIL import Image

    processor, image = load_processor(model), Image.new("RGB", (64, 64))
    if "image_grid_thw" not in processor.model_input_names:
        raise RolloutError(
            "This trainer takes images only as Qwen-VL's pixel_values and image_grid_thw."
        )
    text = f"<|vision_start|>{processor.image_token}<|vision_end|>"
    ids = processor(text=[text], images=[[image]])["input_ids"][0]
    return ids, pixels(processor, [image], ids, {})[0]


def _parsed(value: Any) -> Any:
    """In Parquet, what is free-form is JSON text."""
    return json.loads(value) if isinstance(value, str) else value
