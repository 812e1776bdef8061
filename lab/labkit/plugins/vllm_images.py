"""The pixels that vLLM's own processing made, as a transformers model takes them."""

import torch
from transformers import PreTrainedConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec


def image_inputs(
    config: PreTrainedConfig, ids: torch.Tensor, features: list[MultiModalFeatureSpec]
) -> dict[str, torch.Tensor]:
    """Return the arguments that go with a prompt's ids."""
    if not features:
        return {}

    def gathered(name: str) -> list[torch.Tensor]:
        return [feature.data[name].data for feature in features]

    pixels = torch.cat(gathered("pixel_values"))
    if config.model_type == "idefics3":
        mask = torch.cat(gathered("pixel_attention_mask"))
        return {"pixel_values": pixels[None], "pixel_attention_mask": mask[None]}
    return {
        "pixel_values": pixels,
        "image_grid_thw": torch.stack(gathered("image_grid_thw")),
        "mm_token_type_ids": (ids == config.image_token_id).int()[None],
    }
