"""The agent of every script here. A script takes a JSON object, and prints one last.

Each task has a plan with a step for each of its rollouts: what to do, and the reward.
"""

import asyncio
import json
import os
import sys
from collections import defaultdict
from itertools import count
from types import SimpleNamespace

import httpx

GIVEN = SimpleNamespace(**json.loads(os.environ["GIVEN"]))
SIZE = len(next(iter(GIVEN.plans.values())))
TEMPERATURE, MAX_TOKENS = 0.5, 40
SEES = hasattr(GIVEN, "image")
"""Whether the agent shows that content part on its second turn, unless its rollout splits."""

_started = defaultdict(count)


def prompt(name):
    return [{"role": "user", "content": f"Task {name}. SAY[hello]"}]


def agent(rollout, task):
    name = task.get("name") or task["label"]
    action, reward = GIVEN.plans[name][next(_started[name]) % SIZE]
    messages = [{"role": "system", "content": rollout.id}, *task["prompt"]]
    for _ in range(0 if action == "idle" else 2):
        request = {"model": "gpt-4o", "temperature": 0.1, "top_p": 0.3, "messages": messages}
        reply = httpx.post(f"{rollout.base_url}/chat/completions", json=request, timeout=300)
        if action == "raise":
            raise OSError("The sandbox is gone.")
        messages.append(reply.raise_for_status().json()["choices"][0]["message"])
        messages.append({"role": "user", "content": "Again."})
        if SEES and action == "whole":
            messages[-1]["content"] = [GIVEN.image, {"type": "text", "text": "Again."}]
        if action == "split":
            messages[0] = {"role": "system", "content": f"{rollout.id} once more"}
    return reward


async def async_agent(rollout, task):
    return await asyncio.to_thread(agent, rollout, task)


def row(tokens, mask, logprobs, advantage, **more):
    """The mask and the logprobs may cover only the end of the tokens."""
    places = [n - len(mask) for n, bit in enumerate(mask) if bit]
    return more | {
        "tokens": [int(token) for token in tokens],
        "trained": [len(tokens) + place for place in places],
        "logprobs": [float(logprobs[place]) for place in places],
        "advantage": float(advantage),
    }


def seen(inputs):
    """Sum up a row's image tensors."""
    if "pixel_values" not in (inputs := getattr(inputs, "data", inputs) or {}):  # verl wraps them.
        return {"pixels": None}
    return {"pixels": [len(inputs["pixel_values"]), inputs["image_grid_thw"].tolist()]}


def report(**found):
    sys.stdout.write(f"\nFOUND {json.dumps(found)}\n")
    sys.stdout.flush()
