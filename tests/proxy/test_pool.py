from contextlib import ExitStack

import pytest

from tests.support import toy
from tests.support.postgres import free_port
from tests.support.servers import wait_until
from tests.support.toy import user
from tests.support.upstream import Upstream
from tokentape.proxy.upstreams import pool

HELLO = [user("Hello")]


@pytest.fixture
def start_engine():
    def start(name, **options):
        answer = toy.answering(lambda _: {"content": name})
        return stack.enter_context(Upstream(answer=answer, **options))

    with ExitStack() as stack:
        yield start


def served_by(tape, trajectory, **fields):
    return tape.chat(HELLO, f"/t/{trajectory}", **fields).json()["choices"][0]["message"]["content"]


def test_a_trajectory_stays_on_its_engine_on_every_replica(start_engine, start_tape, tmp_path):
    urls = [start_engine(name).url for name in "ab"]
    one, other = start_tape(upstream=urls), start_tape(upstream=urls[::-1], data_dir=tmp_path / "2")

    homes = [{served_by(tape, n) for tape in (one, other, one)} for n in range(24)]

    assert {frozenset(home) for home in homes} == {frozenset("a"), frozenset("b")}


def test_calls_go_to_an_engine_that_has_the_model(start_engine, start_tape):
    tape = start_tape(upstream=[start_engine("a").url, start_engine("b", model="judge").url])

    assert {served_by(tape, n, model="judge") for n in range(8)} == {"b"}
    assert {served_by(tape, n) for n in range(8)} == {"a"}
    assert [card["id"] for card in tape.get("/v1/models").json()["data"]] == ["policy", "judge"]


def test_an_engine_that_is_down_or_refusing_is_passed_over(start_engine, start_tape):
    refusing = start_engine("b")
    refusing.answer = lambda _, reply: reply.send({}, 503)
    tape = start_tape(
        upstream=[f"http://127.0.0.1:{free_port()}", refusing.url, start_engine("a").url]
    )

    assert {served_by(tape, n) for n in range(24)} == {"a"}
    assert tape.api("/stats")["exchanges_by_status"] == {"complete": 24}


def test_a_reply_that_has_begun_is_never_asked_of_another_engine(start_engine, start_tape):
    def answer(seen, reply):
        reply.begin()
        reply.event(toy.chunks(toy.completion(seen.json, {"content": "Hi"}))[1])
        reply.hang_up()

    engines = [start_engine(name) for name in "ab"]
    for engine in engines:
        engine.answer = answer
    tape = start_tape(upstream=[engine.url for engine in engines])

    with pytest.raises(Exception, match="incomplete chunked read"):
        tape.chat(HELLO, stream=True)

    assert sum(len(engine.seen) for engine in engines) == 1


@pytest.mark.parametrize(
    "answer",
    [lambda _, reply: reply.hang_up(), lambda _, reply: reply.send({}, 502)],
    ids=["dropped", "gateway"],
)
def test_a_call_that_an_engine_may_have_run_goes_to_no_other(start_engine, start_tape, answer):
    engines = [start_engine(name) for name in "ab"]
    tape = start_tape(upstream=[engine.url for engine in engines])
    engines["ab".index(served_by(tape, "t"))].answer = answer

    failed = tape.chat(HELLO, "/t/t")

    assert (failed.status_code, sorted(len(engine.seen) for engine in engines)) == (502, [0, 2])


def test_sglang_is_never_asked_for_the_health_that_costs_a_forward_pass(
    start_engine, start_tape, monkeypatch
):
    monkeypatch.setattr(pool, "_HEALTH_SECONDS", 0.02)
    engines = [start_engine(name, owner="sglang") for name in "ab"]
    for engine in engines:
        engine.health, engine.models_status = 503, 401
        engine.answer = lambda _, reply: reply.send(b"")
    tape = start_tape(upstream=[engine.url for engine in engines])
    wait_until(lambda: all(engine.models_asked > 3 for engine in engines))
    for engine in engines:
        engine.models_status = 200
    wait_until(lambda: all(len(engine.seen) > 3 for engine in engines))

    assert {seen.path for engine in engines for seen in engine.seen} == {"/ping"}
    assert tape.get("/health").status_code == 200
    for engine in engines:
        engine.answer = lambda _, reply: reply.send(b"", 503)
    assert tape.get("/health").status_code == 503


def test_health_checks_notice_an_engine_going_and_coming(start_engine, start_tape, monkeypatch):
    monkeypatch.setattr(pool, "_HEALTH_SECONDS", 0.02)
    engines = [start_engine(name) for name in "ab"]
    tape = start_tape(upstream=[engine.url for engine in engines])

    for status, expected in ((503, [False, True]), (200, [True, True])):
        engines[0].health = status
        wait_until(lambda: [u["healthy"] for u in tape.api("/upstreams")["data"]] == expected)  # noqa: B023


def test_engines_are_added_and_drained_while_serving(start_engine, start_tape):
    first, second = (start_engine(name) for name in "ab")
    tape = start_tape(upstream=first.url)
    before = {served_by(tape, n) for n in range(12)}

    tape.post("/api/v1/upstreams", json={"url": f"{second.url}/v1"}).raise_for_status()
    staying, new = ({served_by(tape, n) for n in names} for names in (range(12), range(12, 40)))
    tape.post("/api/v1/upstreams/drain", json={"url": first.url}).raise_for_status()

    assert (before, staying, new) == ({"a"}, {"a"}, {"a", "b"})
    assert {served_by(tape, n) for n in range(12)} == {"b"}


def test_a_call_counts_as_running_while_the_engine_is_still_silent(upstream, tape):
    def running():
        return tape.api("/upstreams")["data"][0]["in_flight"]

    upstream.answer = toy.answering(lambda _: {"content": str(running())})

    assert served_by(tape, "a") == "1"
    wait_until(lambda: running() == 0)
