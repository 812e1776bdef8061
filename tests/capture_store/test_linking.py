"""Calls served by replicas that know nothing of each other, reaching SQL in any order."""

import random

import pytest

from tests.support.draws import A, draw
from tests.support.toy import tool_call, user
from tokentape.capture_store import queries
from tokentape.capture_store.ingest import linking
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.capture_store.trajectories import set_labels
from tokentape.model.capture import Capture
from tokentape.model.exchange import Protocol
from tokentape.model.trajectory import Filters
from tokentape.proxy.admission.routes import Identity
from tokentape.proxy.grouping.grouper import Grouper


def serve(grouper, messages, reply):
    request = {"messages": messages}
    placement = grouper.place(Identity(), Protocol.CHAT, lambda: request, None)
    exchange = draw(
        *A,
        request=request,
        reply=reply,
        trajectory_id=placement.trajectory_id,
        grouped_by=placement.grouped_by,
        parent_id=placement.parent and placement.parent.exchange_id,
    )
    grouper.settle(placement, exchange)
    return Capture(exchange, links=placement.links, origin=str(id(grouper)))


def rollouts(count, turns, rng):
    """Equal first turns and one tool-call id throughout. Only the tool results differ."""
    replicas = [Grouper(), Grouper(), Grouper()]
    conversations = [[user("Go")] for _ in range(count)]
    captures = [[] for _ in range(count)]
    for turn in range(turns):
        for number, messages in enumerate(conversations):
            reply = {"role": "assistant", "tool_calls": [tool_call("call_0", f'{{"n":{turn}}}')]}
            captures[number].append(serve(rng.choice(replicas), list(messages), reply))
            messages += [reply, {"role": "tool", "content": f"result {number}"}]
    return captures


def members(database):
    with database.reading() as connection:
        found = queries.list_trajectories(connection, Filters())
        return [[e.id for e in queries.list_exchanges(connection, info.id)] for info in found]


@pytest.mark.parametrize("seed", range(12))
def test_equal_rollouts_come_apart_in_whatever_order_they_arrive(database, seed):
    rng = random.Random(seed)
    captures = rollouts(4, 5, rng)
    arriving = [capture for rollout in captures for capture in rollout]
    rng.shuffle(arriving)

    ingester = Ingester(database)
    while arriving:
        ingester.ingest([arriving.pop() for _ in range(min(rng.randint(1, 4), len(arriving)))])

    found = members(database)
    # The first turns are equal, so any of them may head any rollout.
    assert sorted(ids[1:] for ids in found) == sorted(
        [capture.exchange.id for capture in rollout[1:]] for rollout in captures
    )
    assert sorted(ids[0] for ids in found) == sorted(r[0].exchange.id for r in captures)


def test_a_merged_id_stays_an_alias_and_keeps_its_reward(database):
    reply = {"role": "assistant", "content": "Hi"}
    first = serve(Grouper(), [user("Go")], reply)
    second = serve(Grouper(), [user("Go"), reply, user("On")], reply)
    provisional = second.exchange.trajectory_id
    Ingester(database).ingest([second])
    with database.writing() as write:
        set_labels(write, provisional, {"reward": 1.0, "metadata": {"task": "a"}})

    Ingester(database).ingest([first])

    with database.reading() as connection:
        info = queries.get_trajectory(connection, provisional)
        tagged = queries.list_trajectories(connection, Filters(metadata=(("task", "a"),)))
    assert (info.id, info.reward, info.exchange_count) == (first.exchange.trajectory_id, 1.0, 2)
    assert tagged == [info]


def test_a_reply_does_not_wake_the_calls_that_began_before_it(database):
    reply = {"role": "assistant", "content": "Hi"}
    earlier = serve(Grouper(), [user("Go")], reply)
    waiting = serve(Grouper(), [user("Go"), reply, user("On")], reply)
    later = serve(Grouper(), [user("Go")], reply)
    Ingester(database).ingest([waiting])

    with database.reading() as connection:
        woken = [linking._waiting_for(connection, [capture]) for capture in (earlier, later)]

    assert woken == [[waiting.exchange.id], []]
