"""Renders conversations with the `renderers` package, in an environment of its own."""

import base64
import functools
import gc
import json
import os
import sys
import tempfile
from pathlib import Path

from renderers import configs, create_renderer
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

CONFIGS = {
    "qwen3": configs.Qwen3RendererConfig(),
    "qwen3.5": configs.Qwen35RendererConfig(enable_thinking=True),
    "qwen3.6": configs.Qwen36RendererConfig(enable_thinking=True),
    "gpt-oss": configs.GptOssRendererConfig(auto_drop_analysis=False),
}
_tokenizer = functools.cache(AutoTokenizer.from_pretrained)


def write_harmony_vocabulary(folder, path):
    """Harmony would download this file. It checks the hash of ours as well."""
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    ranks = json.loads(Path(folder, "tokenizer.json").read_text())["model"]["vocab"]
    with path.open("wb") as file:
        for token in sorted(ranks, key=ranks.get):
            file.write(
                b"%b %d\n" % (base64.b64encode(bytes(map(byte_of.get, token))), ranks[token])
            )


def rendered(family, folder, requests):
    renderer = create_renderer(_tokenizer(folder), CONFIGS[family])
    for request in requests:
        tokens = renderer.render(request["messages"], tools=request.get("tools"))
        yield tokens.token_ids, tokens.is_content


if __name__ == "__main__":
    gc.disable()  # It would walk the vocabularies again and again.
    folders, requests = json.load(sys.stdin)
    with tempfile.TemporaryDirectory() as encodings:
        os.environ["TIKTOKEN_ENCODINGS_BASE"] = encodings
        write_harmony_vocabulary(dict(folders)["gpt-oss"], Path(encodings, "o200k_base.tiktoken"))
        results = {name: list(rendered(name, path, requests)) for name, path in folders}
    json.dump(results, sys.stdout)
