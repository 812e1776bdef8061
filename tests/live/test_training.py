import json
import os
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from tests.support import week
from tests.support.conversations import says
from tests.support.exports import Store, command, manifest_of
from tests.support.lab import HOME, engine_url, lab
from tests.support.toy import user
from tokentape.capture_store.database import Database

pytestmark = pytest.mark.live

HERE = Path(__file__).parent
EXAMPLES = HERE.parent.parent / "examples"
WEIGHTS = HOME / "models" / "smollm2"
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "disabled",
}


@pytest.fixture
def tape(start_tape):
    return start_tape(upstream=engine_url("smollm2"))


@pytest.fixture
def script(tmp_path):
    """Runs a script in one of the lab's environments, and returns what it prints."""
    environ = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "TOKENTAPE_DATA_DIR": str(tmp_path / "data"),
        "OMP_NUM_THREADS": "1",
    }

    def run(environment, *arguments):
        options = {"cwd": tmp_path, "env": environ | OFFLINE, "text": True}
        return subprocess.check_output([lab(environment), *arguments], **options)

    return run


@pytest.fixture
def records(tape):
    """A group of two rollouts of two turns. Greedy replies spell the same when they are resent."""
    for reward, question in enumerate(["What is 2 + 2?", "Say hello."]):
        messages = []
        for text in (question, "Thanks."):
            messages.append(user(text))
            settings = {"model": "smollm2", "temperature": 0, "max_tokens": 8}
            reply = tape.chat(messages, f"/g/g/t/t{reward}", **settings)
            messages.append(reply.json()["choices"][0]["message"])
        tape.label(reply, reward=reward)
    return [*tape.records("t0"), *tape.records("t1")]


@pytest.fixture
def sqlite_store(tmp_path):
    with closing(Database(url := f"sqlite:///{tmp_path}/data/tokentape.db")) as database:
        yield Store(database, url, tmp_path)


def export(tmp_path, *formats):
    for format in formats:
        command("export", tmp_path / format, f"--format={format}", f"--data-dir={tmp_path}/data")


def on_loss(record, name):
    return [value for value, bit in zip(record[name], record["loss_mask"], strict=True) if bit]


def held(records):
    return [{"tokens": r["token_ids"], "trained": on_loss(r, "token_ids")} for r in records]


def test_a_grpo_step_starts_on_policy_and_raises_its_objective(tape, script):
    printed = script("trainers", EXAMPLES / "grpo_step.py", WEIGHTS, f"--url={tape.url}")

    print(printed)
    tokens, worst = re.search(r"over (\d+) tokens: (\S+)", printed).groups()
    before, after = re.search(r"Objective: (\S+) before, (\S+) after", printed).groups()
    calls = [exchange for t in tape.trajectories() for exchange in tape.exchanges(t)]
    assert len(calls) == 16
    assert int(tokens) == sum(len(call["generations"][0]["token_ids"]) for call in calls)
    assert float(worst) < 1e-3
    assert float(after) > float(before)


def test_sft_trainer_takes_its_loss_on_exactly_the_sampled_tokens(records, script, tmp_path):
    export(tmp_path, "trl-sft")

    printed = script("trainers", EXAMPLES / "sft.py", WEIGHTS, "trl-sft")

    first, second = map(float, printed.rpartition("Losses:")[2].split())
    logprobs = [logprob for record in records for logprob in on_loss(record, "logprobs")]
    print(first, second, -np.mean(logprobs))
    assert first == pytest.approx(-np.mean(logprobs), abs=1e-3)
    assert second < first


def test_sft_trainer_takes_a_cleaned_and_split_export_as_it_is(sqlite_store, script):
    tickets = [week.ticket(n, f"I am u{n}@mail.example, with case {n // 2}.") for n in range(12)]
    for ticket in tickets:
        ticket.messages, ticket.tools = [ticket.messages[1], says(f"Noted, {ticket.name}.")], None
    week.add(sqlite_store, *tickets)
    cleaning = ["--sensitive=redact", "--dedupe", "--eval-fraction=0.5"]
    run = sqlite_store.export(
        "--format=trl-sft", *cleaning, "--retokenize", f"--tokenizer={WEIGHTS}"
    )

    printed = script("trainers", EXAMPLES / "sft.py", WEIGHTS, run)

    print(printed[-200:])
    assert manifest_of(run)["redacted"] == 12 and all(manifest_of(run)["splits"].values())
    losses = list(map(float, printed.rpartition("Losses:")[2].split()))
    assert sum(losses[len(losses) // 2 :]) < sum(losses[: len(losses) // 2])  # Of two epochs.
    assert 0 < float(re.search(r"Held-out loss: (\S+)", printed)[1]) < 20


def test_the_trainers_own_types_hold_the_records_tokens(records, script, tmp_path):
    formats = ["records", "trl-grpo", "verl", "slime", "tinker"]
    export(tmp_path, *formats)

    printed = script("trainers", HERE / "trainers" / "read_tables.py", tmp_path, WEIGHTS)

    found = json.loads(printed.splitlines()[-1])
    for format in formats:
        assert sorted(found[format], key=str) == sorted(held(records), key=str), format


def test_art_derives_the_same_tokens_from_its_export(records, script, tmp_path):
    export(tmp_path, "art")

    printed = script("art", HERE / "trainers" / "read_art.py", "art", WEIGHTS)

    assert json.loads(printed.splitlines()[-1]) == held(records)
