"""An engine that keeps its connection open, and says nothing more."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support import toy
from tests.support.servers import wait_until
from tests.support.toy import user
from tokentape.proxy import downstream

HELLO = [user("Hello")]


def test_a_call_without_an_answer_ends_and_is_not_sent_again(upstream, start_tape):
    upstream.answer = lambda _, reply: reply.sees_hang_up()
    tape = start_tape(upstream=upstream.url, engine="vllm", upstream_timeout=0.2)

    reply = tape.chat(HELLO)

    assert (reply.status_code, len(upstream.seen)) == (504, 1)
    assert "sent nothing for 0.2 s (--upstream-timeout)" in reply.json()["error"]["message"]
    assert tape.only_exchange()["status"] == "error"


def test_our_own_pings_do_not_hide_a_silent_engine(upstream, start_tape, monkeypatch):
    def answer(seen, reply):
        reply.begin()
        reply.event(toy.chunk(content="Hi"))
        reply.sees_hang_up()

    monkeypatch.setattr(downstream, "KEEP_ALIVE_SECONDS", 0.01)
    upstream.answer = answer
    tape = start_tape(upstream=upstream.url, upstream_timeout=1)
    request = {"model": "policy", "messages": HELLO, "max_tokens": 9, "stream": True}

    *earlier, last = tape.post("/v1/messages", json=request).text.strip().split("\n\n")

    assert any(event.startswith("event: ping") for event in earlier)
    assert last.startswith("event: error")
    assert "sent nothing for 0.25 s" in last


def test_a_reply_may_take_longer_than_the_timeout_while_it_moves(upstream, start_tape):
    def answer(seen, reply):
        reply.begin()
        for chunk in [*[toy.chunk(content="a")] * 100, toy.chunk("stop"), b"[DONE]"]:
            reply.event(chunk)
            time.sleep(0.012)
        reply.end()

    upstream.answer = answer
    tape = start_tape(upstream=upstream.url, upstream_timeout=1)

    assert tape.chat(HELLO, stream=True).text.endswith("data: [DONE]\n\n")


def test_time_in_a_pause_does_not_count(upstream, start_tape):
    release = threading.Event()
    upstream.answer = toy.answering(lambda _: {"content": str(release.wait(60))})
    tape = start_tape(upstream=upstream.url, upstream_timeout=1)

    with ThreadPoolExecutor() as threads:
        running = threads.submit(tape.chat, HELLO)
        wait_until(lambda: upstream.seen)
        tape.post("/api/v1/pause", json={"drain": False})
        release.wait(1.5)
        release.set()

    assert running.result().status_code == 200


def test_a_pause_does_not_wait_for_ever_for_a_silent_engine(upstream, start_tape):
    upstream.answer = lambda _, reply: reply.sees_hang_up(60)
    tape = start_tape(upstream=upstream.url, upstream_timeout=0.5)

    with ThreadPoolExecutor() as threads:
        running = threads.submit(tape.chat, HELLO)
        wait_until(lambda: upstream.seen)
        assert tape.post("/api/v1/pause", json={"timeout": 30}).status_code == 200

    assert running.result().status_code == 504
