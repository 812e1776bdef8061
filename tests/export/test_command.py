import os
import pty
import subprocess
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.draws import A, draw
from tests.support.exports import command, rows_of, runs_in
from tests.support.postgres import free_port
from tests.support.servers import COMMAND, run
from tokentape.cli import export
from tokentape.cli.output import CommandError


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "DIR is empty"),
        (["gs://bucket"], "not gs://"),
        (["s3://"], "names no bucket"),
        (["out", "--daily=02:30"], "--daily needs --cursor"),
        (["out", "--daily=25:00", "--cursor=c"], "a time such as 02:30"),
        (["out", "--format=openai", "--file-type=parquet"], "Use jsonl"),
        (["out", "--format=exchanges", "--max-tokens=9"], "takes no token limit"),
    ],
)
def test_options_that_cannot_work_exit_with_2(sqlite_store, arguments, message):
    with pytest.raises(CommandError, match=message) as refusal:
        sqlite_store.command("export", *arguments)

    assert refusal.value.status == 2


def test_a_database_that_is_down_exits_with_75(tmp_path):
    url = f"postgresql://tests@127.0.0.1:{free_port()}/tests"

    with pytest.raises(CommandError, match="is unavailable") as refusal:
        command("export", tmp_path / "out", f"--db={url}", f"--data-dir={tmp_path}")

    assert refusal.value.status == 75


def test_a_destination_that_fails_exits_with_1_and_loses_nothing(sqlite_store):
    sqlite_store.add("a", draw(*A))
    sqlite_store.out.touch()

    result = run("export", sqlite_store.out, "--cursor=c", *sqlite_store.options)

    assert (result.returncode, result.stdout) == (1, "")
    assert "Not a directory" in result.stderr
    sqlite_store.out.unlink()
    assert len(rows_of(sqlite_store.export("--cursor=c"))) == 1


def test_a_daily_export_shows_progress_on_a_terminal_and_ends_on_sigterm(sqlite_store):
    sqlite_store.add("a", draw(*A))
    sqlite_store.add("b", draw(*A))
    screen, terminal = pty.openpty()
    arguments = ["export", sqlite_store.out, "--cursor=c", "--daily=02:30", *sqlite_store.options]
    streams = {"stdout": subprocess.PIPE, "stderr": terminal, "text": True}

    with subprocess.Popen([*COMMAND, *arguments], env={"TERM": "xterm"}, **streams) as process:
        os.close(terminal)
        printed = [process.stdout.readline() for _ in range(2)]
        process.terminate()
        shown = b""
        with suppress(OSError):  # How a terminal says that its other end is closed.
            while part := os.read(screen, 4096):
                shown += part
    os.close(screen)

    assert printed[0].startswith("Wrote 2 records")
    assert printed[1].endswith(" 02:30 UTC.\n")
    assert b"2/2" in shown
    assert process.returncode == 0


def test_a_daily_export_keeps_its_time_and_retries_a_failure(sqlite_store, monkeypatch):
    start = datetime(2030, 1, 1, 23, 0, tzinfo=UTC)
    exported_at = []

    class Clock(datetime):
        time = start

        @classmethod
        def now(cls, _):
            return cls.time

    def sleep(seconds):
        if len(runs_in(sqlite_store.out)) > len(exported_at):
            exported_at.append(f"{Clock.time:%d %H:%M}")
            sqlite_store.add("a", reward=len(exported_at))
        if len(exported_at) == 3:
            raise KeyboardInterrupt
        if sqlite_store.out.is_file():
            sqlite_store.out.unlink()
        Clock.time += timedelta(seconds=seconds)

    monkeypatch.setattr(export, "datetime", Clock)
    monkeypatch.setattr(export, "sleep", sleep)
    sqlite_store.add("a", draw(*A))
    sqlite_store.out.touch()

    sqlite_store.export("--cursor=c", "--daily=02:30")

    assert exported_at == ["01 23:05", "02 02:30", "03 02:30"]
