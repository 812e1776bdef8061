import random

import numpy as np
import pytest
import sqlalchemy as sa

from tests.support.draws import A, B, draw
from tests.support.stored import delete_trajectory
from tokentape.capture_store import queries
from tokentape.capture_store.encoding.bodies import BodyReader
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.capture_store.schema import exchange_bodies
from tokentape.model import jsonio
from tokentape.model.capture import Capture


def stored(database, trajectory_id="t"):
    with database.reading() as connection:
        return queries.list_exchanges(connection, trajectory_id)


def as_json(exchanges):
    return [jsonio.dumps(exchange.to_json()) for exchange in exchanges]


def stored_bytes(database):
    size = sa.func.length(exchange_bodies.c.own) + sa.func.length(exchange_bodies.c.patches)
    with database.reading() as connection:
        return connection.scalar(sa.select(sa.func.sum(size)))


def conversation(turns, *, stamped=False, window=None):
    rng = random.Random(0)
    texts, ids = [], []
    for turn in range(turns):
        texts.append(rng.randbytes(1000).hex())
        ids += rng.choices(range(150_000), k=500)
        head = [turn] * stamped
        request = {"time": head, "messages": texts[-(window or turns) :], "tools": ["look" * 50]}
        yield draw(head + ids[-500 * (window or turns) :], [20, 2], request=request)


def test_whatever_an_exchange_holds_comes_back_unchanged(database):
    text = "nul \x00, half \ud83d, 'quote'"
    odd = {"logprobs": np.array([np.nan, -9999.0, -1e-300]), "stop_reason": text}
    exchange = draw(
        *A, [24, 25, 2], request={"m": text}, model=text, response_id=text, generation=odd
    )

    Ingester(database).ingest([Capture(exchange)])

    assert as_json(stored(database)) == as_json([exchange])
    with database.reading() as connection:
        assert queries.get_exchange(connection, text).id == exchange.id


def test_ingesting_again_changes_nothing(database):
    captures = [Capture(draw(*A)), Capture(draw(*B))]

    counts = [Ingester(database).ingest(batch) for batch in (captures[:1] * 2, captures, captures)]

    assert counts == [1, 1, 0]
    assert len(stored(database)) == 2


@pytest.mark.parametrize("shape", [{}, {"stamped": True}, {"window": 20}])
def test_stored_bytes_grow_with_what_is_new_also_across_restarts(database, shape):
    exchanges = list(conversation(60, **shape))

    for start in range(0, 60, 7):
        Ingester(database).ingest([Capture(exchange) for exchange in exchanges[start : start + 7]])

    assert stored_bytes(database) < 60 * 4000  # A turn holds about 2,100 bytes of randomness.
    assert as_json(stored(database)) == as_json(exchanges)


def test_reading_one_exchange_does_not_load_all_that_came_before(database):
    exchanges = list(conversation(400, window=2))
    Ingester(database).ingest([Capture(exchange) for exchange in exchanges])

    with database.reading() as connection:
        reader = BodyReader(connection, [exchanges[-1].id])

    assert as_json(reader.exchanges([exchanges[-1].id])) == as_json(exchanges[-1:])
    assert len(reader._rows) < 120


def test_deleting_a_trajectory_leaves_one_that_was_stored_against_it(database):
    first, second = conversation(2)
    second.trajectory_id, second.parent_id = "other", first.id
    Ingester(database).ingest([Capture(first), Capture(second)])

    with database.writing() as write:
        delete_trajectory(write, "t")

    assert as_json(stored(database, "other")) == as_json([second])


def test_a_replayed_journal_does_not_bring_back_a_deleted_trajectory(database):
    capture = Capture(draw(*A))
    Ingester(database).ingest([capture])
    with database.writing() as write:
        delete_trajectory(write, "t")

    assert Ingester(database).ingest([capture]) == 0
