"""Renders conversations with the `renderers` package, in an environment of its own."""

import json
import sys

from renderers import configs, create_renderer
from transformers import AutoTokenizer

CONFIGS = {
    "qwen3": configs.Qwen3RendererConfig(),
    "qwen3.5": configs.Qwen35RendererConfig(enable_thinking=True),
    "qwen3.6": configs.Qwen36RendererConfig(enable_thinking=True),
    "gpt-oss": configs.GptOssRendererConfig(),
}


def rendered(family, folder, requests):
    renderer = create_renderer(AutoTokenizer.from_pretrained(folder), CONFIGS[family])
    for request in requests:
        tokens = renderer.render(request["messages"], tools=request.get("tools"))
        yield tokens.token_ids, tokens.is_content


if __name__ == "__main__":
    folders, requests = json.load(sys.stdin)
    json.dump({name: list(rendered(name, path, requests)) for name, path in folders}, sys.stdout)
