"""A shortened run of docs/learning.md, in which the trainer is killed."""

import json
import os
import signal
import subprocess
from statistics import mean

import httpx
import numpy as np
import pytest

import tokentape
from tests.support import ROOT
from tests.support.lab import HOME, forward_pass, lab
from tests.support.servers import as_process

pytestmark = pytest.mark.live

STEPS, KILLED_AT, GROUPS, GROUP_SIZE = 10, 3, 4, 8
PORT, KEY, WEIGHTS = "--port=18117", "lab", HOME / "models" / "smollm2"


@pytest.fixture
def engine():
    """One of its own, since the weights change."""
    yield lab.__wrapped__("up", "sglang", "--model=smollm2", PORT, "--", "--admin-api-key", KEY)
    lab.__wrapped__("down", PORT)


@pytest.fixture
def client(engine, tmp_path):
    options = [
        "--token-route",
        "--preserve-history",
        f"--tokenizer={WEIGHTS}",
        "--pin=temperature=1",
    ]
    places = [f"--upstream={engine}", f"--data-dir={tmp_path}/data"]
    with (
        as_process(tmp_path / "serve.log", *places, *options) as tape,
        tokentape.Client(tape.url) as client,
    ):
        yield client


@pytest.fixture
def start_trainer(engine, client, tmp_path):
    command = [lab("trainers"), ROOT / "examples" / "online_grpo.py", WEIGHTS]
    command += [tmp_path / "out", "--run=r", f"--steps={STEPS}"]
    command += [f"--url={client.url}", f"--engine={engine}"]
    environ = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    environ["SGLANG_ADMIN_KEY"] = KEY
    started = []

    def start():
        started.append(subprocess.Popen(command, env=environ, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for trainer in started:
        with trainer:
            trainer.kill()


def test_a_model_learns_and_a_killed_trainer_takes_each_group_once(client, start_trainer, tmp_path):
    first = start_trainer()
    before = [json.loads(first.stdout.readline()) for _ in range(KILLED_AT + 1)]
    first.kill()  # It has taken a batch, and has not saved the step.
    assert first.wait() == -signal.SIGKILL

    second = start_trainer()
    after = [json.loads(line) for line in second.stdout]
    assert second.wait() == 0

    log = [json.loads(line) for line in (tmp_path / "out" / "log.jsonl").read_text().splitlines()]
    print([entry["reward"] for entry in log])
    assert before == log[: KILLED_AT + 1]
    assert after == log[KILLED_AT:]
    taken = [(b["name"], [group["id"] for group in b["groups"]]) for b in client.batches(run="r")]
    assert taken == [(entry["batch"], entry["groups"]) for entry in log]
    trained = sorted(group for entry in log for group in entry["groups"])
    assert trained == sorted(group.id for group in client.groups(run="r"))
    assert len(trained) == STEPS * GROUPS

    rows = [row for name, _ in taken for row in client.batch(name, format="trl-grpo").rows]
    finished = {info.id for info in client.trajectories(finished=True)}
    assert {row["trajectory_id"] for row in rows} == finished
    assert len(finished) == STEPS * GROUPS * GROUP_SIZE
    assert len({row["id"] for row in rows}) == len(rows)
    assert list(client.trajectories(finished=False)), "the kill cut no rollout off"
    assert any(len(row["weight_versions"]) > 1 for row in rows), "no rollout spanned an update"

    rewards = [entry["reward"] for entry in log]
    assert mean(rewards[-3:]) > mean(rewards[:3]) + 0.2

    # The engine now samples from the weights that the trainer saved last.
    rollout = client.rollout(run="probe")
    ask = {"model": "policy", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    httpx.post(f"{rollout.base_url}/chat/completions", json=ask, timeout=600).raise_for_status()
    (record,) = client.records(rollout.id)
    (scores,) = forward_pass(tmp_path / "out" / "weights", [record.token_ids.tolist()])
    is_sampled = record.loss_mask == 1
    expected = np.array(scores, float)[is_sampled]
    assert record.logprobs[is_sampled] == pytest.approx(expected, abs=1e-3)
