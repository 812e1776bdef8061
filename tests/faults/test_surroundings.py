"""The disk, the engine or an agent fails, and the proxy goes on."""

import json
import select
import socket
import sys
import threading

import httpx
import psutil
import pytest

from tests.support import toy
from tests.support.load import load_engine
from tests.support.servers import wait_until
from tests.support.toy import user


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit a running process")
def test_a_full_disk_costs_no_call_and_every_loss_is_marked(serve, postgres, tmp_path):
    large = [user("x" * 100_000)]
    with serve(postgres.new_database()) as tape:
        process = psutil.Process(tape.process.pid)
        limits = process.rlimit(psutil.RLIMIT_FSIZE)
        tape.chat(large, "/t/before")

        # The kernel then takes part of a write and refuses the rest, as it does on a full disk.
        process.rlimit(psutil.RLIMIT_FSIZE, (50_000, limits[1]))
        served = [tape.chat(large, "/t/during", stream=stream) for stream in (False, True)]
        readiness = tape.get("/readyz").status_code
        process.rlimit(psutil.RLIMIT_FSIZE, limits)
        tape.chat(large, "/t/after")

        assert all("OK." in response.text for response in served)
        assert (readiness, tape.get("/readyz").status_code) == (503, 200)
        assert {t["id"]: (t["exchange_count"], t["has_gap"]) for t in tape.trajectories()} == {
            "before": (1, False),
            "during": (0, True),
            "after": (1, False),
        }
    assert "'during' was not captured" in (tmp_path / "proxy.log").read_text()


def test_an_engine_killed_in_mid_stream_leaves_one_call_that_is_not_trained_on(
    start_tape, postgres
):
    body = {"messages": [user("pace_ms=20")], "stream": True, "max_tokens": 5000}
    with load_engine() as (url, engine):
        tape = start_tape(upstream=url, db=postgres.new_database())
        with tape.stream("POST", "/t/a/v1/chat/completions", json=body) as reply:
            lines = reply.iter_lines()
            for _ in range(10):
                next(lines)
            engine.kill()
            with pytest.raises(httpx.RemoteProtocolError):
                list(lines)

    (exchange,) = tape.exchanges("a")
    assert exchange["status"] == "error"
    assert len(exchange["generations"][0]["token_ids"]) >= 4
    assert tape.records("a") == []


def test_a_client_that_never_reads_holds_up_only_its_own_stream(upstream, start_tape, postgres):
    tape = start_tape(upstream=upstream.url, db=postgres.new_database())
    held_up, sent = threading.Event(), []

    def flood(_, reply):
        reply.begin()
        while sum(sent) < 200_000_000:
            if not select.select([], [reply.connection], [], 1)[1]:
                held_up.set()
            reply.event({"choices": [{"index": 0, "delta": {"content": "x" * 10_000}}]})
            sent.append(10_000)

    upstream.answer = flood
    body = json.dumps({"model": "policy", "messages": [user("Go")], "stream": True})
    head = "POST /t/deaf/v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length:"
    with socket.create_connection((tape.base_url.host, tape.base_url.port)) as client:
        client.sendall(f"{head} {len(body)}\r\n\r\n{body}".encode())
        assert held_up.wait(60)
        upstream.answer = toy.answering()
        assert "OK." in tape.chat([user("Go")], "/t/other").text

    wait_until(lambda: len(tape.trajectories()) == 2)
    assert [exchange["status"] for exchange in tape.exchanges("deaf")] == ["disconnected"]
    assert sum(sent) < 100_000_000  # What the sockets' buffers hold, and no more.
