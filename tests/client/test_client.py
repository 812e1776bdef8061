import dataclasses
import inspect
import json
import math
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

import tokentape
from tests.support import toy
from tests.support.postgres import free_port
from tests.support.toy import user
from tokentape.client.rest import routes
from tokentape.model import jsonio

both_clients = pytest.mark.parametrize("kind", ["sync", "async"])


def converse(rollout, turns=1):
    """An agent. Returns the last response."""
    messages = []
    with httpx.Client(headers={"authorization": f"Bearer {rollout.api_key}"}, verify=False) as http:
        for turn in range(turns):
            messages.append(user(f"Turn {turn}"))
            body = {"model": "policy", "messages": messages}
            response = http.post(f"{rollout.base_url}/chat/completions", json=body)
            messages.append(response.raise_for_status().json()["choices"][0]["message"])
    return response.json()


@both_clients
def test_a_rollout_is_collected_rewarded_and_read_back(client):
    rollout = client.rollout(run="step 1", group="math/7?", metadata={"seed": np.int64(3)})
    waiting = client.rollout(run="step 1", group="math/7?")
    last = converse(rollout, turns=2)
    info = rollout.finish(reward=np.float32(0.5), metrics={"turns": 2})

    assert (info.reward, info.finished, info.metadata) == (0.5, True, {"seed": 3})
    assert not info.created and client.update("mistyped", reward=1).created
    client.delete("mistyped")
    group = client.group("math/7?")
    assert (group.run, [member.id for member in group]) == ("step 1", [rollout.id, waiting.id])
    assert group[0].metrics == {"turns": 2}
    assert [len(member.exchanges) for member in group] == [2, 0]
    assert [(found.id, found.finished) for found in client.groups()] == [("math/7?", False)]

    (record,) = client.records(rollout.id)
    (history,) = client.histories(rollout.id)
    assert record.token_ids.tolist() == toy.prompt_ids(history["messages"])[:-1]
    assert record.loss_mask.sum() == 2 * len("OK.\2")
    assert np.isnan(record.logprobs[record.loss_mask == 0]).all()
    assert client.exchange(last["id"]).id == rollout.trajectory().exchanges[-1].id
    assert client.info(rollout.id).record_count == 1
    assert client.stats(group="math/7?")["trajectories"] == 2

    client.delete(rollout.id)
    assert [found.id for found in client.trajectories()] == [waiting.id]


@both_clients
def test_lists_page_by_themselves(client):
    names = [f"t{number:03}" for number in range(105)]
    for name in names:
        client.update(name)

    listed = client.trajectories()
    assert [info.id for info in listed] == [info.id for info in listed] == names


def test_a_feed_read_again_or_from_its_cursor_gives_only_what_changed(client):
    first, second = client.rollout(), client.rollout()
    converse(first)
    feed = client.records()
    assert [record.trajectory_id for record in feed] == [first.id]
    cursor = feed.cursor

    converse(second)
    assert [record.trajectory_id for record in feed] == [second.id]
    assert list(feed) == []
    assert [record.trajectory_id for record in client.records(cursor=cursor)] == [second.id]


def test_filters_take_python_values(client):
    client.update("a", reward=1, finished=True, metadata={"hard": True, "task": "x y"})
    client.update("b", reward=0, metadata={"hard": False, "task": "x y"})
    tomorrow = datetime.now(UTC) + timedelta(days=1)

    def found(**filters):
        return [info.id for info in client.trajectories(**filters)]

    assert found(metadata={"hard": True, "task": "x y"}) == found(min_reward=0.5) == ["a"]
    assert found(finished=False) == found(max_reward=0) == ["b"]
    assert (found(since=tomorrow), found(until=tomorrow.date(), run=None)) == ([], ["a", "b"])


