"""Having records built again once their tokenizer is there."""

import time
from collections.abc import Sequence
from contextlib import suppress

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store import tallies
from tokentape.capture_store.database import Database, StoreError, Write
from tokentape.capture_store.queries import get_exchange
from tokentape.capture_store.records import mark_stale
from tokentape.capture_store.schema import exchanges, records, trajectories
from tokentape.capture_store.tallies import Lacking
from tokentape.model.exchange import NO_IDS, Exchange
from tokentape.model.names import column_text
from tokentape.tokenization.failures import AttributionFailure
from tokentape.tokenization.outlines import Outline
from tokentape.tokenization.templates.catalog import RETRY_SECONDS, Tokenizers

# Without a tokenizer, a call that has no ids gives no record at all. With one, it gives these.
_RENDERED = (AttributionFailure.TOKEN_IDS_MISSING, AttributionFailure.RAW_COMPLETIONS)


def lacking_tokenizers(
    calls: Sequence[Exchange], outlines: Sequence[Outline], revision: int
) -> list[Lacking]:
    """Return what one build notes down for the requeuer."""
    without = AttributionFailure.NO_TOKENIZER
    unattributed = {o.model for o in outlines if o.attribution_failure == without}
    rendered = {o.model for o in outlines if o.attribution_failure in _RENDERED}
    found = {
        Lacking(call.model, call.base_model, call.model in unattributed, revision)
        for call in calls
        if call.model in unattributed
        or (call.evidence_problem in NO_IDS and call.model not in rendered)
    }
    return list(found)


class Requeuer:
    def __init__(self, database: Database, tokenizers: Tokenizers) -> None:
        self._database = database
        self._tokenizers = tokenizers
        # Calls without ids that still have no record once their tokenizer is found never will.
        self._done: set[str] = set()

    def requeue(self) -> None:
        with suppress(StoreError):  # Whoever builds or reads next reports it.
            for noted in self._lacking():
                is_open = noted.has_ids or noted.name not in self._done
                if is_open and self._tokenizers.has(noted.model, noted.base_model):
                    with self._database.writing() as write:
                        if taken := tallies.take_lacking(write, noted):
                            _requeue(write, taken)
                    self._done.add(noted.name)

    def run(self) -> None:
        while True:
            self.requeue()
            time.sleep(RETRY_SECONDS)

    def _lacking(self) -> list[Lacking]:
        with self._database.reading() as connection:
            if (noted := tallies.lacking(connection)) is not None:
                return noted
            found = _look_through(connection)  # Once, for what an earlier release has built.
        with self._database.writing() as write:
            tallies.note_lacking(write, found, is_all=True)
            return tallies.lacking(write.connection) or []


def _has_record(*failures: AttributionFailure) -> sa.Exists:
    return sa.exists().where(
        records.c.trajectory_id == exchanges.c.trajectory_id,
        records.c.model.is_not_distinct_from(exchanges.c.model),
        records.c.attribution_failure.in_([failure.value for failure in failures]),
    )


_HAS_NO_RECORD = exchanges.c.evidence_problem.in_([p.value for p in NO_IDS]) & ~_has_record(
    *_RENDERED
)
_IS_UNATTRIBUTED = records.c.attribution_failure == AttributionFailure.NO_TOKENIZER.value


def _look_through(connection: Connection) -> list[Lacking]:
    """A call or two for each model tell its tokenizer."""
    newest = sa.select(sa.func.max(exchanges.c.id)).group_by(exchanges.c.model)
    samples = sa.select(sa.func.max(records.c.trajectory_id)).where(_IS_UNATTRIBUTED)
    is_sample = exchanges.c.trajectory_id.in_(samples.group_by(records.c.model))
    queries = {
        True: newest.where(is_sample, _has_record(AttributionFailure.NO_TOKENIZER)),
        False: newest.where(_HAS_NO_RECORD),
    }
    return [
        Lacking(call.model, call.base_model, has_ids, 0)
        for has_ids, query in queries.items()
        for key in connection.scalars(query).all()
        if (call := get_exchange(connection, key))
    ]


def _requeue(write: Write, lacking: Lacking) -> None:
    table, waits = (records, _IS_UNATTRIBUTED) if lacking.has_ids else (exchanges, _HAS_NO_RECORD)
    is_its = (table.c.trajectory_id == trajectories.c.id) & (
        table.c.model == column_text(lacking.model)
    )
    mark_stale(write, trajectories.c.revision >= lacking.since, sa.exists().where(is_its, waits))
