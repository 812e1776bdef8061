import json
import os
import shutil
import subprocess
import sys
from itertools import islice

import httpx
import pyarrow.parquet as pq
import pytest

from tests.support import ROOT
from tests.support.draws import A, draw
from tests.support.exports import command
from tests.support.servers import COMMAND, in_thread, run
from tests.support.stored import encode_capture
from tests.support.toy import user
from tokentape.capture_store.ingest.journal import Journal
from tokentape.model.capture import Capture


def test_export_holds_what_rest_gives_while_the_server_runs(tape, tmp_path):
    tape.chat([user("Go")], "/g/x/t/a", temperature=0.5)
    tape.chat([user("Go")], "/g/x/t/a")
    tape.chat([user("Go")], "/g/y/t/b")
    environ = os.environ | {"TOKENTAPE_DATA_DIR": str(tmp_path / "data"), "TOKENTAPE_GROUP": "x"}

    for kind in ("jsonl", "parquet"):
        result = run("export", tmp_path / kind, "--file-type", kind, env=environ)
        assert "2 records from 1 trajectory" in result.stdout, result.stderr

    expected = tape.records("a")
    (lines,), (table,) = (
        (tmp_path / "jsonl").rglob("*.jsonl"),
        (tmp_path / "parquet").rglob("*.parquet"),
    )
    assert [json.loads(line) for line in lines.read_bytes().splitlines()] == expected
    for row, record in zip(pq.read_table(table).to_pylist(), expected, strict=True):
        assert row.keys() == record.keys()
        for name in ("id", "token_ids", "flags", "loss_mask", "split_reason"):
            assert row[name] == record[name]
        assert row["logprobs"][-4:] == record["logprobs"][-4:]


def test_the_worker_runs_alone_and_a_rebuild_changes_nothing(tape, tmp_path):
    tape.chat([user("Go")], "/t/a")

    once = run("worker", "--once", "--data-dir", tmp_path / "data")
    assert (once.stdout, tape.trajectories()[0]["record_count"]) == (
        "Built 1 record from 1 trajectory.\n",
        1,
    )
    before = tape.records("a")
    rebuilt = run("rebuild", "--data-dir", tmp_path / "data")

    assert (rebuilt.stdout, tape.records("a")) == (once.stdout, before)


def test_a_command_on_another_database_leaves_the_journal_alone(upstream, tmp_path, db_url, caplog):
    folder = f"--data-dir={tmp_path / 'data'}"
    with in_thread(upstream=upstream.url, data_dir=tmp_path / "data"):
        pass
    left_by_a_kill = Journal(tmp_path / "data" / "journal")
    left_by_a_kill.append(encode_capture(Capture(draw(*A, trajectory_id="a"))))
    left_by_a_kill.seal()

    assert json.loads(command("list", "--json", folder, f"--db={db_url}")) == []

    assert "are for tokentape.db, and stay there" in caplog.text
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert [t["id"] for t in json.loads(command("list", "--json", f"--data-dir={moved}"))] == ["a"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["serve", "--upstream", "localhost:8000"], "--upstream: expected an address"),
        (["export", "out"], "no Tokentape data in tokentape-data"),
        (["export", "out", "--since", "noon"], "--since: 'noon' is not an ISO 8601 time"),
        (["migrate", "--db", "oracle://db"], "--db takes postgresql://"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(tmp_path, arguments, cause):
    result = run(*arguments, cwd=tmp_path)

    assert result.returncode != 0
    assert cause in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_the_demo_runs_from_a_built_wheel_outside_the_checkout(tmp_path):
    build = [
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "--target=wheel",
        f"--directory={tmp_path}",
    ]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    # `python -m` looks in the working folder first, so the wheel's files are the ones that run.
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")

    demo = [*COMMAND, "demo", "--data-dir", tmp_path / "data"]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    result = subprocess.run(demo, cwd=tmp_path / "site", capture_output=True, text=True, env=env)

    assert (result.returncode, result.stderr) == (0, "")
    story = [
        *("This is a recording", "a script chose the words", "tool call forecast", "rain, 4 C"),
        *("14 of 89 tokens trained, split at 28", "Split: reasoning dropped"),
        *("[28] │<think>│I│ should", "[28] │<tool_call>", "record 1  53 of 103 tokens trained"),
        *("reasoning  28:36  8 trained", "tool result  57:61\n", "3 records from 2 trajectories"),
    ]
    places = [result.stdout.index(part) for part in story]
    assert places == sorted(places)


def test_a_kept_demo_serves_until_it_is_stopped_and_leaves_nothing(tmp_path):
    command = [sys.executable, "-m", "tokentape", "demo", "--keep", "--port", "0"]
    env = os.environ | {"TMPDIR": str(tmp_path), "COLUMNS": "200"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as demo:
        try:
            *links, url = islice((line.split()[-1] for line in demo.stdout if "/ui/" in line), 3)
            served = httpx.get(url, timeout=60).json()["data"]
            pages = [httpx.get(link, timeout=60).text for link in links]
            (record,) = httpx.get(f"{url}/{served[-1]['id']}/records", timeout=60).json()["data"]
        finally:
            demo.terminate()

    assert (len(served), demo.returncode, list(tmp_path.iterdir())) == (2, 0, [])
    assert ["reasoning dropped" in page for page in pages] == [True, False]
    assert {"reasoning", "tool_call", "tool_result"} <= {span["kind"] for span in record["spans"]}


@pytest.mark.parametrize("installer", ["uv pip install", "-m pip install"])
def test_make_demo_installs_only_what_it_runs_at_the_pinned_versions(tmp_path, installer):
    if installer.startswith("uv"):
        (tmp_path / "uv").touch(0o755)
    command = [shutil.which("make"), "--dry-run", "--always-make", "demo"]

    plan = subprocess.check_output(command, cwd=ROOT, env={"PATH": str(tmp_path)}, text=True)

    (install,) = (line for line in plan.replace("\\\n", "").splitlines() if installer in line)
    assert install.endswith("--constraint constraints.txt --editable .")
    assert ".venv" not in plan
