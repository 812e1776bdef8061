"""SIGTERM, with calls that cannot finish."""

import json
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from tests.support import toy
from tests.support.servers import as_process, wait_until
from tests.support.toy import user

HELLO = [user("Hello")]
REQUESTS = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/messages": {"messages": HELLO, "max_tokens": 9},
    "/v1/responses": {"input": "Hello"},
}
KINDS = [(path, stream) for path in REQUESTS for stream in (False, True)]


def call_each_way(tape, threads):
    bodies = [REQUESTS[path] | {"model": "policy", "stream": stream} for path, stream in KINDS]
    return [
        threads.submit(tape.post, f"/t/{n}{KINDS[n][0]}", json=body)
        for n, body in enumerate(bodies)
    ]


def endless(seen, reply):
    if seen.json.get("stream"):
        reply.begin()
        reply.event(toy.chunk(content="Hi"))
    reply.sees_hang_up(90)


def error_in(reply):
    """Return the name of the last event, or the status, and the error's message."""
    if reply.status_code != 200:
        assert ("type" in reply.json()) == reply.url.path.endswith("/messages")
        return reply.status_code, reply.json()["error"]["message"]
    *name, data = reply.text.removesuffix("data: [DONE]\n\n").split("\n\n")[-2].splitlines()
    event = json.loads(data.removeprefix("data: "))
    return "".join(name), event.get("response", event)["error"]["message"]


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.long)])
def test_calls_in_a_pause_are_refused_at_once(upstream, tmp_path, workers):
    options = [f"--upstream={upstream.url}", f"--data-dir={tmp_path}", f"--workers={workers}"]
    with (
        as_process(tmp_path / "log", *options, "--no-worker", "--drain-seconds=900") as tape,
        ThreadPoolExecutor(len(KINDS)) as threads,
    ):
        wait_until(lambda: len(tape.api("/control")["replicas"]) == workers)
        tape.post("/api/v1/pause").raise_for_status()
        calls = call_each_way(tape, threads)
        with pytest.raises(TimeoutError):
            calls[-1].result(0.5)
        tape.process.terminate()

        errors = {error_in(call.result(60)) for call in calls}
        assert errors == {(503, "Tokentape is shutting down. Try again.")}
        assert tape.process.wait() == 0
    assert "Traceback" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize("is_locked", [False, pytest.param(True, marks=pytest.mark.long)])
def test_calls_that_outlast_the_drain_are_answered_and_stored(
    upstream, start_tape, tmp_path, is_locked
):
    upstream.answer = endless
    options = [f"--upstream={upstream.url}", f"--data-dir={tmp_path}", "--no-worker"]
    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(len(KINDS) + 1))
        tape = stack.enter_context(as_process(tmp_path / "log", *options, "--drain-seconds=0"))
        if is_locked:
            holder = stack.enter_context(closing(sqlite3.connect(tmp_path / "tokentape.db")))
            holder.execute("BEGIN IMMEDIATE")
        unsent = []
        for start in (b"POST /v1/messages", b"PATCH /api/v1/trajectories/a"):
            address = ("127.0.0.1", tape.base_url.port)
            unsent.append(stack.enter_context(socket.create_connection(address, timeout=60)))
            unsent[-1].sendall(start + b" HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n")
        write = threads.submit(tape.put, "/api/v1/weight-version", json={"weight_version": "2"})
        calls = call_each_way(tape, threads)
        wait_until(lambda: len(upstream.seen) == len(KINDS))
        tape.process.terminate()

        names, messages = zip(*(error_in(call.result(60)) for call in calls), strict=True)
        assert names == (503, "", 503, "event: error", 503, "event: response.failed")
        assert all("shutting down" in message for message in messages)
        assert [client.recv(12) for client in unsent] == [b"HTTP/1.1 503"] * 2
        assert write.result().status_code in ((503,) if is_locked else (200, 503))
        assert tape.process.wait() == 0
    assert "Traceback" not in (tmp_path / "log").read_text()
    again = start_tape(upstream=upstream.url, data_dir=tmp_path)
    assert again.api("/stats")["exchanges_by_status"] == {"error": len(KINDS)}
