"""Record the traffic that `tokentape demo` replays, from the lab's vLLM serving `tiny-demo`.

.venv/bin/python lab/record_demo.py "$(lab/lab up vllm --model tiny-demo --port 18101)"
"""

import gzip
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import httpx
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from tokentape.app import demo
from tokentape.app.serving import bind, serving

from labkit.demo import AGENT

TARGET = Path(__file__).resolve().parent.parent / "tokentape" / "app" / "demo_recording.json.gz"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def record_calls(engine: httpx.Client, agent: dict[str, Any]) -> list[dict[str, Any]]:
    """Run the demo's rollouts, and take down what passes between the proxy and the engine."""
    calls = []

    async def relay(scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        body = await request.json() if request.method == "POST" else None
        response = engine.request(request.method, request.url.path, json=body).raise_for_status()
        if body:
            calls.append({"request": body, "response": response.text})
        await Response(response.content, media_type="application/json")(scope, receive, send)

    with serving(relay, bind("127.0.0.1", 0), lifespan=False) as upstream:
        for seed, preserves in enumerate((False, True)):
            with (
                tempfile.TemporaryDirectory() as folder,
                demo.server(
                    upstream, Path(folder), bind("127.0.0.1", 0), preserves=preserves
                ) as url,
            ):
                demo.roll_out(url, "recorded", agent, seed)
    return calls


def main(url: str) -> None:
    """Write the recording into the package."""
    with httpx.Client(base_url=url, timeout=300, trust_env=False) as engine:
        (card,) = engine.get("/v1/models").json()["data"]
        if card["id"] != "tiny-demo":
            sys.exit("Only tiny-demo has a tokenizer that is ours to ship.")
        agent = AGENT | {"model": card["id"]}
        recording = {
            "version": engine.get("/version").json()["version"],
            # Without `root`, which is a folder on the recording machine.
            "model": {key: card[key] for key in ("id", "object", "owned_by", "max_model_len")},
            "tokenizer": {name: Path(card["root"], name).read_text() for name in TOKENIZER_FILES},
            "agent": agent,
            "calls": record_calls(engine, agent),
        }
    TARGET.write_bytes(gzip.compress(json.dumps(recording).encode(), mtime=0))


if __name__ == "__main__":
    main(sys.argv[1])
