import pytest

from tests.support.draws import A, B, draw
from tests.worker.building import builder, change, feed, info, ingest, reader
from tokentape.capture_store import leases
from tokentape.capture_store.database import StoreUnavailableError
from tokentape.tokenization.failures import AttributionFailure
from tokentape.tokenization.records import Outlines, build_outlines
from tokentape.worker.builder import BuildPendingError


@pytest.fixture(autouse=True)
def _short_first_pause(monkeypatch):
    monkeypatch.setattr(leases, "PAUSE_SECONDS", (0.01, *leases.PAUSE_SECONDS[1:]))


class Failing:
    def __init__(self, times, error=None):
        self.times, self.error, self.tries = times, error or MemoryError("passing"), 0

    def __call__(self, exchanges):
        self.tries += 1
        return self.fail(exchanges) if self.tries <= self.times else build_outlines(exchanges)

    def fail(self, _):
        raise self.error


class Mislabelling(Failing):
    def fail(self, exchanges):
        (outline,) = build_outlines(exchanges)
        outline.attribution_failure = AttributionFailure.INTERNAL_ERROR
        return Outlines([outline])


def is_due(database):
    with database.reading() as connection:
        return leases.due(connection, 0, 10) == ["t"]


def use_up_tries(database, tokenize):
    for _ in range(leases.TRIES + 2):
        change(database, leased_until=0)
        builder(database, tokenize).start("t").result()


@pytest.mark.parametrize("kind", [Failing, Mislabelling])
def test_a_reader_never_sees_a_fault_that_passes_at_once(database, kind):
    ingest(database, draw(*A))

    built = reader(database, kind(1)).read("t")

    assert [record.attribution_failure for record in built.records] == ["no_tokenizer"]
    assert built.trajectory.build_error is None


def test_old_records_of_other_calls_are_not_handed_out_and_the_read_says_why(database):
    ingest(database, draw(*A))
    reader(database).read("t")
    ingest(database, draw(*B))
    failing = reader(database, tokenize := Failing(2))

    for _ in range(3):
        with pytest.raises(BuildPendingError, match=r"tried again.*MemoryError: passing"):
            failing.read("t")

    assert (tokenize.tries, is_due(database), info(database).build_error) == (2, False, None)
    change(database, leased_until=0)
    assert is_due(database)
    assert failing.read("t").records[0].token_ids.tolist() == B[0] + B[1]


def test_a_feed_goes_past_a_failed_build_and_meets_it_again(database):
    ingest(database, draw(*A))
    ingest(database, draw(*A, trajectory_id="u"))
    failing = reader(database, Failing(2))

    first, position = feed(failing)
    change(database, leased_until=0)

    assert first == [("t", "build_pending"), ("u", 1)]
    assert feed(failing, position)[0] == [("t", 1)]


def test_a_lasting_error_leaves_the_queue_and_takes_the_outdated_records_along(database):
    ingest(database, draw(*A))
    reader(database).read("t")
    ingest(database, draw(*B))

    use_up_tries(database, tokenize := Failing(99))

    built = reader(database).read("t")
    assert (tokenize.tries, len(built.records), is_due(database)) == (leases.TRIES, 0, False)
    assert built.trajectory.build_error == "MemoryError: passing"


def test_a_failing_rebuild_keeps_the_records_and_their_revision(database):
    ingest(database, draw(*A))
    (before,) = reader(database).read("t").records
    change(database, stale=True)

    (between,) = reader(database, Failing(99)).read("t").records
    use_up_tries(database, Failing(99))
    (after,) = reader(database).read("t").records

    assert before.revision == between.revision == after.revision
    assert info(database).build_error == "MemoryError: passing"


def test_a_fault_in_labelling_gives_its_records_at_once_and_better_ones_later(database):
    ingest(database, draw(*A))
    failing = reader(database, Mislabelling(2))

    (first,) = failing.read("t").records
    change(database, leased_until=0)
    (second,) = failing.read("t").records

    assert first.attribution_failure == "internal_error" != second.attribution_failure
    assert first.revision < second.revision


def test_a_lasting_fault_in_labelling_is_tried_no_more_and_is_no_build_error(database):
    ingest(database, draw(*A))

    use_up_tries(database, tokenize := Mislabelling(99))

    assert (tokenize.tries, info(database).build_error) == (leases.TRIES, None)
    assert reader(database).read("t").records[0].attribution_failure == "internal_error"


def test_a_store_that_is_away_uses_up_no_tries(database):
    ingest(database, draw(*A))
    failing = reader(database, Failing(leases.TRIES + 1, StoreUnavailableError("away")))

    for _ in range(leases.TRIES + 1):
        with pytest.raises(StoreUnavailableError, match="away"):
            failing.read("t")

    assert len(failing.read("t").records) == 1
