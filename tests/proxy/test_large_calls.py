"""A large call is read off the event loop, and comes out as a small one does."""

import asyncio
import base64
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import toy
from tests.support.servers import wait_until
from tests.support.toy import user
from tokentape.app.worker_process import WorkerProcess
from tokentape.engines.base import Extras
from tokentape.engines.sglang import Sglang
from tokentape.model import jsonio
from tokentape.protocols import sse
from tokentape.protocols.chat import CHAT
from tokentape.proxy import asgi, conclusion, offloading
from tokentape.proxy.admission.routes import Identity
from tokentape.proxy.attempt import Attempt
from tokentape.proxy.call import Call
from tokentape.proxy.relay import Relay
from tokentape.proxy.stream import Stream

REQUESTS = {
    "chat/completions": {"messages": [user("Hello")]},
    "messages": {"messages": [user("Hello")], "max_tokens": 99},
    "responses": {"input": "Hello"},
}
REPLY = {"content": "Looking.", "tool_calls": [toy.tool_call("call_1", '{"far": true}')]}
VARYING = re.compile(r'"(id|item_id|\w+_at|created|response_id|trajectory_id)": ?[^,}]+')


def everything_is_large(monkeypatch, *limits):
    for name in limits:
        monkeypatch.setattr(offloading, name, 1)


def served(tape, path, stream):
    response = tape.post(f"/v1/{path}", json=REQUESTS[path] | {"model": "m", "stream": stream})
    (exchange,) = tape.exchanges(response)
    assert exchange["status"] == "complete"
    return VARYING.sub("", response.text), VARYING.sub("", jsonio.dumps(exchange).decode())


@pytest.fixture
def readers(monkeypatch):
    """The name of each thread in which a reply is read."""
    names, read = [], conclusion.exchange_of

    def noting(*arguments):
        names.append(threading.current_thread().name.partition("_")[0])
        return read(*arguments)

    monkeypatch.setattr(conclusion, "exchange_of", noting)
    return names


@pytest.mark.parametrize("stream", [False, True])
def test_the_agent_and_the_store_get_the_same_wherever_a_reply_is_read(
    upstream, tape, monkeypatch, readers, stream
):
    upstream.answer = toy.answering(lambda _: REPLY)
    on_the_loop = [served(tape, path, stream) for path in REQUESTS]

    for limit in ("THREAD_BYTES", "PROCESS_BYTES"):
        everything_is_large(monkeypatch, limit)
        assert [served(tape, path, stream) for path in REQUESTS] == on_the_loop
    assert readers[3:] == ["large-calls"] * 3 + ["parsing"] * 3


@pytest.mark.worker_process
def test_a_real_child_reads_it_and_a_broken_one_costs_no_call(
    upstream, start_tape, monkeypatch, readers
):
    tape = start_tape(upstream=upstream.url, no_worker=True)
    everything_is_large(monkeypatch, "THREAD_BYTES", "PROCESS_BYTES")

    in_the_child = served(tape, "responses", stream=True)
    assert readers == []
    monkeypatch.setattr(WorkerProcess, "_ask", lambda *_, **__: 1 / 0)
    assert served(tape, "responses", stream=True) == in_the_child
    assert readers == ["large-calls"]


@pytest.fixture
def held(monkeypatch):
    """A large call's reply is read only once the second event is set."""
    begun, may_end, read = threading.Event(), threading.Event(), conclusion.exchange_of

    def waiting(attempt, *arguments):
        if len(attempt.call.body) >= offloading.THREAD_BYTES:
            begun.set()
            assert may_end.wait(60)
        return read(attempt, *arguments)

    monkeypatch.setattr(conclusion, "exchange_of", waiting)
    monkeypatch.setattr(offloading, "THREAD_BYTES", 5000)
    yield begun, may_end
    may_end.set()


def test_other_calls_are_served_meanwhile(tape, held):
    begun, may_end = held
    with ThreadPoolExecutor() as pool:
        large = pool.submit(tape.chat, [user("x" * 5000)])
        assert begun.wait(60)

        assert tape.chat([user("Hello")]).status_code == 200
        assert not large.done()
        may_end.set()
        assert large.result().status_code == 200


def test_a_call_is_kept_if_its_agent_leaves_meanwhile(tape, held):
    begun, may_end = held
    body = jsonio.dumps({"model": "m", "messages": [user("x" * 5000)]})
    head = (
        b"POST /t/a/v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n"
    )
    with socket.create_connection((tape.base_url.host, tape.base_url.port)) as agent:
        agent.sendall(head % len(body) + body)
        assert begun.wait(60)
    # A pause returns only when the relay has let go of the call.
    assert tape.post("/api/v1/pause", json={}).is_success
    may_end.set()

    wait_until(tape.trajectories)
    assert tape.only_exchange()["generations"][0]["token_ids"]


@pytest.mark.parametrize("choices", [1, 2])
def test_a_large_last_event_is_not_parsed_until_the_reply_is_read(monkeypatch, choices):
    monkeypatch.setattr(offloading, "PROCESS_BYTES", 1000)
    request = {"messages": [user("Hello")], "stream": True, "n": choices}
    evidence = Sglang().request_evidence(CHAT.protocol, request, Extras(experts_per_token=2))
    stream = Stream(Attempt(Call(CHAT, Identity(), b"", request), evidence=evidence), 200)
    ends = [{"index": n, "delta": {}, "finish_reason": "stop"} for n in range(choices)]
    experts = base64.b64encode(np.arange(1000, dtype="<i4").tobytes()).decode()
    last = sse.encode(jsonio.dumps({"choices": [], "sglext": {"routed_experts": experts}}))

    assert stream.feed(sse.encode(jsonio.dumps({"choices": ends}))) == b""
    for start in range(0, len(last), 600):
        stream.feed(last[start : start + 600])
    stream.feed(sse.encode(sse.DONE))
    assert not stream.is_done
    received = stream.close()

    assert received.size > len(last)
    assert (outcome := received.outcome()).response["sglext"]["routed_experts"] == experts
    assert received.ending(outcome).endswith(b'"stop"}]}\n\ndata: [DONE]\n\n')


def test_a_reply_that_is_being_stored_is_delivered_though_the_server_stops(tape, monkeypatch):
    read, run, tasks = conclusion.exchange_of, Relay.run, []
    everything_is_large(monkeypatch, "THREAD_BYTES")

    def interrupting(*arguments):
        refusal = asgi.RefusalError(503, "shutting_down", "Stopping.")
        tasks[0].get_loop().call_soon_threadsafe(asgi.interrupt, tasks[0], refusal)
        wait_until(tasks[0].cancelling)
        return read(*arguments)

    monkeypatch.setattr(conclusion, "exchange_of", interrupting)
    monkeypatch.setattr(
        Relay, "run", lambda self: tasks.append(asyncio.current_task()) or run(self)
    )

    assert tape.chat([user("Hello")]).status_code == 200
    assert tape.only_exchange()["status"] == "complete"
