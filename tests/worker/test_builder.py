from functools import partial

import sqlalchemy as sa

from tests.support.conversations import says
from tests.support.draws import A, B, draw
from tests.support.rollouts import WITH_TOOLS, rollout
from tests.support.toy import user
from tests.support.vocabularies import chat_model
from tokentape.capture_store import schema
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.model import clock, jsonio
from tokentape.model.capture import Capture
from tokentape.tokenization.records import build_outlines
from tokentape.tokenization.templates.catalog import Tokenizers
from tokentape.worker import scheduler
from tokentape.worker.builder import Builder
from tokentape.worker.reader import RecordReader


def ingest(database, *exchanges):
    Ingester(database).ingest([Capture(exchange) for exchange in exchanges])


def as_json(built):
    return [jsonio.dumps(record.to_json()) for record in built.records]


def test_stored_records_read_back_as_they_were_built(database):
    ingest(database, draw(*A, [24, 2]), draw(*B), draw([*B[0][:-2], 12, 3], [23, 2]))

    built = Builder(database, build_outlines).build("t")

    assert len(built.records) == 3
    assert as_json(RecordReader(database, build=None).read("t")) == as_json(built)


def test_a_bad_trajectory_leaves_the_queue_with_its_error(database):
    ingest(database, draw(*A, trajectory_id="bad"), draw(*A, trajectory_id="good"))
    with database.writing() as write:
        bad = sa.select(schema.exchanges.c.id).filter_by(trajectory_id="bad")
        bodies = schema.exchange_bodies
        write.connection.execute(
            bodies.update().where(bodies.c.exchange_id.in_(bad)).values(own=b"x")
        )
    builder = Builder(database, build_outlines)

    bad, good = builder.build("bad"), builder.build("good")

    assert (bad.records, len(good.records)) == ([], 1)
    assert "Zstd" in bad.trajectory.build_error
    with database.reading() as connection:
        assert scheduler.due(connection, clock.now(), limit=10) == []


def test_a_turn_that_arrives_during_a_build_leaves_the_records_behind(database):
    def interrupted(exchanges):
        ingest(database, draw(*B))
        return build_outlines(exchanges)

    ingest(database, draw(*A))
    Builder(database, interrupted).build("t")

    built = RecordReader(database, Builder(database, build_outlines).build).read("t")

    assert built.records[0].token_ids.tolist() == B[0] + B[1]


def test_a_rebuild_raises_the_revision_only_if_the_records_change(database):
    def relabelled(exchanges):
        (record,) = build_outlines(exchanges)
        record.purpose = "other"
        return [record]

    ingest(database, draw(*A))

    first, same, changed = (
        Builder(database, tokenize).build("t").trajectory.revision
        for tokenize in (build_outlines, build_outlines, relabelled)
    )

    assert first == same < changed
    assert RecordReader(database, build=None).read("t").records[0].revision == changed


def test_a_leased_trajectory_is_taken_over_only_when_the_lease_is_over(database):
    ingest(database, draw(*A))

    with database.writing() as write:
        now = clock.now()
        taken = [scheduler.lease(write, now, until, 10) for until in (now - 1, now + 10**9, now)]

    assert taken == [["t"], ["t"], []]


def test_the_spans_and_counts_of_a_rollout_that_splits_are_stored_as_built(database):
    turns = [message for n in "abcdefgh" for message in (user(n), says(n, "Hm"))]
    ingest(database, *rollout("qwen3", turns), *rollout("qwen3", WITH_TOOLS))
    tokenize = partial(build_outlines, tokenizers=Tokenizers(chat_model("qwen3")))

    built = Builder(database, tokenize).build("t")

    with database.reading() as connection:
        rows = connection.execute(schema.records.select().order_by("ordinal")).all()
    assert all(record.spans for record in built.records)
    assert as_json(RecordReader(database, build=None).read("t")) == as_json(built)
    assert [(row.token_count, row.loss_token_count) for row in rows] == [
        (len(record.token_ids), record.loss_mask.sum()) for record in built.records
    ]
