"""The lab's real engines."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT

FOLDER = ROOT / "lab"
HOME = Path(os.environ.get("LAB_HOME") or "~/.cache/tokentape-lab").expanduser()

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
    """Start a server of lab/README.md, or `smollm2` (on vLLM), unless it is up. Return its URL."""
    if name == "smollm2":
        return lab("up", "vllm", "--model", "smollm2", "--port", "18101")
    return lab("up", name)


def forward_pass(model, sequences, *update):
    """Score each token of each sequence with transformers, under the tokens before it.

    `model` is a name or a folder. `update` is a second folder, and how many tokens stay cached.
    """
    python = HOME / "venvs" / "vllm" / "bin" / "python"
    command = [python, FOLDER / "forward_pass.py", HOME / "models" / model, *map(str, update)]
    scored = subprocess.check_output(command, input=json.dumps(sequences), text=True)
    return json.loads(scored)
