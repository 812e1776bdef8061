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


@pytest.mark.parametrize("status", [401, 429])
def test_a_refused_list_fails_no_call_and_is_asked_for_again(upstream, start_tape, caplog, status):
    upstream.models_status = status
    tape = start_tape(upstream=upstream.url)

    before = tape.chat(HELLO, "/t/before")
    upstream.models_status = 200
    after = tape.chat(HELLO, "/t/after")

    assert (before.status_code, has_ids(tape, after)) == (200, True)
    assert tape.api("/upstreams")["data"][0]["engine"] == "vllm"
    assert caplog.text.count(f"answered HTTP {status} when asked which engine") == 1


@pytest.mark.parametrize("status", [500, 503])
def test_a_failing_list_is_not_taken_for_a_server_without_ids(upstream, start_tape, caplog, status):
    upstream.models_status = status
    tape = start_tape(upstream=upstream.url)

    refused = [tape.chat(HELLO).status_code for _ in range(2)]
    assert (refused, upstream.seen) == ([503, 503], [])
    assert caplog.text.count(f"answered HTTP {status} when asked which engine") == 1
    upstream.models_status = 200

    assert has_ids(tape, tape.chat(HELLO))


def test_the_first_call_after_an_empty_list_has_filled_gets_its_ids(upstream, start_tape, caplog):
    upstream.model = None
    tape = start_tape(upstream=upstream.url)

    assert not has_ids(tape, tape.chat(HELLO, "/t/before"))
    assert "not asked for token ids" in caplog.text
    upstream.model = "policy"

    assert has_ids(tape, tape.chat(HELLO, "/t/after"))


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


NO_LIST = [{"models_status": 500}, {"models_status": 404}, {"model": None}]


@pytest.mark.parametrize("fault", NO_LIST)
@pytest.mark.parametrize(
    ("owner", "routes"),
    [
        ("vllm", {"/version": {"version": "0.35.0"}}),
        ("sglang", {"/get_model_info": {"model_path": "m"}}),
    ],
)
def test_an_engine_without_a_list_is_known_by_its_own_routes(
    upstream, start_tape, fault, owner, routes
):
    vars(upstream).update(fault, owner=owner, routes=routes)
    tape = start_tape(upstream=upstream.url)

    assert has_ids(tape, tape.chat(HELLO))


@pytest.mark.parametrize("fault", NO_LIST)
def test_a_known_engine_stays_known_when_its_list_fails(upstream, start_tape, monkeypatch, fault):
    monkeypatch.setattr("tokentape.proxy.upstreams.discovery._REDISCOVER_SECONDS", 0)
    upstream.base_model = "/models/policy"
    tape = start_tape(upstream=upstream.url)
    tape.chat(HELLO)
    vars(upstream).update(fault)
    asked = upstream.models_asked

    while upstream.models_asked < asked + 3:
        reply = tape.chat(HELLO)

        assert has_ids(tape, reply)
        assert tape.exchanges(reply)[-1]["base_model"] == "/models/policy"


def test_a_silent_server_is_not_taken_for_one_without_ids(upstream, start_tape, monkeypatch):
    monkeypatch.setattr("tokentape.proxy.upstreams.upstream._PROBE_SECONDS", 0.2)
    upstream.models_ready.clear()
    tape = start_tape(upstream=upstream.url)

    refused = tape.chat(HELLO)
    monkeypatch.undo()
    upstream.models_ready.set()

    assert (refused.status_code, upstream.seen) == (503, [])
    assert "pass --engine" in refused.text
    wait_until(lambda: tape.chat(HELLO).status_code == 200)
    assert has_ids(tape, tape.chat(HELLO, "/t/after"))


def test_a_model_that_the_engine_does_not_list_is_warned_of_once(tape, caplog):
    for model in ("policy", "polcy", "polcy"):
        assert tape.chat(HELLO, model=model).status_code == 200

    assert caplog.text.count("does not list the model") == 1
    assert "'polcy'" in caplog.text
