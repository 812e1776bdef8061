"""Calls served by replicas that know nothing of each other, reaching SQL in any order."""

import asyncio
import itertools
import random
from contextlib import closing

import pytest
import sqlalchemy as sa

from tests.support.draws import A, draw
from tests.support.stored import delete_trajectory
from tests.support.toy import tool_call, user
from tokentape.capture_store import queries
from tokentape.capture_store.database import Database, batches
from tokentape.capture_store.encoding import bodies
from tokentape.capture_store.ingest import ingester, linking
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.capture_store.trajectories import set_labels
from tokentape.model.capture import Capture
from tokentape.model.exchange import Protocol
from tokentape.model.trajectory import Filters
from tokentape.proxy.admission.routes import Identity
from tokentape.proxy.grouping.grouper import Grouper


def serve(grouper, messages, reply):
    request = {"messages": messages}
    placement = asyncio.run(grouper.place(Identity(), Protocol.CHAT, lambda: request, None))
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

    store = Ingester(database)
    while arriving:
        store.ingest([arriving.pop() for _ in range(min(rng.randint(1, 4), len(arriving)))])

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
        woken = [list(linking.read_neighbours(connection, [c]).waiting) for c in (earlier, later)]

    assert woken == [[waiting.exchange.id], []]


@pytest.fixture(params=["before its second look", "before it locks"])
def meanwhile(request, database, monkeypatch):
    """Runs an action once, after the next batch is planned and compressed."""
    method, skipped = ("reading", 1) if "look" in request.param else ("writing", 0)

    def arrange(action):
        calls, real = itertools.count(), getattr(database, method)

        def late(**options):
            if next(calls) == skipped:
                action()
            return real(**options)

        monkeypatch.setattr(database, method, late)

    return arrange


@pytest.mark.parametrize("seed", range(4))
def test_a_batch_is_linked_with_what_another_replica_stores_meanwhile(database, meanwhile, seed):
    rng = random.Random(seed)
    captures = rollouts(3, 4, rng)
    arriving = [capture for rollout in captures for capture in rollout]
    rng.shuffle(arriving)

    meanwhile(lambda: Ingester(database).ingest(arriving[5:]))
    count = Ingester(database).ingest(arriving[:7])

    assert count == 5
    assert sorted(ids[1:] for ids in members(database)) == sorted(
        [capture.exchange.id for capture in rollout[1:]] for rollout in captures
    )


def test_a_call_can_be_read_though_its_base_is_deleted_meanwhile(database, meanwhile):
    first, second = (draw(*A, request={"text": "shared " * 50 + end}) for end in "ab")
    second.trajectory_id, second.parent_id = "other", first.id
    Ingester(database).ingest([Capture(first)])

    def delete():
        with database.writing() as write:
            delete_trajectory(write, "t")

    meanwhile(delete)
    Ingester(database).ingest([Capture(second)])

    with database.reading() as connection:
        [stored] = queries.list_exchanges(connection, "other")
    assert stored.request_body.raw == second.request_body.raw


@pytest.mark.parametrize("at_once", [1, 2])
def test_a_call_can_be_read_though_its_base_is_stored_differently_meanwhile(
    database, meanwhile, at_once
):
    first, second, other = (draw(*A, request={"text": word * 50}) for word in ("a", "a", "b"))
    second.parent_id, other.id = first.id, first.id
    ours = Ingester(database)

    meanwhile(lambda: Ingester(database).ingest([Capture(other)]))
    for batch in batches([Capture(first), Capture(second)], at_once):
        ours.ingest(batch)

    with database.reading() as connection:
        assert queries.get_exchange(connection, second.id).request == second.request


def test_an_unrelated_write_leaves_no_linking_or_compressing_for_the_lock(
    database, meanwhile, monkeypatch
):
    arriving = [capture for rollout in rollouts(3, 4, random.Random(0)) for capture in rollout]
    Ingester(database).ingest(arriving[::2])

    def label():
        Ingester(database).ingest([Capture(draw(*A))])
        for module, name in ((ingester, "Linker"), (bodies, "make_patch"), (bodies, "encode_own")):
            monkeypatch.delattr(module, name)

    meanwhile(label)

    assert Ingester(database).ingest(arriving[1::2]) == 6


def test_a_batch_of_named_calls_is_one_statement_under_the_lock(postgres, migrated_template):
    statements = []
    with closing(Database(postgres.new_database(migrated_template))) as database:
        Ingester(database).ingest([Capture(draw(*A))])
        sa.event.listen(
            database._engine, "before_cursor_execute", lambda *a: statements.append(a[2])
        )

        Ingester(database).ingest([Capture(draw(*A, trajectory_id=name)) for name in "tuv"])

        with_the_lock = [s.split()[:2] for s in statements[-2:]]
        assert with_the_lock == [["UPDATE", "revision_counter"], ["WITH", "step0"]]
        assert sorted(map(len, members(database))) == [1, 1, 2]


def test_the_queries_of_a_batch_do_not_grow_with_its_calls(database):
    selects, counts = [], []
    sa.event.listen(
        database._engine,
        "after_cursor_execute",
        lambda _, __, statement, *___: selects.append(statement.lstrip().startswith("SELECT")),
    )
    for count in (2, 20):
        arriving = [call for rollout in rollouts(count, 6, random.Random(0)) for call in rollout]
        Ingester(database).ingest(arriving[1::2])
        selects.clear()
        Ingester(database).ingest(arriving[::2])
        counts.append(sum(selects))

    assert 0 < counts[1] <= counts[0] + 1  # One more if some call needs its weaker keys.
