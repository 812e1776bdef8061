from tests.support.draws import A, draw
from tokentape.capture_store import queries
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.model import clock
from tokentape.model.capture import Capture
from tokentape.model.trajectory import Filters
from tokentape.tokenization.records import build_outlines
from tokentape.worker import scheduler
from tokentape.worker.builder import Builder


def test_a_trajectory_that_kills_its_worker_does_not_block_those_leased_with_it(database):
    for name in ("deadly", "a", "b"):
        Ingester(database).ingest([Capture(draw(*A, trajectory_id=name))])

    for _ in range(8):
        with database.writing() as write:
            taken = scheduler.lease(write, clock.now(), until=1, limit=16)
        for name in taken:
            if name == "deadly":
                break
            Builder(database, build_outlines).build(name)

    with database.reading() as connection:
        deadly, *others = queries.list_trajectories(connection, Filters())
    assert [info.record_count for info in (deadly, *others)] == [0, 1, 1]
    assert "workers died" in deadly.build_error
