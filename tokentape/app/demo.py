"""The demo's agent and servers. `lab/record_demo.py` runs them too, against a real engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from socket import socket

import httpx

from tokentape.app.server import App
from tokentape.app.serving import serving
from tokentape.app.settings import ServerSettings
from tokentape.model.jsonio import JsonObject


@contextmanager
def server(upstream: str, folder: Path, listener: socket, *, preserves: bool) -> Iterator[str]:
    # Built without the environment, so that the demo never writes to the user's own database.
    settings = ServerSettings.model_construct(
        upstream=[upstream],
        data_dir=folder,
        run="demo",
        logprobs_mode="raw",
        no_worker=True,
        preserve_history=preserves,
    )
    with serving(App(settings), listener) as url:
        yield url


def roll_out(url: str, name: str, agent: JsonObject, seed: int) -> None:
    """Ask the agent's questions in a plain tool loop, then reward the trajectory."""
    messages: list[JsonObject] = []
    request = {"model": agent["model"], "messages": messages, "tools": agent["tools"], "seed": seed}
    with httpx.Client(base_url=url, timeout=300, trust_env=False) as client:
        for question in agent["questions"]:
            messages.append({"role": "user", "content": question})
            while messages[-1]["role"] != "assistant":
                response = client.post(f"/g/weather/t/{name}/v1/chat/completions", json=request)
                messages.append(
                    reply := response.raise_for_status().json()["choices"][0]["message"]
                )
                for call in reply.get("tool_calls") or []:
                    result = agent["tool_results"][call["function"]["name"]]
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        labels = {"reward": 1, "finished": True}
        client.patch(f"/api/v1/trajectories/{name}", json=labels).raise_for_status()
