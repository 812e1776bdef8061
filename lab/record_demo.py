"""Record the traffic that `tokentape demo` replays, from the lab's vLLM serving SmolLM2.

.venv/bin/python lab/record_demo.py "$(lab/lab up vllm --model smollm2 --port 18101)"
"""

import gzip
import json
import sys
from pathlib import Path
from typing import Any

import httpx
from tokentape.engines.vllm import Vllm
from tokentape.model.exchange import Protocol
from tokentape.protocols import sse
from tokentape.protocols.chat import ChatAssembler

TARGET = Path(__file__).resolve().parent.parent / "tokentape" / "app" / "demo_recording.json.gz"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "Answer in one short sentence."
# Each question, with a word that a right answer holds.
TASKS = {
    "capitals": [
        ("What is the capital of France?", "Paris"),
        ("And the capital of Italy?", "Rome"),
        ("And the capital of Australia?", "Canberra"),
    ],
    "colours": [
        ("What colour is the sky?", "blue"),
        ("What colour is grass?", "green"),
        ("What colour is a banana?", "yellow"),
    ],
}
SEEDS = (1, 2, 3)


def record_call(client: httpx.Client, request: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Send what the proxy would send, and return the traffic with the reply's text."""
    switches = Vllm().request_evidence(Protocol.CHAT, request).switches
    response = client.post("/v1/chat/completions", json=request | switches).raise_for_status()
    assembler = ChatAssembler(request)
    for event in sse.Parser().feed(response.content):
        if event.data and event.data != sse.DONE:
            assembler.add(json.loads(event.data))
    whole = assembler.response() if request["stream"] else response.json()
    kind = response.headers["content-type"]
    call = {"request": request, "response": response.text, "content_type": kind}
    return call, whole["choices"][0]["message"]["content"]


def record_rollout(client: httpx.Client, task: str, seed: int) -> dict[str, Any]:
    """Ask a task's questions in turn. The last rollout draws its last answer twice."""
    messages = [{"role": "system", "content": SYSTEM}]
    calls, right = [], 0
    for turn, (question, word) in enumerate(TASKS[task]):
        messages = [*messages, {"role": "user", "content": question}]
        settings = {"temperature": 1.0, "seed": seed, "max_tokens": 24, "stream": turn % 2 == 0}
        call, text = record_call(client, {"model": "smollm2", "messages": messages, **settings})
        messages = [*messages, {"role": "assistant", "content": text}]
        calls.append(call)
        right += word in text
    if seed == SEEDS[-1]:
        calls.append(record_call(client, calls[-1]["request"] | {"seed": seed + 100})[0])
    return {"task": task, "reward": round(right / len(TASKS[task]), 2), "calls": calls}


def main(url: str) -> None:
    """Write the recording into the package."""
    with httpx.Client(base_url=url, timeout=300, trust_env=False) as client:
        version = client.get("/version").json()["version"]
        # Without `root`, which is a folder on the recording machine.
        cards = [
            {key: card[key] for key in ("id", "object", "owned_by")}
            for card in client.get("/v1/models").json()["data"]
        ]
        recording = {
            "source": f"{MODEL} on vLLM {version}",
            "models": {"object": "list", "data": cards},
            "rollouts": [record_rollout(client, task, seed) for task in TASKS for seed in SEEDS],
        }
    TARGET.write_bytes(gzip.compress(json.dumps(recording).encode(), mtime=0))


if __name__ == "__main__":
    main(sys.argv[1])
