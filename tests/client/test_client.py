import math
from datetime import UTC, datetime, timedelta

import httpx
import numpy as np
import pytest

import tokentape
from tests.support import toy
from tests.support.postgres import free_port
from tests.support.toy import user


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


def test_a_rollout_is_collected_rewarded_and_read_back(client):
    rollout = client.rollout(run="step 1", group="math/7?", metadata={"seed": np.int64(3)})
    waiting = client.rollout(run="step 1", group="math/7?")
    last = converse(rollout, turns=2)
    info = rollout.finish(reward=np.float32(0.5), metrics={"turns": 2})

    assert (info.reward, info.finished, info.metadata) == (0.5, True, {"seed": 3})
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


def test_a_wrong_address_is_explained(connect, upstream):
    upstream.answer = lambda seen, reply: reply.send(b"<html>Welcome</html>")

    with pytest.raises(tokentape.ApiError, match="Is this the address of a Tokentape server"):
        connect(upstream.url).stats()
    with pytest.raises(tokentape.UnreachableError, match="Is `tokentape serve` running"):
        connect(f"http://127.0.0.1:{free_port()}").check_alive()
    with pytest.raises(ValueError, match="no server address"):
        connect("localhost:8400")
