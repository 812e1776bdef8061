import asyncio
import math
import subprocess
import sys
import threading
from itertools import count

import httpx
import numpy as np
import pytest

import tokentape
from tests.support import toy
from tests.support.servers import wait_until
from tests.support.upstream import Upstream
from tokentape.engines.sampling import NEUTRAL
from tokentape.trainers import RolloutError, _runner
from tokentape.trainers._runner import Policy, Runner


def ask(rollout, *texts, **fields):
    """One conversation, with a turn for each text."""
    messages = []
    for text in texts:
        messages.append(toy.user(text))
        request = {"model": "gpt-4o", "messages": messages} | fields
        key = {"authorization": f"Bearer {rollout.api_key}"}
        reply = httpx.post(f"{rollout.base_url}/chat/completions", json=request, headers=key)
        messages.append(reply.raise_for_status().json()["choices"][0]["message"])


def plain(rollout, task):
    ask(rollout, "a", "b")
    return 1


def splitting(rollout, task):
    ask(rollout, "a")
    ask(rollout, "b" * 50)
    return 1


def raising(rollout, task):
    ask(rollout, "a")
    raise OSError("the sandbox is gone")


@pytest.fixture
def client(tape):
    with tokentape.Client(tape.url) as opened:
        yield opened


@pytest.fixture
def roll(tape, upstream):
    def roll(agent, sampling=None, policy=None, max_row_tokens=None):
        runner = agent if isinstance(agent, Runner) else runner_of(agent, tape)
        policy = policy or (lambda: Policy([upstream.url], 3, "policy"))
        return asyncio.run(runner.run({"n": 2}, policy, "g", sampling or {}, max_row_tokens))

    return roll


def runner_of(agent, tape, **options):
    return Runner(agent, "trl-grpo", url=tape.url, run="r", **options)


def calls(upstream):
    return [seen.json for seen in upstream.seen if seen.path == "/v1/chat/completions"]


async def awaiting(rollout, task):
    await asyncio.to_thread(ask, rollout, "a", "b")
    return np.float32(task["n"])


@pytest.mark.parametrize(
    "agent", [lambda *given: 2 * plain(*given), awaiting, lambda *given: awaiting(*given)]
)
def test_an_agent_of_any_kind_gives_its_rows_and_reward(agent, roll, client):
    outcome = roll(agent)

    (row,), (record,) = outcome.rows, client.records(outcome.rollout.id)
    info = client.info(outcome.rollout.id)
    assert row["prompt_ids"] + row["completion_ids"] == record.token_ids.tolist()
    assert sum(row["env_mask"]) == 2 * len("OK.\2")
    assert row["weight_versions"] == ["3"]
    assert (outcome.reward, outcome.dropped, type(outcome.reward)) == (2, None, float)
    assert (info.run, info.group, info.reward, info.finished) == ("r", "g", 2, True)


def test_the_trainers_settings_replace_all_of_the_agents(roll, upstream):
    def agent(rollout, task):
        ask(rollout, "a", temperature=0, top_p=0.5, top_k=4, presence_penalty=1, max_tokens=999)
        return 0

    roll(agent, {"temperature": 0.7, "top_k": 0, "min_p": None, "max_tokens": 64, "stop": None})

    (sent,) = calls(upstream)
    wanted = {"model": "policy", "temperature": 0.7, "top_p": 1, "top_k": -1, "max_tokens": 64}
    assert sent.items() >= (wanted | {"min_p": 0, "presence_penalty": 0}).items()


def test_calls_go_only_to_the_trainers_engines_and_follow_them(roll, tape, upstream, client):
    runner = runner_of(plain, tape)
    with Upstream(answer=toy.answering()) as first, Upstream(answer=toy.answering()) as second:
        roll(runner, policy=lambda: Policy([f"{first.url.replace('http', 'HTTP')}/v1/"]))
        roll(runner, policy=lambda: Policy([second.url.removeprefix("http://")]))
        listed = httpx.get(f"{first.url}/v1/models").json()["data"][0]["id"]

        assert [len(calls(engine)) for engine in (upstream, first, second)] == [0, 2, 2]
        assert {call["model"] for call in calls(first)} == {listed}
        assert [u["url"] for u in client.upstreams() if not u["drained"]] == [second.url]


