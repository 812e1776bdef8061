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


_WAITS = sa.or_(
    _has_record(AttributionFailure.NO_TOKENIZER),
    # Without a tokenizer, a call that has no ids gave no record at all.
    exchanges.c.evidence_problem.in_(_MISSING)
    & ~_has_record(AttributionFailure.TOKEN_IDS_MISSING, AttributionFailure.RAW_COMPLETIONS),
)


def waiting_calls(connection: Connection) -> list[Exchange]:
    """Return one call for each model, from which to tell its tokenizer."""
    query = sa.select(sa.func.max(exchanges.c.id)).where(_WAITS).group_by(exchanges.c.model)
    found = (get_exchange(connection, name) for name in connection.scalars(query).all())
    return [exchange for exchange in found if exchange is not None]


def requeue(write: Write, model: str | None) -> None:
    is_model = exchanges.c.model.is_not_distinct_from(column_text(model))
    waiting = sa.select(exchanges.c.trajectory_id).where(is_model, _WAITS)
    mark_stale(write, trajectories.c.id.in_(waiting))
