"""Each adapter in as much of its trainer's own loop as runs on a CPU, on a real engine.

What reaches the trainer's loss is compared with the server's records.
"""

import json
import os
import statistics
import subprocess
from ipaddress import ip_address
from pathlib import Path

import pytest

from tests.live.test_training import OFFLINE
from tests.support import ROOT
from tests.support.lab import HOME, engine_url, lab
from tests.support.pictures import image_part, png

pytestmark = [pytest.mark.live, pytest.mark.timeout(900)]

SCRIPTS = Path(__file__).parent / "adapters"
MIXED = [("whole", 1), ("split", 4), ("raise", 9), ("whole", 2)]
PLANS = {
    "lone": [("idle", 9), ("whole", 5), ("raise", 9), ("whole", None)],
    "lost": [("raise", 9), ("idle", 9)] * 2,
    "mixed": MIXED,
}


@pytest.fixture(scope="module")
def moe():
    """An engine and a router of their own, since slime and miles abort all of an engine's calls."""
    up, model = lab.__wrapped__, ("--model", "tiny-qwen3-moe")
    engine = up("up", "sglang", *model, "--port", "18116", "--", "--enable-return-routed-experts")
    behind = ("--worker", "sglang", "--worker-port", "18116")
    router = up("up", "sglang-router", *model, *behind, "--port", "18126")
    yield {"engine": engine, "router": router, "model": str(HOME / "models" / "tiny-qwen3-moe")}
    for port in ("18126", "18116"):
        up("down", "--port", port)


@pytest.fixture(scope="module")
def vision():
    up, engine = lab.__wrapped__, engine_url("sglang-vl")
    behind = ("--worker", "sglang", "--worker-port", "18119")
    router = up("up", "sglang-router", "--model", "tiny-qwen3-vl", *behind, "--port", "18127")
    model = str(HOME / "models" / "tiny-qwen3-vl")
    yield {"engine": engine, "router": router, "model": model, "image": image_part(png(1))}
    up("down", "--port", "18127")


@pytest.fixture
def tape(request, upstream, start_tape, patient_preserving):
    """It begins with an engine that is not the trainer's."""
    more = {"token_route": True, "routed_experts": 2} if "moe" in request.fixturenames else {}
    more |= {"top_logprobs": 8} | (
        {"token_route": True} if "vision" in request.fixturenames else {}
    )
    return start_tape(upstream=upstream.url, preserve_history=True, **more)


@pytest.fixture
def script(tape, tmp_path):
    def run(name, environment="adapters", path=(), **given):
        if "engine" not in given:
            given |= {"engine": engine_url("vllm"), "model": lab("model")}
        environ = OFFLINE | {
            "GIVEN": json.dumps({"url": tape.url, "plans": PLANS} | given),
            "PYTHONPATH": os.pathsep.join(map(str, (ROOT, SCRIPTS, *path))),
            "PATH": os.environ["PATH"],
            "HOME": str(tmp_path),
            "OMP_NUM_THREADS": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then keeps to loopback.
        }
        command = [lab(environment), SCRIPTS / name]
        printed = subprocess.check_output(command, cwd=tmp_path, env=environ, text=True)
        return json.loads(printed.rpartition("\nFOUND ")[2].partition("\n")[0])

    return run


def check(rows, tape, *, version, temperature=0.5, deviation=statistics.stdev, **filters):
    """Exactly the records of groups with two rewards are trained, each under its own baseline."""
    wanted, trajectories = {}, tape.trajectories(**filters)
    for info in (info for info in trajectories if info["reward"] is not None):
        members = (other for other in trajectories if other["group"] == info["group"])
        rewards = [other["reward"] for other in members if other["reward"] is not None]
        for record in tape.records(info) if len(rewards) > 1 else ():
            assert sorted(rewards) == [1, 2, 4]
            advantage = (info["reward"] - statistics.mean(rewards)) / deviation(rewards)
            wanted[tuple(record["token_ids"])] = record, advantage
    trained = [row for row in rows if row["trained"] and row["advantage"]]
    assert wanted and sorted(tuple(row["tokens"]) for row in trained) == sorted(wanted)
    for row in trained:
        record, advantage = wanted[tuple(row["tokens"])]
        assert row["trained"] == [place for place, bit in enumerate(record["loss_mask"]) if bit]
        assert row["logprobs"] == pytest.approx([record["logprobs"][n] for n in row["trained"]])
        assert row["advantage"] == pytest.approx(advantage, abs=1e-3)
        assert row.get("experts") == record["routed_experts"]
        for generation in record["generations"]:
            sampling = generation["sampling"]
            assert (sampling["temperature"], sampling["top_p"]) == (temperature, 1)
            assert {span["version"] for span in generation["weight_versions"] or ()} <= version
    return [record for record, _ in wanted.values()]


