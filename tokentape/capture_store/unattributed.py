"""The trajectories whose records wait for a tokenizer."""

import sqlalchemy as sa
from sqlalchemy import Connection

from tokentape.capture_store.database import Write
from tokentape.capture_store.queries import get_exchange
from tokentape.capture_store.records import mark_stale
from tokentape.capture_store.schema import exchanges, records, trajectories
from tokentape.model.exchange import EvidenceProblem, Exchange
from tokentape.model.names import column_text
from tokentape.tokenization.failures import AttributionFailure

_MISSING = [EvidenceProblem.TOKEN_IDS_MISSING.value, EvidenceProblem.PROMPT_IDS_MISSING.value]


def _has_record(*failures: AttributionFailure) -> sa.Exists:
    return sa.exists().where(
        records.c.trajectory_id == exchanges.c.trajectory_id,
        records.c.model.is_not_distinct_from(exchanges.c.model),
        records.c.attribution_failure.in_([failure.value for failure in failures]),
    )


# Without a tokenizer, a call that has no ids gave no record at all.
_HAS_NO_RECORD = exchanges.c.evidence_problem.in_(_MISSING) & ~_has_record(
    AttributionFailure.TOKEN_IDS_MISSING, AttributionFailure.RAW_COMPLETIONS
)
_IS_UNATTRIBUTED = records.c.attribution_failure == AttributionFailure.NO_TOKENIZER.value


def waiting_calls(connection: Connection) -> list[Exchange]:
    """Return a call or two for each model, from which to tell its tokenizer."""
    newest = sa.select(sa.func.max(exchanges.c.id)).group_by(exchanges.c.model)
    # One trajectory for each model first: every worker asks this each minute, of the whole store.
    samples = sa.select(sa.func.max(records.c.trajectory_id)).where(_IS_UNATTRIBUTED)
    is_sample = exchanges.c.trajectory_id.in_(samples.group_by(records.c.model))
    query = sa.union(
        newest.where(is_sample, _has_record(AttributionFailure.NO_TOKENIZER)),
        newest.where(_HAS_NO_RECORD),
    )
    found = (get_exchange(connection, name) for name in connection.scalars(query).all())
    return [exchange for exchange in found if exchange is not None]


def requeue(write: Write, model: str | None) -> None:
    name = column_text(model)
    waiting = sa.union_all(
        sa.select(records.c.trajectory_id).where(records.c.model == name, _IS_UNATTRIBUTED),
        sa.select(exchanges.c.trajectory_id).where(exchanges.c.model == name, _HAS_NO_RECORD),
    )
    mark_stale(write, trajectories.c.id.in_(waiting))
