import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import psutil
import pytest

from tests.support import toy, toy_tokenizer
from tests.support.postgres import free_port
from tests.support.servers import Tape, as_process, wait_until
from tests.support.toy import user
from tokentape.capture_store import queries
from tokentape.capture_store.database import Database
from tokentape.capture_store.ingest.journal import Journal
from tokentape.capture_store.ingest.recorder import Recorder

HELLO = [user("Hello")]


def fill_journal(tape):
    """Make calls until the journal is full, and return the last one's response."""
    for number in range(20):
        response = tape.chat([user(random.Random(number).randbytes(20_000).hex())], "/t/a")
        if tape.get("/readyz").status_code == 503:
            return response
    raise AssertionError("the journal never filled up")


def no_database():
    return f"postgresql://nobody@127.0.0.1:{free_port()}/none"


def test_with_a_full_journal_calls_are_served_and_the_loss_is_loud(upstream, start_tape, caplog):
    tape = start_tape(upstream=upstream.url, db=no_database(), max_journal_mb=1)

    assert fill_journal(tape).status_code == 200
    assert "journal is full" in caplog.text
    assert "tokentape_lost_calls_total 1.0" in tape.get("/metrics").text


@pytest.mark.parametrize("stream", [False, True])
def test_require_capture_withholds_a_reply_that_was_not_journaled(upstream, start_tape, stream):
    tape = start_tape(
        upstream=upstream.url, db=no_database(), max_journal_mb=1, require_capture=True
    )

    response = tape.chat([user("x" * 300_000)], stream=stream)

    assert "capture_unavailable" in response.text
    assert '"stop"' not in response.text


def test_require_capture_refuses_until_the_journal_can_be_written(upstream, start_tape, tmp_path):
    blocker = tmp_path / "data" / "journal"
    blocker.parent.mkdir()
    blocker.write_text("a file where the folder should be")
    tape = start_tape(upstream=upstream.url, require_capture=True)

    assert (tape.chat(HELLO).status_code, upstream.seen) == (503, [])
    blocker.unlink()
    wait_until(lambda: tape.get("/readyz").is_success)
    assert len(tape.exchanges(tape.chat(HELLO))) == 1


def test_a_gap_is_remembered_across_kill_9_with_the_database_away(upstream, tmp_path):
    options = [f"--upstream={upstream.url}", f"--db={no_database()}", f"--data-dir={tmp_path}"]
    with as_process(tmp_path / "log", *options, "--max-journal-mb=1", "--no-worker") as tape:
        fill_journal(tape)
        tape.process.kill()

    with closing(Database(tmp_path / "later.db")) as database:
        Recorder(Journal(tmp_path / "journal"), database).sync()
        with database.reading() as connection:
            assert queries.get_trajectory(connection, "a").has_gap


def test_sigterm_lets_running_calls_finish_and_the_log_is_json(upstream, tmp_path):
    release = threading.Event()
    upstream.base_model = str(toy_tokenizer.save(tmp_path / "tokenizer"))  # Or it is warned of.
    upstream.answer = toy.answering(lambda _: {"content": str(release.wait(60))})
    options = [f"--upstream={upstream.url}", f"--data-dir={tmp_path}", "--log-format=json"]

    def is_closed():
        try:
            return not httpx.get(f"{tape.url}/healthz", trust_env=False)
        except httpx.TransportError:
            return True

    with as_process(tmp_path / "log", *options) as tape, ThreadPoolExecutor() as threads:
        running = threads.submit(tape.chat, HELLO, stream=True)
        wait_until(lambda: upstream.seen)
        tape.process.terminate()
        wait_until(is_closed)
        release.set()

        assert running.result().text.endswith("data: [DONE]\n\n")
        assert tape.process.wait() == 0
    assert Journal(tmp_path / "journal").paths() == []
    assert {json.loads(line)["level"] for line in (tmp_path / "log").read_text().splitlines()} == {
        "info"
    }


def test_several_processes_share_a_port_a_conversation_and_their_counts(upstream, tmp_path):
    options = [f"--upstream={upstream.url}", f"--data-dir={tmp_path}", "--workers=2", "--no-worker"]
    with as_process(tmp_path / "log", *options) as tape:
        wait_until(lambda: len(tape.api("/control")["replicas"]) == 2)
        messages = []
        for turn in range(12):
            with Tape(tape.url) as connection:
                messages.append(user(str(turn)))
                messages.append(connection.chat(messages).json()["choices"][0]["message"])

        assert [trajectory["exchange_count"] for trajectory in tape.trajectories()] == [12]
        assert 'status="complete"} 12.0' in tape.get("/metrics").text
        children = psutil.Process(tape.process.pid).children()
        tape.process.kill()
        wait_until(lambda: not any(c.is_running() and c.status() != "zombie" for c in children))


def test_the_metrics_cover_the_store(tape):
    tape.chat(HELLO, "/t/a")
    tape.chat(HELLO, "/t/a")
    tape.records("a")

    lines = tape.get("/metrics").text.splitlines()

    assert {
        'tokentape_splits{kind="retry"} 1.0',
        "tokentape_added_latency_seconds_count 2.0",
        "tokentape_attribution_rate 0.0",
        "tokentape_journal_backlog_bytes 0.0",
        "tokentape_worker_lag_seconds 0.0",
    } <= set(lines)


@pytest.mark.parametrize(
    ("path", "asked", "last"),
    [
        ("messages", {"messages": [user("x" * 300_000)], "max_tokens": 9}, "error"),
        ("responses", {"input": "x" * 300_000}, "response.failed"),
    ],
    ids=["messages", "responses"],
)
def test_require_capture_fails_a_translated_stream_too(upstream, start_tape, path, asked, last):
    tape = start_tape(
        upstream=upstream.url, db=no_database(), max_journal_mb=1, require_capture=True
    )

    text = tape.post(f"/v1/{path}", json=asked | {"model": "m", "stream": True}).text

    assert text.rpartition("event: ")[2].startswith(last)
    assert "--require-capture" in text
    assert "output_item.done" not in text
