"""Collect groups of rollouts through Tokentape, reward them, and take one GRPO step.

    tokentape serve --upstream http://localhost:8000
    python examples/grpo_step.py HuggingFaceTB/SmolLM2-135M-Instruct

Needs torch, transformers and datasets. Run it where `tokentape export` finds the server's data.
"""

import argparse
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import torch
from datasets import load_dataset
from transformers import AutoModelForCausalLM

TASKS = {"fruit": "Name a fruit.", "sky": "Why is the sky blue?"}
GROUP_SIZE, CLIP = 4, 0.2

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("weights", help="the folder or hub id of the model that the engine serves")
parser.add_argument("--url", default="http://127.0.0.1:8400", help="of `tokentape serve`")
args = parser.parse_args()
tape = httpx.Client(base_url=args.url, timeout=600)
model_name = tape.get("/v1/models").raise_for_status().json()["data"][0]["id"]
run = f"step-{uuid.uuid4().hex[:8]}"


def rollout(task: str) -> None:
    """An agent of two turns. It sees only text, and is rewarded for being brief."""
    name, messages = uuid.uuid4().hex, []
    for question in (TASKS[task], "Shorter, please."):
        messages.append({"role": "user", "content": question})
        body = {"model": model_name, "messages": messages, "temperature": 1, "max_tokens": 12}
        reply = tape.post(f"/r/{run}/g/{task}/t/{name}/v1/chat/completions", json=body)
        messages.append(reply.raise_for_status().json()["choices"][0]["message"])
    labels = {"reward": -len(messages[-1]["content"] or ""), "finished": True}
    tape.patch(f"/api/v1/trajectories/{name}?run={run}", json=labels).raise_for_status()


with ThreadPoolExecutor(8) as pool:
    list(pool.map(rollout, [*TASKS] * GROUP_SIZE))

options = ["--format=trl-grpo", f"--run={run}", "--scale-advantages"]
subprocess.run(["tokentape", "export", f"out/{run}", *options], check=True)
rows = load_dataset("parquet", data_files=f"out/{run}/*/*.parquet", split="train")
policy = AutoModelForCausalLM.from_pretrained(args.weights, dtype=torch.float32)
token_count = sum(map(sum, rows["env_mask"]))


def score(row: dict) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the importance ratios of a row's sampled tokens, and its share of the objective."""
    ids, start = torch.tensor(row["prompt_ids"] + row["completion_ids"]), len(row["prompt_ids"])
    logits = policy(ids[None]).logits[0, start - 1 : -1]
    logprobs = logits.log_softmax(-1).gather(1, ids[start:, None])[:, 0]
    ratios = (logprobs - torch.tensor(row["logprobs"])).exp()[torch.tensor(row["env_mask"]) == 1]
    clipped = ratios.clamp(1 - CLIP, 1 + CLIP)
    gains = torch.minimum(ratios * row["advantage"], clipped * row["advantage"])
    return ratios, gains.sum() / token_count


worst = before = 0.0
for row in rows:
    ratios, objective = score(row)
    (-objective).backward()
    worst, before = max(worst, (ratios - 1).abs().max().item()), before + objective.item()
torch.optim.AdamW(policy.parameters(), lr=1e-6).step()
with torch.no_grad():
    after = sum(score(row)[1].item() for row in rows)

print(f"Largest |ratio - 1| before the step, over {token_count} tokens: {worst:.1e}")
print(f"Objective: {before:.4f} before, {after:.4f} after")
