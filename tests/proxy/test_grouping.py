import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import toy
from tests.support.servers import in_thread
from tests.support.toy import tool_call, user
from tokentape.capture_store.ingest.recorder import Recorder

FIRST = [user("Go")]
SECOND = [*FIRST, {"role": "assistant", "content": "OK."}, user("On")]


def trajectory_of(response):
    return response.headers["x-trajectory-id"]


def test_the_base_url_outranks_headers(tape):
    headers = {"x-trajectory-id": "h", "x-trajectory-group": "hg", "x-trajectory-run": "hr"}

    tape.chat(FIRST, "/r/step%201/g/HumanEval%2F0/t/caf%C3%A9", headers)
    tape.chat(FIRST, headers=headers)

    found = tape.trajectories()
    assert [(t["id"], t["group"], t["run"]) for t in found] == [
        ("café", "HumanEval/0", "step 1"),
        ("h", "hg", "hr"),
    ]
    assert [tape.exchanges(t)[0]["grouped_by"] for t in found] == ["url", "header"]


@pytest.mark.parametrize("name", ["a%00b", "a%2Fb", "%FF", "x" * 257, ""])
def test_a_name_that_cannot_be_used_is_refused_with_the_cause(tape, name):
    response = tape.chat(FIRST, f"/t/{name}")

    assert response.status_code == 400
    assert "trajectory name" in response.json()["error"]["message"]


def test_a_reply_joins_calls_but_an_equal_prompt_does_not(tape):
    first, again = tape.chat(FIRST), tape.chat(FIRST)
    second = tape.chat(SECOND)

    assert trajectory_of(first) != trajectory_of(again) == trajectory_of(second)
    assert [(e["grouped_by"], e["grouping_tie"]) for e in tape.exchanges(second)] == [
        ("new", False),
        ("reply", True),
    ]


def test_calls_never_join_across_api_keys(tape):
    tape.chat(FIRST, headers={"authorization": "Bearer one"})
    tape.chat(SECOND, headers={"authorization": "Bearer two"})

    assert len(tape.trajectories()) == 2


def test_a_tool_call_id_joins_calls_whatever_else_the_agent_rewrote(tape, upstream):
    call_id = f"call_{uuid.uuid4().hex}"
    upstream.answer = toy.answering(lambda _: {"tool_calls": [tool_call(call_id, '{"a":1}')]})
    echo = {"role": "assistant", "content": "Edited", "tool_calls": [tool_call(call_id, "{}")]}

    tape.chat(FIRST)
    tape.chat([user("A summary"), echo, {"role": "tool", "content": "1"}])

    assert [trajectory["exchange_count"] for trajectory in tape.trajectories()] == [2]


def test_rollouts_that_differ_only_in_reasoning_are_not_crossed(tape, upstream):
    thoughts = iter("abcd")
    upstream.answer = toy.answering(lambda _: {"content": "OK.", "reasoning": next(thoughts)})
    first, _ = tape.chat(FIRST), tape.chat(FIRST)

    second = tape.chat([*FIRST, first.json()["choices"][0]["message"], user("On")])

    assert trajectory_of(second) == trajectory_of(first)


def looking(_):
    return {"content": "I will look.", "tool_calls": [tool_call(f"call_{uuid.uuid4().hex}")]}


def after(response):
    return [*FIRST, response.json()["choices"][0]["message"], {"role": "tool", "content": "1"}]


def test_a_replica_takes_no_other_rollout_for_one_whose_start_it_missed(
    upstream, start_tape, db_url, tmp_path, monkeypatch
):
    upstream.answer = toy.answering(looking)
    one, other = (start_tape(upstream=upstream.url, db=db_url, data_dir=tmp_path / n) for n in "12")
    stranger, late, record = other.chat(FIRST), [], Recorder.record
    with monkeypatch.context() as slow_journal:
        slow_journal.setattr(Recorder, "record", lambda *call: not late.append(call))
        first = one.chat(FIRST)
    second = other.chat(after(first))
    other.trajectories()
    record(*late[0])

    assert other.label(second, reward=1)["id"] == trajectory_of(first)
    assert [len(other.exchanges(response)) for response in (first, stranger)] == [2, 1]
    assert len(other.trajectories()) == 2


