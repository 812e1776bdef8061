"""Events of one shape go from socket to socket without waking a task, and nothing else changes."""

import json
import select
import socket
import threading

import pytest

from tests.support import toy
from tests.support.servers import wait_until
from tests.support.toy import user
from tokentape.model import jsonio
from tokentape.proxy import downstream

WORDS = [f"w{number} " for number in range(30)]
REQUEST = {"model": "policy", "messages": [user("Go")], "stream": True, "max_tokens": 99}


@pytest.fixture
def writes(monkeypatch):
    """What went to agents through ASGI."""
    seen, write = [], downstream.Downstream.write

    async def noting(self, data, **options):
        seen.append(data)
        await write(self, data, **options)

    monkeypatch.setattr(downstream.Downstream, "write", noting)
    return seen


def in_lockstep(tape, upstream, path):
    """The engine writes each word once the agent has the one before. Return the agent's lines."""
    arrived = threading.Semaphore(0)

    def answer(_, reply):
        reply.begin()
        for word in WORDS:
            reply.event(jsonio.dumps(toy.chunk(content=word)))
            assert arrived.acquire(timeout=60)
        reply.event(toy.chunk("stop"))
        reply.event(b"[DONE]")
        reply.end()

    upstream.answer, lines = answer, []
    with tape.stream("POST", path, json=REQUEST) as response:
        for line in response.iter_lines():
            if said := [word for word in WORDS if f'"{word}"' in line]:
                lines += said
                arrived.release()
    return lines


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
@pytest.mark.parametrize("is_uvicorn", [True, False])
def test_the_agent_and_the_store_get_every_word_in_order(
    tape, upstream, writes, monkeypatch, path, is_uvicorn
):
    if not is_uvicorn:
        monkeypatch.setattr(downstream, "RequestResponseCycle", type("Another", (), {}))

    assert in_lockstep(tape, upstream, path) == WORDS

    assert "".join(WORDS) in json.dumps(tape.only_exchange()["response"])
    through_asgi = sum(f'"{word}"'.encode() in data for word in WORDS for data in writes)
    assert through_asgi < len(WORDS) / 2 if is_uvicorn else through_asgi == len(WORDS)


def test_an_agent_that_does_not_read_holds_the_engine_back(tape, upstream):
    held_up, sent = threading.Event(), []
    event = jsonio.dumps(toy.chunk(content="x" * 2000))

    def flood(_, reply):
        reply.begin()
        while len(sent) < 100_000:
            if not select.select([], [reply.connection], [], 1)[1]:
                held_up.set()
            reply.event(event)
            sent.append(True)

    upstream.answer, body = flood, json.dumps(REQUEST)
    head = "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length:"
    with socket.create_connection((tape.base_url.host, tape.base_url.port)) as client:
        client.sendall(f"{head} {len(body)}\r\n\r\n{body}".encode())
        assert held_up.wait(60)

    wait_until(tape.trajectories)
    assert len(sent) < 50_000  # What the sockets' buffers hold, and no more.