def check_split(rows, tape, **expected):
    records = check(rows, tape, **expected)
    assert sorted(record["record_count"] for record in records) == [1, 1, 2, 2]
    assert all(
        record["generations"][0]["weight_versions"] or not expected["version"] for record in records
    )
    return records


def test_trls_grpo_trainer_takes_steps_and_stops_at_a_split(script, tape):
    unsplit = [(action.replace("split", "whole"), reward) for action, reward in MIXED]

    found = script("trl_grpo.py", plans=PLANS | {"mixed": unsplit, "splitting": MIXED})

    records = check(found["rows"], tape, version={"0", "1"}, temperature=1, run="lone+lost+mixed")
    versions = [record["generations"][0]["weight_versions"][0]["version"] for record in records]
    assert sorted(versions) == ["0", "0", "0", "1", "1", "1"]
    assert found["logs"][0]["sampling/sampling_logp_difference/max"] < 1e-3
    assert found["moved"] > 0
    assert all(1e-3 < log["grad_norm"] < float("inf") for log in found["logs"])
    assert "--preserve-history" in found["stop"] and "system_changed" in found["stop"]


def test_trls_rollout_worker_trains_a_split_rollout_whole(script, tape):
    found = script("trl_async.py", row_count=4)

    rows = found["rows"]
    records = check_split(rows, tape, version={"7"}, temperature=1, deviation=statistics.pstdev)
    assert sorted(row["top_token_ids"] for row in rows) == sorted(
        record["top_token_ids"] for record in records
    )


def test_verls_worker_and_trainer_count_a_split_rollout_once(script, tape, moe):
    found = script("verl_worker.py", **moe)

    records = check_split(found["rows"], tape, version={"7"})
    assert all(record["routed_experts"] for record in records)
    assert found["versions"] == [[7, 7]] * len(found["rows"])
    addresses = [ip_address(ip.removeprefix("::ffff:")) for ip in found["listening"]]
    assert addresses and all(address.is_loopback for address in addresses)


@pytest.mark.parametrize("package", ["miles", "slime"])
def test_the_rollout_manager_counts_a_split_rollout_once(package, script, tape, moe):
    path = [os.environ["SLIME_CLONE"]] if "SLIME_CLONE" in os.environ else []
    if package == "slime" and not path:
        pytest.skip("slime is not on PyPI. Set SLIME_CLONE to a clone of it.")

    found = script("slime_rollout.py", path=path, package=package, **moe)

    records = check_split(found["rows"], tape, version={"default"})
    assert all(record["routed_experts"] for record in records)


def test_skyrls_simulated_trainer_counts_a_split_rollout_once(script, tape, upstream):
    upstream.answer = lambda seen, reply: reply.send({})

    found = script("skyrl_sim.py", control=upstream.url)

    assert found["cut"] == [[0, 0, 0], [[0, 0], [0, 0], [0]]]
    for extra in tape.trajectories(run="cut"):
        tape.delete(f"/api/v1/trajectories/{extra['id']}")
    check_split(found["rows"], tape, version={"1"})
    assert found["dropped"] == [8]
    assert [seen.path.partition("?")[0] for seen in upstream.seen] == ["/pause", "/resume"] * 2


@pytest.mark.parametrize("name", ["verl_worker.py", "slime_rollout.py", "skyrl_sim.py"])
def test_a_row_with_an_image_reaches_the_trainer_with_its_pixels(
    name, script, tape, vision, upstream
):
    upstream.answer = lambda seen, reply: reply.send({})

    found = script(name, package="miles", control=upstream.url, **vision)

    for extra in tape.trajectories(run="cut"):
        tape.delete(f"/api/v1/trajectories/{extra['id']}")
    records = check_split(found["rows"], tape, version={"default", "1", "7"})
    pixels = {tuple(row["tokens"]): row["pixels"] for row in found["rows"]}
    for row in (row for row in found["rows"] if name == "skyrl_sim.py"):
        assert row["scored"] == pytest.approx(row["logprobs"], abs=1e-3)
    # The picture has 4 by 8 patches.
    assert sorted((len(r["images"]), pixels[tuple(r["token_ids"])] or []) for r in records) == [
        *[(0, [])] * 2,
        *[(1, [32, [[1, 4, 8]]])] * 2,
    ]


def test_art_gathers_and_tokenizes_a_split_rollout(script, tape):
    found = script("art_gather.py", "art")

    check_split(found["rows"], tape, version={"default"}, deviation=statistics.pstdev)
    assert found["exceptions"] == [3, 4, 1]