def test_rollouts_whose_agent_rewrites_call_ids_stay_whole_and_apart(tape, upstream):
    upstream.answer = toy.answering(looking)
    for messages in [after(tape.chat(FIRST)) for _ in range(3)]:
        messages[1]["tool_calls"][0]["id"] = f"own_{uuid.uuid4().hex}"
        assert len(tape.exchanges(tape.chat(messages))) == 2

    assert [trajectory["exchange_count"] for trajectory in tape.trajectories()] == [2, 2, 2]


def test_a_retry_after_a_failure_stays_with_its_rollout(tape, upstream):
    tape.chat(FIRST), tape.chat(FIRST)
    working, upstream.answer = upstream.answer, lambda _, reply: reply.send({}, 500)
    failed = tape.chat(SECOND)
    upstream.answer = working

    assert trajectory_of(tape.chat(SECOND)) == trajectory_of(failed)
    assert sorted(trajectory["exchange_count"] for trajectory in tape.trajectories()) == [1, 3]


def test_a_conversation_stays_whole_across_a_restart(upstream, tmp_path, db_url):
    settings = {"upstream": upstream.url, "data_dir": tmp_path, "db": db_url}
    with in_thread(inline=True, **settings) as tape:
        first = tape.chat(FIRST)
    with in_thread(inline=True, **settings) as tape:
        second = tape.chat(SECOND)

        assert tape.label(second, reward=1)["id"] == trajectory_of(first)
        assert len(tape.exchanges(second)) == 2
        assert len(tape.records(second)) == 1


@pytest.mark.parametrize("as_ids", [False, True])
def test_completions_that_continue_each_other_are_one_trajectory(tape, upstream, as_ids):
    choice = {"index": 0, "text": " b", "token_ids": [7], "finish_reason": "stop"}
    upstream.answer = lambda _, reply: reply.send({"choices": [choice]})
    start, reply, more = ([5] * 300, [7], [9]) if as_ids else ("a" * 600, " b", " c")

    for prompt in (start, start + reply + more, start + more):
        tape.post("/v1/completions", json={"prompt": prompt})

    assert [trajectory["exchange_count"] for trajectory in tape.trajectories()] == [2, 1]


@pytest.mark.parametrize("ids", ["unique", "repeated", "no calls"])
@pytest.mark.parametrize("all_alike", [False, True])
def test_eight_rollouts_that_start_alike_are_eight_trajectories(
    tape_on_each_db, upstream, ids, all_alike
):
    tape, together = tape_on_each_db, threading.Barrier(8, timeout=60)

    def decide(request):
        together.wait()
        if ids == "no calls":
            return {"content": "OK."}
        call_id = "call_0" if ids == "repeated" else f"call_{uuid.uuid4().hex}"
        return {"tool_calls": [tool_call(call_id)]}

    def rollout(number):
        messages = list(FIRST)
        for _ in range(5):
            reply = client.chat.completions.create(model="policy", messages=messages)
            messages += [reply.choices[0].message, user("On" if all_alike else f"On {number}")]

    upstream.answer = toy.answering(decide)
    with (
        openai.OpenAI(base_url=f"{tape.url}/v1", api_key="k") as client,
        ThreadPoolExecutor(8) as pool,
    ):
        list(pool.map(rollout, range(8)))

    found = tape.trajectories()
    assert [trajectory["exchange_count"] for trajectory in found] == [5] * 8
    for trajectory in found:
        exchanges = tape.exchanges(trajectory)
        assert [len(e["request"]["messages"]) for e in exchanges] == [1, 3, 5, 7, 9]
        assert len({json.dumps(e["request"]["messages"][-1]) for e in exchanges[1:]}) == 1
        assert len(tape.records(trajectory)) == 1
