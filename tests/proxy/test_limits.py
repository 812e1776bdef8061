"""Requests that would cost the other calls too much."""

import asyncio
import gzip
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.servers import wait_until
from tests.support.toy import user
from tokentape.proxy import app
from tokentape.proxy.admission import limits
from tokentape.proxy.asgi import RefusalError

CHAT = "/v1/chat/completions"
HELLO = [user("Hello")]


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"messages": HELLO, "n": 16_385}, "16,384 choices"),
        (CHAT, {"messages": HELLO, "n": "100000000"}, "16,384 choices"),
        ("/v1/completions", {"prompt": "a", "echo": True, "n": 10**400}, "16,384 choices"),
        ("/v1/completions", {"prompt": "a", "best_of": 1e8}, "16,384 choices"),
        ("/v1/completions", {"prompt": ["a"] * 129, "n": 128}, "16,384 choices"),
        (CHAT, {"messages": HELLO * 20_001}, "`messages` has 20,001 items"),
        ("/v1/messages", {"messages": HELLO * 20_001}, "`messages` has 20,001 items"),
        ("/v1/messages/count_tokens", {"messages": HELLO * 20_001}, "20,001 items"),
        ("/v1/responses", {"input": HELLO * 20_001}, "`input` has 20,001 items"),
    ],
)
def test_too_many_are_refused_in_the_protocols_shape(tape, upstream, path, fields, cause):
    reply = tape.post(path, json={"model": "policy"} | fields)

    assert (reply.status_code, upstream.seen) == (400, [])
    assert cause in reply.json()["error"]["message"]
    assert (reply.json().get("type") == "error") == path.startswith("/v1/messages")


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", {"prompt": ["a"] * 128, "n": 128}),
        ("/v1/completions", {"prompt": [100_000] * 1_000_000}),
        ("/v1/embeddings", {"input": ["a"] * 30_000}),
        (CHAT, {"messages": [user('{"a": ["\\\\", 1]},' * 600_000)]}),
    ],
    ids=["batch", "ids", "embeddings", "json-as-text"],
)
def test_large_requests_of_real_use_reach_the_engine(tape, upstream, path, fields):
    upstream.answer = lambda _, reply: reply.send(b"{}", 418)

    assert tape.post(path, json={"model": "policy"} | fields).status_code == 418


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("item", [b'{"role":"user","content":"a"},', b"[],", b"1,"])
def test_millions_of_tiny_values_are_refused_before_the_parser_sees_them(
    tape, monkeypatch, item, is_packed
):
    monkeypatch.setattr(app, "parse_request", None)
    body = b'{"messages":[%b0]}' % (item * ((6 << 20) // len(item)))
    body, encoding = (gzip.compress(body, 1), "gzip") if is_packed else (body, "identity")

    reply = tape.post(CHAT, content=body, headers={"content-encoding": encoding})

    assert (reply.status_code, reply.json()["error"]["code"]) == (413, "too_many_values")


@settings(max_examples=50)
@given(st.lists(st.text('\\"{[,a'), min_size=1), st.integers(1, 9))
def test_values_are_counted_exactly_wherever_a_slice_ends(texts, slice_bytes):
    def passes(values, objects):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(limits, "_SLICE_BYTES", slice_bytes)
            patch.setattr(limits, "MAX_VALUES", values)
            patch.setattr(limits, "MAX_OBJECTS", objects)
            try:
                asyncio.run(limits._check_values(json.dumps(texts).encode()))
            except RefusalError:
                return False
        return True

    n = len(texts)
    assert (passes(n, n + 1), passes(n - 1, n + 1), passes(n, n)) == (True, False, False)


def test_bodies_count_until_their_calls_end_however_they_end(upstream, start_tape):
    release, large = threading.Event(), [user("a" * 600_000)]
    upstream.answer = lambda _, reply: release.wait(60) and reply.send({})
    tape = start_tape(upstream=upstream.url, max_requests_mb=1)
    body = json.dumps({"messages": large}).encode()

    with ThreadPoolExecutor() as threads:
        running = threads.submit(tape.chat, large)
        wait_until(lambda: upstream.seen)
        refused = [
            tape.chat(large),
            tape.post(CHAT, content=iter([body[:300_000], body[300_000:]])),
            tape.post(CHAT, content=gzip.compress(body), headers={"content-encoding": "gzip"}),
        ]
        release.set()

    assert [reply.status_code for reply in (running.result(), *refused)] == [200, 503, 503, 503]
    assert "--max-requests-mb" in refused[0].json()["error"]["message"]
    assert tape.chat(large, n=10**6).status_code == 400
    assert tape.post(CHAT, content=body, headers={"content-encoding": "gzip"}).status_code == 400
    assert tape.chat([user("a" * ((1 << 20) - 100))]).status_code == 200


@pytest.mark.parametrize("sent", [0, 900_000])
def test_a_body_that_does_not_arrive_is_refused_and_forgotten(
    upstream, start_tape, monkeypatch, sent
):
    tape = start_tape(upstream=upstream.url, max_requests_mb=1)
    monkeypatch.setattr(limits, "MAX_SEND_SECONDS", 0.2)
    head = b"POST /v1/messages HTTP/1.1\r\nhost: localhost\r\ncontent-length: 1000000\r\n\r\n"

    with socket.create_connection(("127.0.0.1", tape.base_url.port), timeout=60) as client:
        client.sendall(head + bytes(sent))
        with client.makefile("rb") as file:
            head, _, body = file.read().partition(b"\r\n\r\n")
    monkeypatch.undo()
    upstream.answer = lambda _, reply: reply.send({})

    assert (head[:12], json.loads(body)["type"]) == (b"HTTP/1.1 408", "error")
    assert tape.chat([user("a" * 900_000)]).status_code == 200