def test_a_trainer_without_engines_drains_none(roll, client):
    with pytest.raises(RolloutError, match="lists no engine"):
        roll(plain, policy=lambda: Policy([]))

    assert not any(upstream["drained"] for upstream in client.upstreams())


def test_weights_that_change_between_two_calls_are_named(roll, upstream, client, monkeypatch):
    monkeypatch.setattr(_runner, "_FOLLOW_SECONDS", 0.01)
    versions = [1]

    def agent(rollout, task):
        ask(rollout, "a")
        versions.append(2)
        wait_until(lambda: client.control()["weight_version"] == "2")
        ask(rollout, "b")
        return 1

    outcome = roll(agent, policy=lambda: Policy([upstream.url], versions[-1]))

    assert [row["weight_versions"] for row in outcome.rows] == [["1"], ["2"]]
    assert outcome.versions == (1, 2)


def test_the_version_of_an_earlier_job_is_not_kept(roll, upstream, client):
    client.set_weight_version(70)

    (row,) = roll(plain, policy=lambda: Policy([upstream.url])).rows

    assert row["weight_versions"] == []


def test_more_blocking_agents_than_a_pool_has_threads_run_at_once_and_keep_their_rows(
    tape, upstream
):
    together = threading.Barrier(40, timeout=60)

    def agent(rollout, task):
        together.wait()
        ask(rollout, str(task["n"]))
        return task["n"]

    async def gather():
        runner, policy = runner_of(agent, tape), Policy([upstream.url])
        runs = (runner.run({"n": n}, lambda: policy, "g", {}) for n in range(together.parties))
        return await asyncio.gather(*runs)

    found = [(o.reward, [row["prompt_ids"] for row in o.rows]) for o in asyncio.run(gather())]

    assert found == [(n, [toy.prompt_ids([toy.user(str(n))])]) for n in range(40)]


@pytest.mark.parametrize(
    ("agent", "reason"),
    [
        (raising, "raised OSError('the sandbox is gone')"),
        (lambda *given: plain(*given) and None, "returned None"),
        (lambda *given: plain(*given) * math.nan, "returned nan"),
        (lambda rollout, task: 1, "no call"),
        (splitting, "left out as too_long"),
    ],
)
def test_a_rollout_that_cannot_be_trained_whole_is_dropped_whole(
    agent, reason, roll, client, caplog
):
    outcome = roll(agent, max_row_tokens=40)

    info = client.info(outcome.rollout.id)
    assert (outcome.rows, outcome.reward, info.reward, info.finished) == ([], None, None, True)
    assert reason in outcome.dropped
    assert info.metadata["dropped"] == outcome.dropped
    assert f"{info.id}: {outcome.dropped}" in caplog.text


def test_records_that_are_slow_to_build_are_waited_for(roll, monkeypatch):
    monkeypatch.setattr(_runner, "_BUILD_SECONDS", 0)
    rows, reads = tokentape.Client.rows, count()

    def pending_at_first(client, format, **filters):
        if next(reads) >= 8:
            return rows(client, format, **filters)
        feed = rows(client, format, run="no such run")
        feed.left_out["build_pending"] += 1
        return feed

    monkeypatch.setattr(tokentape.Client, "rows", pending_at_first)

    assert len(roll(plain).rows) == 1


def test_an_agent_that_appends_to_its_prompt_leaves_the_groups_alone(tape, upstream):
    def agent(rollout, task):
        task["prompt"].append(toy.user("mine"))
        return plain(rollout, task)

    task, policy = {"prompt": [toy.user("a")]}, Policy([upstream.url])

    outcome = asyncio.run(runner_of(agent, tape).run(task, lambda: policy, "g", {}))

    assert (outcome.reward, task) == (1, {"prompt": [toy.user("a")]})