@both_clients
def test_errors_name_their_cause(client):
    client.update("a", reward=1)

    with pytest.raises(tokentape.NotFoundError, match="no trajectory 'b#'") as missing:
        client.trajectory("b#")
    assert (missing.value.status, missing.value.type) == (404, "not_found")
    with pytest.raises(tokentape.ApiError, match="'grup' is no parameter"):
        list(client.trajectories(grup="g"))
    with pytest.raises(ValueError, match="reward of 'a' is nan"):
        client.update("a", reward=math.nan)
    with pytest.raises(TypeError, match=r"metadata\.when, a datetime, is not JSON"):
        client.update("a", metadata={"when": datetime.now(UTC)})
    with pytest.raises(ValueError, match="cannot be one segment"):
        client.delete("..")
    assert client.info("a").reward == 1


@both_clients
def test_a_wrong_address_is_explained(connect, upstream):
    upstream.answer = lambda seen, reply: reply.send(b"<html>Welcome</html>")

    with pytest.raises(tokentape.ApiError, match="Is this the address of a Tokentape server"):
        connect(upstream.url).stats()
    with pytest.raises(tokentape.UnreachableError, match="Is `tokentape serve` running"):
        connect(f"http://127.0.0.1:{free_port()}").check_alive()
    with pytest.raises(ValueError, match="no server address"):
        connect("localhost:8400")


def test_trainers_rows_are_the_same_from_the_server_and_from_the_library(client):
    for reward in (0.0, 1.0, 1.0):
        rollout = client.rollout(group="g")
        converse(rollout, turns=1 + int(reward))
        rollout.finish(reward=reward)
    group = client.group("g")

    for name in ("records", "trl-sft", "trl-grpo", "verl", "slime", "tinker", "art", "openai"):
        local = group.to_rows(name, scale_advantages=True, include=["retries", "images"])
        served = list(client.rows(name, scale_advantages=True, include=["retries", "images"]))
        assert len(served) == 3
        assert unrevised(json.loads(jsonio.dumps_strict(list(local)))) == unrevised(served), name
    assert [row["advantage"] for row in group.to_rows("verl")] == pytest.approx(
        [-2 / 3, 1 / 3, 1 / 3]
    )

    short = client.rows("verl", max_tokens=15)
    assert len(list(short)) == 1
    assert short.left_out == group.to_rows("verl", max_tokens=15).left_out == {"too_long": 2}
    with pytest.raises(ValueError, match="'vrl' is not one of: records, trl-sft"):
        group.to_rows("vrl")


def unrevised(rows):
    """Building a trajectory's records gives it a new revision."""
    return [row | {"revision": 0} for row in rows]


def test_a_group_moves_to_another_server_whole_and_only_once(
    client, connect, start_tape, upstream, tmp_path, monkeypatch
):
    rollout = client.rollout(metadata={"task": 7})
    converse(rollout, turns=3)
    rollout.finish(reward=1, metrics={"turns": 3})
    group = tokentape.TrajectoryGroup([rollout.trajectory()], id="moved")
    other = connect(start_tape(upstream=upstream.url, data_dir=tmp_path / "other").url)
    monkeypatch.setattr(routes, "_UPLOAD_BYTES", 1)

    assert (other.upload(group), other.upload(group)) == (3, 0)

    (copy,) = other.group("moved")
    assert dataclasses.replace(copy, group=None, revision=group[0].revision) == group[0]
    (line,) = other.rows("exchanges")
    assert tokentape.Trajectory.from_json(line) == copy


def test_a_trainer_pins_pauses_and_versions_its_rollouts(client, upstream):
    client.pin(temperature=0.5)
    rollout = client.rollout(pins={"top_p": 0.9})
    client.pause()
    assert client.control()["paused"]

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(converse, rollout)
        client.resume(weight_version=8)
        waiting.result()

    assert (upstream.seen[0].json["temperature"], upstream.seen[0].json["top_p"]) == (0.5, 0.9)
    client.set_weight_version("9")
    client.pin()
    assert (client.control()["weight_version"], client.control()["pins"]) == ("9", {})
    with pytest.raises(tokentape.ApiError, match="top_p"):
        client.rollout(pins={"top_p": 7})
    assert len(list(client.trajectories())) == 1


