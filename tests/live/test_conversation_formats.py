"""The formats that hold conversations, in the programs that they are for."""

import json
import math

import pytest

from tests.export.conftest import sqlite_store  # noqa: F401
from tests.live.test_training import HERE, export, script  # noqa: F401
from tests.support.data_sets import ASKED, CALL, TOOLS, delegating, exported, result, said, write
from tests.support.exports import command
from tests.support.lab import lab
from tests.support.toy import tool_call, user

pytestmark = pytest.mark.live

WIND = {"name": "wind", "parameters": {"properties": {"knots": {"type": "integer"}}}}
LOOKING = [said(None, reasoning="Look it up.", tool_calls=[CALL]), result("12:10"), said("Noon.")]
SAILING = [said("", tool_calls=[tool_call("c2", '{"knots": 3}', "wind")])]
OTHER = {"group": "wind", "tools": [{"type": "function", "function": WIND}]}
CHATS = [
    {"group": "tide", "reward": 1, "tools": TOOLS, "messages": [ASKED, *LOOKING]},
    {"group": "tide", "reward": 0, "tools": TOOLS, "messages": [ASKED, said("Never.")]},
    OTHER | {"reward": 1, "messages": [user("Sail?"), *SAILING]},
    OTHER | {"reward": 0, "messages": [user("Sail?"), said("No.", reasoning="Too calm.")]},
]


@pytest.fixture
def train(script, tmp_path):  # noqa: F811
    def run(format):
        command("import", write(tmp_path / "in.jsonl", *CHATS), f"--data-dir={tmp_path}/data")
        export(tmp_path, format)
        printed = script("trainers", HERE / "trainers" / "train_on_chats.py", format, lab("model"))
        found = json.loads(printed.splitlines()[-1])
        print(found)
        return found["texts"], found["losses"]

    return run


def test_dpo_trainer_takes_a_step_on_the_pairs(train):
    (tide, wind), (first, second) = train("dpo")

    assert "The tide in a port" in tide[0] and "knots" not in "".join(tide)
    assert tide[1].startswith("<think>\nLook it up.\n</think>") and "Never." in tide[2]
    assert '{"name": "wind", "arguments": {"knots": 3}}' in wind[1] and "Too calm." in wind[2]
    assert first == pytest.approx(math.log(2), abs=1e-3) and second < first


@pytest.mark.parametrize("format", ["openai", "trl-chat"])
def test_sft_trainer_takes_a_step_on_the_chats_with_their_reasoning(train, format):
    texts, (first, second) = train(format)

    (looking,), _, (sailing,), (calm,) = texts
    assert "<think>\nLook it up.\n</think>" in looking and "<think>\nToo calm.\n</think>" in calm
    assert '"arguments": {"knots": 3}' in sailing and "knots" not in looking
    assert second < first


def test_harbors_models_accept_the_atif_and_what_they_write_reads_back(
    sqlite_store,  # noqa: F811
    script,  # noqa: F811
    tmp_path,
):
    sqlite_store.add("a", *delegating(), reward=1)
    sqlite_store.command("import", write(tmp_path / "in.jsonl", *CHATS))
    rows = exported(sqlite_store, "atif")

    printed = script("harbor", HERE / "trainers" / "read_atif.py", sqlite_store.out)

    assert list(map(json.loads, printed.splitlines())) == rows and len(rows) == 5
    (tmp_path / "harbor.jsonl").write_text(printed)
    assert "8 were there already" in sqlite_store.command("import", tmp_path / "harbor.jsonl")