def spoil(upstream, change):
    """Changes the second reply."""
    numbers = count()

    def answer(seen, reply):
        whole = toy.completion(seen.json, {"content": "OK."})
        if next(numbers) == 1:
            change(whole["choices"][0])
        reply.send(whole)

    upstream.answer = answer


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda choice: choice.update(finish_reason="abort"), "--resume-aborted"),
        (lambda choice: choice["token_ids"].pop(), "token_count_mismatch"),
    ],
)
def test_one_reply_that_gives_no_record_drops_the_rollout(change, reason, roll, upstream):
    spoil(upstream, change)

    assert reason in roll(plain).dropped


@pytest.mark.parametrize("field", ["token_ids", "logprobs"])
def test_an_engine_that_gives_no_exact_tokens_stops_training(field, roll, upstream):
    spoil(upstream, lambda choice: choice.pop(field))

    with pytest.raises(RolloutError, match=f"{field}_missing.*--token-route"):
        roll(plain)


def test_an_agent_may_restart_after_an_aborted_reply(roll, upstream):
    spoil(upstream, lambda choice: choice.update(finish_reason="abort"))

    def agent(rollout, task):
        ask(rollout, "x", "y")
        rollout.restart()
        return plain(rollout, task)

    (row,) = roll(agent).rows

    assert row["prompt_ids"] == toy.prompt_ids([toy.user("a")])


@pytest.mark.parametrize("reward", ["1", {"reward": 1}])
def test_a_reward_that_is_no_number_stops_training(reward, roll):
    with pytest.raises(RolloutError, match="must return a number or None"):
        roll(lambda rollout, task: reward)


def test_training_stops_only_when_too_many_in_a_row_are_dropped(roll, tape):
    agents = iter([raising, raising, plain, raising, raising, raising])
    runner = runner_of(lambda *given: next(agents)(*given), tape, max_drops=3)

    assert [roll(runner).reward for _ in range(5)] == [None, None, 1, None, None]
    with pytest.raises(RolloutError, match=r"3 rollouts in a row.*sandbox is gone.*max_drops"):
        roll(runner)


def test_failures_that_only_end_together_are_not_in_a_row(tape, upstream):
    async def gather():
        failed = asyncio.Event()

        async def agent(rollout, task):
            if task["fails"]:
                return None
            await failed.wait()
            return await asyncio.to_thread(plain, rollout, task)

        runner, policy = runner_of(agent, tape, max_drops=2), Policy([upstream.url])
        runs = [runner.run({"fails": n != 1}, lambda: policy, "g", {}) for n in range(3)]
        tasks = list(map(asyncio.create_task, runs))
        await asyncio.wait(tasks[::2])
        failed.set()
        return await asyncio.gather(*tasks)

    assert [outcome.reward for outcome in asyncio.run(gather())] == [None, 1, None]


def test_a_split_names_its_cause_and_the_remedy(roll, tape):
    runner = runner_of(splitting, tape)

    error = asyncio.run(runner.split_error(roll(runner), "one is the limit"))

    for part in ("2 rows, and one is the limit", "--preserve-history", "new_conversation"):
        assert part in str(error)


def test_an_agent_gets_a_key_of_its_own_from_a_server_with_keys(start_tape, upstream, monkeypatch):
    tape = start_tape(upstream=upstream.url, api_key="a" * 20, admin_key="b" * 20)
    monkeypatch.setenv("TOKENTAPE_ADMIN_KEY", "b" * 20)

    outcome = asyncio.run(runner_of(plain, tape).run({}, lambda: Policy([upstream.url]), "g", {}))

    assert outcome.reward == 1
    assert outcome.rollout.api_key not in ("a" * 20, "b" * 20)


def test_the_package_loads_no_trainer_and_no_server():
    script = "import sys, tokentape.trainers._runner; print(*sys.modules)"

    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())

    assert not loaded & {"trl", "verl", "skyrl", "art", "torch", "transformers", "fastapi"}


def test_what_is_pinned_as_neutral_is_what_the_rows_take_for_that():
    assert _runner._NEUTRAL == NEUTRAL
