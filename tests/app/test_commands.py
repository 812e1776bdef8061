import json
import os
import shutil
import subprocess
import sys

import httpx
import pyarrow.parquet as pq
import pytest

from tests.support import ROOT
from tests.support.draws import A, draw
from tests.support.exports import command
from tests.support.servers import COMMAND, in_thread, run
from tests.support.toy import user
from tokentape.capture_store.encoding.codec import encode_capture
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
    result = subprocess.run(demo, cwd=tmp_path / "site", capture_output=True, text=True)

    assert "This is a recording" in result.stdout, result.stderr
    assert "8 records from 6 trajectories" in result.stdout


def test_a_kept_demo_serves_until_it_is_stopped_and_leaves_nothing(tmp_path):
    command = [sys.executable, "-m", "tokentape", "demo", "--keep", "--port", "0"]
    env = os.environ | {"TMPDIR": str(tmp_path), "COLUMNS": "200"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as demo:
        try:
            url = next(line for line in demo.stdout if "Still serving" in line).split()[-1]
            served = httpx.get(url, timeout=60).json()["data"]
        finally:
            demo.terminate()

    assert (len(served), demo.returncode, list(tmp_path.iterdir())) == (6, 0, [])
