from functools import partial

from tests.support.conversations import says
from tests.support.draws import A, B, draw
from tests.support.rollouts import WITH_TOOLS, rollout
from tests.support.toy import user
from tests.support.vocabularies import chat_model
from tests.worker.building import builder, ingest, reader
from tokentape.capture_store import schema
from tokentape.model import jsonio
from tokentape.tokenization.records import Outlines, build_outlines, build_records
from tokentape.tokenization.templates.catalog import Tokenizers


def as_json(records):
    unlabelled = dict.fromkeys(("trajectory_id", "revision", "record_count"))
    return [jsonio.dumps(record.to_json() | unlabelled) for record in records]


def test_stored_records_read_back_as_they_were_built(database):
    calls = [draw(*A, [24, 2]), draw(*B), draw([*B[0][:-2], 12, 3], [23, 2])]
    ingest(database, *calls)

    built = reader(database).read("t")

    assert len(built.records) == 3
    assert as_json(built.records) == as_json(build_records(calls))


def test_a_turn_that_arrives_during_a_build_leaves_the_records_behind(database):
    def interrupted(exchanges):
        ingest(database, draw(*B))
        return build_outlines(exchanges)

    ingest(database, draw(*A))
    during, after = reader(database, interrupted).read("t"), reader(database).read("t")

    assert during.records[0].token_ids.tolist() == A[0] + A[1]
    assert after.records[0].token_ids.tolist() == B[0] + B[1]
    assert during.trajectory.revision < after.trajectory.revision


def test_a_rebuild_raises_the_revision_only_if_the_records_change(database):
    def relabelled(exchanges):
        (record,) = build_outlines(exchanges)
        record.purpose = "other"
        return Outlines([record])

    ingest(database, draw(*A))

    def rebuilt(tokenize):
        builder(database, tokenize).start("t", force=True).result()
        return reader(database).read("t").records[0].revision

    first, same, changed = map(rebuilt, (build_outlines, build_outlines, relabelled))

    assert first == same < changed


def test_the_spans_and_counts_of_a_rollout_that_splits_are_stored_as_built(database):
    turns = [message for n in "abcdefgh" for message in (user(n), says(n, "Hm"))]
    calls = [*rollout("qwen3", turns), *rollout("qwen3", WITH_TOOLS)]
    tokenizers = Tokenizers(chat_model("qwen3"))
    ingest(database, *calls)

    built = reader(database, partial(build_outlines, tokenizers=tokenizers)).read("t")

    with database.reading() as connection:
        rows = connection.execute(schema.records.select().order_by("ordinal")).all()
    assert all(record.spans for record in built.records)
    assert as_json(built.records) == as_json(build_records(calls, tokenizers))
    assert [(row.token_count, row.loss_token_count) for row in rows] == [
        (len(record.token_ids), record.loss_mask.sum()) for record in built.records
    ]