def test_each_rollout_gets_a_key_of_its_own_on_a_server_with_keys(connect, start_tape, upstream):
    url = start_tape(upstream=upstream.url, api_key="for-agents", admin_key="for-trainers").url
    with pytest.raises(tokentape.ApiError, match="admin_key="):
        connect(url).rollout()
    client = connect(url, admin_key="for-trainers")
    rollout, other = client.rollout(group="g"), client.rollout(group="g")

    converse(rollout)

    assert rollout.finish(reward=1).exchange_count == 1
    assert rollout.api_key not in ("for-agents", "for-trainers", other.api_key)
    with pytest.raises(httpx.HTTPStatusError, match="403"):
        converse(SimpleNamespace(base_url=other.base_url, api_key=rollout.api_key))


@both_clients
def test_rollouts_get_the_api_key_where_the_server_signs_none(connect, start_tape, upstream):
    url = start_tape(upstream=upstream.url, api_key="for-agents").url
    rollout = connect(url, api_key="for-agents", admin_key="of-another-server").rollout()

    converse(rollout)

    assert rollout.env["ANTHROPIC_API_KEY"] == "for-agents"


@both_clients
def test_the_client_reaches_every_route_of_the_api(connect, start_tape, upstream):
    tape = start_tape(upstream=upstream.url, admin_key="secret-key")
    client = connect(tape.url, admin_key="secret-key")
    reached = set()
    carry_out = client._http.request
    client._http.request = lambda **r: reached.add((r["method"], r["url"])) or carry_out(**r)

    rollout = client.rollout("t", group="g", pins={"seed": 1})
    client.exchange(converse(rollout)["id"])
    client.upload(client.trajectory("t"))
    lists = (client.trajectories(), client.histories("t"), client.records("t"), client.records())
    assert all(map(list, (*lists, client.groups(), client.upstreams(), client.group("g"))))
    assert "tokentape_" in client.metrics()
    for call in ("stats", "check_alive", "check_ready", "control", "pause", "resume", "pin"):
        getattr(client, call)()
    client.set_weight_version(None)
    client.drain_upstream(upstream.url)
    client.add_upstream(upstream.url)
    client.update_exchange(next(iter(client.exchanges("t"))).id, reward=1)
    client.update_group("g", size=1)
    rollout.finish(reward=1)
    assert client.batch("b", groups=1).groups == client.batch("b").groups
    assert list(client.batches())
    client.delete_batch("b")
    with pytest.raises(tokentape.NotFoundError, match="no image"):
        client.image("0" * 64)
    client.restart("t")
    client.delete("t")

    paths = tape.get("/openapi.json", headers={"x-api-key": "secret-key"}).json()["paths"]
    unreached = [
        (method, path)
        for path, methods in paths.items()
        for method in map(str.upper, methods)
        if not any(
            m == method and re.fullmatch(re.sub("{.*?}", "[^/]+", path), p) for m, p in reached
        )
    ]
    assert len(paths) > 20
    assert unreached == []


def test_a_pickled_rollout_works_on_its_own(start_tape, upstream):
    url = start_tape(upstream=upstream.url, admin_key="for-trainers").url
    with tokentape.Client(url, admin_key="for-trainers", timeout=77) as client:
        pickled = pickle.dumps(client.rollout())

    rollout = pickle.loads(pickled)
    with rollout._client as client:
        converse(rollout)
        assert (rollout.finish(reward=1).exchange_count, client._http.timeout.read) == (1, 77)


def test_both_clients_have_the_same_methods():
    def methods(kind):
        names = (name for name in dir(kind) if not name.startswith("_"))
        return {name: list(inspect.signature(getattr(kind, name)).parameters) for name in names}

    assert methods(tokentape.Client) == methods(tokentape.AsyncClient)
