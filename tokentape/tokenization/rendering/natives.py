"""The families that engines render with code instead of a template."""

import re
from collections.abc import Callable, Container

from tokentape.tokenization.rendering.conversation import ChatFormat
from tokentape.tokenization.rendering.deepseek import DSML, DeepSeekV4, DeepSeekV32
from tokentape.tokenization.rendering.harmony import Harmony

NATIVE_FORMATS: dict[str, Callable[[bool], ChatFormat]] = {
    "harmony": Harmony,
    "deepseek_v32": DeepSeekV32,
    "deepseek_v4": DeepSeekV4,
}
"""Each takes whether it may preserve history."""


def native_name(added_tokens: Container[str], has_template: bool, name: str) -> str | None:
    """Recognize a family by its vocabulary, since a fine-tuned model can have any name."""
    if all(token in added_tokens for token in ("<|channel|>", "<|constrain|>", "<|return|>")):
        return "harmony"
    if DSML not in added_tokens or has_template:
        return None
    is_v4 = DeepSeekV4.TOKEN in added_tokens and not re.search(r"(?i)v3[._-]?2", name)
    return "deepseek_v4" if is_v4 else "deepseek_v32"
