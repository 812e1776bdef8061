"""Images from an agent, through a real engine's Chat and an export, to a trainer's loss."""

import hashlib
import json
import os
import struct
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest

from tests.live.test_training import OFFLINE
from tests.support import ROOT
from tests.support.exports import command, rows_of, runs_in
from tests.support.lab import HOME, engine_url, lab
from tests.support.pictures import png
from tests.support.screenshots import AGENTS, Chat, assert_reproduced
from tests.support.toy import user

pytestmark = [pytest.mark.live, pytest.mark.timeout(1800)]

QWEN = "tiny-qwen3-vl"
# The first two have one size, so only their pixels tell them apart.
PICTURES = [png(1), png(2), png(3, 96, 160)]
ONE_TILE = {"size": {"longest_edge": 512}, "do_image_splitting": False}


def exported(tmp_path, format):
    options = (f"--format={format}", "--include=images", f"--data-dir={tmp_path}/data")
    command("export", tmp_path / format, *options)
    (run,) = runs_in(tmp_path / format)
    return rows_of(run)


def assert_whole(tape, rows):
    """Every sampled token is trained once, and each rollout's last record has all its pictures."""
    assert [row["attribution_failure"] for row in rows] == [None] * len(rows)
    for name in AGENTS:
        own = [row for row in rows if row["trajectory_id"] == name]
        sampled = [call["generations"][0]["token_ids"] for call in tape.exchanges(name)]
        assert sum(sum(row["loss_mask"]) for row in own) == sum(map(len, sampled))
        assert [image["image"]["bytes"] for image in own[-1]["images"]] == PICTURES


def test_smolvlm_in_each_protocol(start_tape, tmp_path):
    tape = start_tape(upstream=engine_url("smolvlm"))
    words = ["What is the main colour? Answer in one word."] * 3

    for name, agent in AGENTS.items():
        agent("smolvlm", mm_processor_kwargs=ONE_TILE).run(tape, name, PICTURES, words)

    assert_whole(tape, rows := exported(tmp_path, "records"))
    # 64 placeholders, with a tag before them and one at each edge.
    assert {image["end"] - image["start"] for row in rows for image in row["images"]} == {67}
    assert_reproduced("smolvlm", rows)


@pytest.mark.parametrize("engine", ["vllm-vl", "sglang-vl"])
def test_qwen_vl_in_each_protocol_and_in_a_tools_result(engine, start_tape, tmp_path):
    tape = start_tape(upstream=engine_url(engine))

    for name, agent in AGENTS.items():
        agent(QWEN, tools=True).run(tape, name, PICTURES, ["Look. SAY[tool]", "21 C", "SAY[free]"])

    assert_whole(tape, rows := exported(tmp_path, "records"))
    assert all(tape.exchanges(n)[0]["generations"][0]["message"]["tool_calls"] for n in AGENTS)
    sizes = [[image["end"] - image["start"] for image in row["images"]] for row in rows]
    assert sizes == [[8, 8, 15][: len(own)] for own in sizes]
    assert_reproduced(QWEN, rows)


def transparent(picture):
    """Make the colour of a PNG's first pixel transparent."""
    pixels = zlib.decompress(picture[41:-16])
    chunk = b"tRNS" + struct.pack(">HHH", *pixels[1:4])
    framed = struct.pack(">I", 6) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return picture[:33] + framed + picture[33:]


@pytest.mark.parametrize("engine", ["vllm-vl", "sglang-vl"])
def test_the_trainers_read_the_export_and_sft_has_the_engines_loss(engine, start_tape, tmp_path):
    tape = start_tape(upstream=engine_url(engine))
    pictures = [transparent(PICTURES[0]), PICTURES[2]]
    Chat(QWEN).run(tape, "seeing", pictures, ["Look.", "Again."])
    tape.chat([user("No picture.")], "/t/blind", model=QWEN)
    for reward, name in enumerate(("seeing", "blind")):
        tape.label(name, reward=reward, group="g")
    records = exported(tmp_path, "records")
    for format in ("trl-sft", "verl", "slime", "tinker"):
        exported(tmp_path, format)

    script = Path(__file__).parent / "trainers" / "read_images.py"
    environ = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    arguments = [lab("adapters"), script, tmp_path, HOME / "models" / QWEN]
    printed = subprocess.check_output(arguments, cwd=tmp_path, env=environ | OFFLINE, text=True)

    found, sizes = json.loads(printed.splitlines()[-1]), [[128, 64], [96, 160]]
    for format in ("records", "trl-sft", "verl", "slime"):
        assert max(found[format], key=len) == sizes, format
    assert max(found["tinker"], key=len) == [hashlib.sha256(p).hexdigest() for p in pictures]
    trained = [np.array(r["logprobs"])[np.array(r["loss_mask"]) == 1] for r in records]
    print(found["losses"], -np.concatenate(trained).mean())
    assert found["losses"][0] == pytest.approx(-np.concatenate(trained).mean(), abs=1e-3)
    assert found["losses"][1] < found["losses"][0]
    assert "Give both the same processor settings" in found["refusal"]
