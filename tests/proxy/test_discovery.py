"""Calls to an engine whose /v1/models fails."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import toy
from tests.support.servers import wait_until
from tests.support.toy import user
from tests.support.upstream import Upstream

HELLO = [user("Hello")]


def has_ids(tape, reply):
    assert reply.json()["choices"][0]["message"]["content"] == "OK."
    (generation,) = tape.exchanges(reply)[-1]["generations"]
    return generation["prompt_token_ids"] == toy.prompt_ids(HELLO)


@pytest.mark.parametrize("status", [401, 429, 500, 503])
def test_a_refused_list_fails_no_call_and_is_asked_for_again(upstream, start_tape, status):
    upstream.models_status = status
    tape = start_tape(upstream=upstream.url)

    before = tape.chat(HELLO, "/t/before")
    upstream.models_status = 200
    after = tape.chat(HELLO, "/t/after")

    assert (before.status_code, has_ids(tape, after)) == (200, True)
    assert tape.api("/upstreams")["data"][0]["engine"] == "vllm"


@pytest.mark.parametrize("fault", [{"models_status": 500}, {"models_status": 404}, {"model": None}])
def test_an_engine_that_is_named_needs_no_list(upstream, start_tape, fault):
    vars(upstream).update(fault)
    tape = start_tape(upstream=upstream.url, engine="vllm")

    assert has_ids(tape, tape.chat(HELLO))


def test_a_call_that_comes_before_the_list_gets_its_ids(upstream, start_tape):
    upstream.models_ready.clear()
    tape = start_tape(upstream=upstream.url)
    wait_until(lambda: upstream.models_asked)

    with ThreadPoolExecutor() as pool:
        call = pool.submit(tape.chat, HELLO)
        with pytest.raises(TimeoutError):
            call.result(0.2)
        upstream.models_ready.set()

    assert has_ids(tape, call.result())


def test_an_engine_without_a_list_does_not_stand_in_for_one_with_the_model(upstream, start_tape):
    with Upstream(answer=toy.answering()) as unlisted:
        unlisted.models_status = 500
        tape = start_tape(upstream=[unlisted.url, upstream.url])

        replies = [tape.chat(HELLO, f"/t/{number}") for number in range(8)]

    assert [has_ids(tape, reply) for reply in replies] == [True] * 8
    assert unlisted.seen == []


def test_the_engines_refusal_of_a_list_reaches_the_agent(upstream, tape):
    upstream.models_status = 503

    refused = tape.get("/v1/models")

    assert (refused.status_code, refused.json()["error"]["message"]) == (503, "No list of models.")
