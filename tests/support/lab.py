"""The lab's real engines."""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT

FOLDER = ROOT / "lab"
HOME = Path(os.environ.get("LAB_HOME") or "~/.cache/tokentape-lab").expanduser()

_OTHERS = {
    "smollm2": "vllm --model smollm2 --port 18101",
    "smolvlm": "vllm --model smolvlm --port 18106 -- --enable-scale-out",
    "vllm-vl": "vllm --model tiny-qwen3-vl --port 18107 -- --enable-scale-out",
    "sglang-vl": "sglang --model tiny-qwen3-vl --port 18119",
}

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}


@functools.cache
def lab(*arguments):
    command = [sys.executable, FOLDER / "lab", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def engine_url(name):
    """Start a server of lab/README.md, or one of `_OTHERS`, unless it is up. Return its URL."""
    return lab("up", *_OTHERS.get(name, name).split())


def stop(*names):
    """Stop servers that no later test needs. All of the lab's together take more than 24 GB."""
    for name in names:
        port = re.search(r"--port (\d+)", _OTHERS.get(name, ""))
        lab.__wrapped__("down", *(["--port", port[1]] if port else [name]))
    lab.cache_clear()


def forward_pass(model, sequences, *update):
    """Score each token of each sequence with transformers, under the tokens before it.

    `model` is a name or a folder. `update` is a second folder, and how many tokens stay cached.
    A sequence is a list of ids, or a dict of `token_ids`, `images` (base64) and `processor`.
    """
    python = HOME / "venvs" / "vllm" / "bin" / "python"
    command = [python, FOLDER / "forward_pass.py", HOME / "models" / model, *map(str, update)]
    scored = subprocess.check_output(command, input=json.dumps(sequences), text=True)
    return json.loads(scored)
