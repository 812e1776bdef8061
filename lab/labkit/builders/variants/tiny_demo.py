"""Writes the model that `tokentape demo` is recorded from. Argument: the output folder.

Its tokenizer ships inside the recording, so the vocabulary and the template are our own. Only the
names of the special tokens are the usual ones, which the engines' parsers look for.
"""

import json
import re
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from labkit.builders import tiny_qwen3
from labkit.demo import AGENT, SCRIPT
from labkit.transcript import END, START

_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
# Like the templates of most reasoning models, it drops the reasoning for earlier questions.
_TEMPLATE = r"""
{%- if tools %}
    {{- '<|im_start|>system\nTools:' }}
    {%- for tool in tools %}
        {{- '\n' ~ tool.function.name ~ ': ' ~ tool.function.description }}
    {%- endfor %}
    {{- '<|im_end|>' }}
{%- endif %}
{%- for message in messages %}
    {%- set is_past = messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}
    {{- '<|im_start|>' ~ message.role ~ '\n' }}
    {%- if message.reasoning_content and (preserve_thinking or not is_past) %}
        {{- '<think>' ~ message.reasoning_content ~ '</think>' }}
    {%- endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>{"name": "' ~ call.function.name ~ '", "arguments": ' }}
        {{- call.function.arguments | tojson }}
        {{- '}</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
{%- endif %}
""".strip()


def _tokenizer() -> Tokenizer:
    """Every byte is a token, and so is every word of the demo's conversation."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    texts = ["system", "user", "assistant", "tool", "Tools", *AGENT["questions"]]
    texts += [f"{t['function']['name']}: {t['function']['description']}" for t in AGENT["tools"]]
    texts += AGENT["tool_results"].values()
    texts += re.split("|".join(_TAGS), "".join(piece for turn in SCRIPT for piece in turn))
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        texts, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer.add_special_tokens([START, END])
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in _TAGS])
    return tokenizer


def main(output: Path) -> None:
    """Write the model, in the shape of `tiny-qwen3` but for its vocabulary."""
    output.mkdir(parents=True, exist_ok=True)
    tokenizer = _tokenizer()
    tokenizer.save(str(output / "tokenizer.json"), pretty=False)
    (output / "chat_template.jinja").write_text(_TEMPLATE)
    size, end = tokenizer.get_vocab_size(), tokenizer.token_to_id(END)
    ends = {"bos_token_id": end, "eos_token_id": end}
    for name, content in {
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END},
        "config": tiny_qwen3.CONFIG | ends | {"vocab_size": size},
        "generation_config": ends,
    }.items():
        (output / f"{name}.json").write_text(json.dumps(content))
    random = np.random.default_rng(0)
    shapes = tiny_qwen3._MATRICES | {"embed_tokens": (size, tiny_qwen3.WIDTH)}
    weights = {name: random.normal(0, 0.2, shape) for name, shape in shapes.items()}
    weights |= {name: np.ones(tiny_qwen3.WIDTH) for name in tiny_qwen3._NORMS}
    tensors = {f"model.{name}.weight": value.astype(np.float32) for name, value in weights.items()}
    (output / "model.safetensors").write_bytes(save(tensors, metadata={"format": "pt"}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
