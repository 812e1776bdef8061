"""Train a model with GRPO while its agent runs. Kill it at any time, and run it again to go on.

    tokentape serve --upstream http://localhost:30000 --token-route --preserve-history \
        --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --pin temperature=1
    python examples/online_grpo.py HuggingFaceTB/SmolLM2-135M-Instruct out --run first

Needs torch and openai, and an SGLang that can read the output folder. See docs/learning.md.
"""

import argparse
import json
import os
import random
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import httpx
import torch
from openai import OpenAI
from transformers import AutoModelForCausalLM

import tokentape

WORDS = ["apple", "river", "tiger", "candle", "garden", "pencil", "window", "cloud"]
WORDS += ["horse", "bread", "silver", "ocean", "forest", "guitar", "lemon", "castle"]
GROUPS, GROUP_SIZE, STEPS_AHEAD = 4, 8, 2
TRAINED_LAYERS, LEARNING_RATE, CLIP = 6, 2e-4, 0.2

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("weights", help="the folder or hub id of the model to start from")
parser.add_argument("out", type=Path, help="the folder for this run's checkpoint, weights and log")
parser.add_argument("--run", required=True, help="its name on the server")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--shuffle", action="store_true", help="shuffle rewards, as a control")
parser.add_argument("--url", default="http://127.0.0.1:8400", help="of `tokentape serve`")
parser.add_argument("--engine", default="http://127.0.0.1:30000", help="of SGLang")
args = parser.parse_args()


def agent(base_url: str, api_key: str, word: str) -> str:
    """Tell the model a password, and ask for it back. This knows nothing of training."""
    messages = [{"role": "system", "content": "Be brief."}]
    with OpenAI(base_url=base_url, api_key=api_key) as llm:
        for text in (f"My password is {word}.", "Say my password."):
            messages.append({"role": "user", "content": text})
            reply = llm.chat.completions.create(model="policy", messages=messages, max_tokens=4)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    return messages[-1]["content"] or ""


def roll_out(group: str) -> None:
    word = random.Random(group).choice(WORDS)
    rollout = client.rollout(run=args.run, group=group)
    answer = agent(rollout.base_url, rollout.api_key, word)
    rollout.finish(reward=float(word in answer.lower()))


def start_groups(step: int) -> None:
    """Start a step's worth of groups, or what they still lack after a crash."""
    numbers = range(GROUPS * step, GROUPS * min(step + 1, args.steps))
    for group in (f"task-{number}" for number in numbers):
        client.update_group(group, run=args.run, size=GROUP_SIZE)
        for _ in range(GROUP_SIZE - finished_earlier[group]):
            # The callback logs an agent's exception, which would otherwise go unseen.
            agents.submit(roll_out, group).add_done_callback(Future.result)


def shuffle_rewards(rows: list[dict]) -> None:
    """Within a group, shuffling the advantages comes to the same."""
    for _, members in groupby(rows, lambda row: row["group"]):
        group = list(members)
        advantages = [row["advantage"] for row in group]
        for row, advantage in zip(group, random.sample(advantages, len(group)), strict=True):
            row["advantage"] = advantage


def train(rows: list[dict]) -> None:
    """Take one step. The ratios correct for tokens that older weights sampled."""
    token_count = sum(int(row["env_mask"].sum()) for row in rows)
    for row in (row for row in rows if row["advantage"]):
        completion = torch.tensor(row["completion_ids"]).long()
        ids = torch.cat([torch.tensor(row["prompt_ids"]).long(), completion[:-1]])
        logits = policy(ids[None], logits_to_keep=len(completion)).logits[0]
        logprobs = logits.log_softmax(-1).gather(1, completion[:, None])[:, 0]
        is_sampled = torch.tensor(row["env_mask"]) == 1
        ratios = (logprobs - torch.tensor(row["logprobs"]))[is_sampled].exp()
        clipped = ratios.clamp(1 - CLIP, 1 + CLIP)
        gains = torch.minimum(ratios * row["advantage"], clipped * row["advantage"])
        (-gains.sum() / token_count).backward()
    torch.nn.utils.clip_grad_norm_(trained.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def save_checkpoint() -> None:
    """The log says which step is next, so it is saved with the weights, all or nothing."""
    state = {"layers": trained.state_dict(), "optimizer": optimizer.state_dict(), "log": log}
    torch.save(state, checkpoint.with_suffix(".new"))
    checkpoint.with_suffix(".new").replace(checkpoint)


def publish() -> None:
    """Write the log, and load the weights into the engine while its running calls wait."""
    folder, version = args.out.resolve() / "weights", f"{args.run}-{len(log)}"
    policy.save_pretrained(folder)
    (args.out / "log.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in log))
    client.pause(drain=False)
    engine.post("/pause_generation", json={"mode": "retract"}).raise_for_status()
    update = {"model_path": str(folder), "weight_version": version}
    engine.post("/update_weights_from_disk", json=update).raise_for_status()
    engine.post("/continue_generation", json={}).raise_for_status()
    client.resume(version)


client = tokentape.Client(args.url)
engine_key = {"authorization": f"Bearer {os.environ.get('SGLANG_ADMIN_KEY', 'unused')}"}
engine = httpx.Client(base_url=args.engine, headers=engine_key, timeout=600)
policy = AutoModelForCausalLM.from_pretrained(args.weights, dtype=torch.float32)
policy.requires_grad_(False)
trained = policy.model.layers[-TRAINED_LAYERS:].requires_grad_(True)
optimizer = torch.optim.Adam(trained.parameters(), lr=LEARNING_RATE)

checkpoint, log = args.out / "checkpoint.pt", []
if checkpoint.exists():
    state = torch.load(checkpoint)
    trained.load_state_dict(state["layers"])
    optimizer.load_state_dict(state["optimizer"])
    log = state["log"]
publish()

finished_earlier = Counter(t.group for t in client.trajectories(run=args.run, finished=True))
agents = ThreadPoolExecutor(GROUPS * GROUP_SIZE)
for step in range(len(log) + STEPS_AHEAD):
    start_groups(step)

for step in range(len(log), args.steps):
    # After a crash, the same name gives the same groups again.
    name = f"{args.run}-{step}"
    batch = client.batch(name, run=args.run, groups=GROUPS, format="trl-grpo", wait=600)
    groups = [group["id"] for group in batch.groups]
    rewards = [reward for group in batch.groups for reward in group["rewards"]]
    entry = {"batch": name, "reward": sum(rewards) / len(rewards), "groups": groups}
    entry["left_out"] = dict(batch.left_out)
    print(json.dumps(entry), flush=True)

    if args.shuffle:
        shuffle_rewards(batch.rows)
    train(batch.rows)
    start_groups(step + STEPS_AHEAD)  # They run through the update and the next step.
    log.append(entry)
    save_checkpoint()
    publish()
