import threading

import pytest

from tests.support import toy
from tests.support.toy import user
from tokentape.proxy import downstream

REQUESTS = {
    "/v1/messages": {"messages": [user("Go")], "max_tokens": 9},
    "/v1/responses": {"input": "Go"},
}
EVENTS = {
    "/v1/messages": ("ping", "message_stop", "error"),
    "/v1/responses": ("response.in_progress", "response.completed", "response.failed"),
}


@pytest.mark.parametrize("path", REQUESTS)
@pytest.mark.parametrize("fails", [False, True])
def test_a_prefill_that_holds_back_the_headers_is_bridged(tape, upstream, monkeypatch, path, fails):
    heard, names = threading.Event(), []
    keep_alive, success, failure = EVENTS[path]

    def answer(seen, reply):
        heard.wait(60)
        reply.send({"error": "Too long"}, 400) if fails else toy.answering()(seen, reply)

    monkeypatch.setattr(downstream, "KEEP_ALIVE_SECONDS", 0.02)
    upstream.answer = answer
    with tape.stream(
        "POST", path, json=REQUESTS[path] | {"model": "m", "stream": True}
    ) as response:
        for line in response.iter_lines():
            names += [line[7:]] if line.startswith("event: ") else []
            if names.count(keep_alive) >= 3:
                heard.set()

    assert names.count(keep_alive) >= 3
    assert names[-1] == (failure if fails else success)
    assert tape.exchanges(response)[0]["status"] == ("error" if fails else "complete")
