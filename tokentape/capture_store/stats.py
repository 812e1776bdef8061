"""Totals over the trajectories that pass a filter."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection, func

from tokentape.capture_store.queries import conditions
from tokentape.capture_store.schema import exchanges, records, trajectories
from tokentape.model.exchange import Status
from tokentape.model.jsonio import JsonObject
from tokentape.model.trajectory import Filters


def collect_stats(connection: Connection, filters: Filters) -> JsonObject:
    chosen = conditions(filters)

    def select(table: sa.Table, *columns: Any) -> sa.Select[*tuple[Any, ...]]:
        source = table if table is trajectories else table.join(trajectories)
        return sa.select(*columns).select_from(source).where(*chosen)

    def total(column: sa.Column[Any]) -> int:
        return int(connection.scalar(select(column.table, func.sum(column))) or 0)

    def count(*where: Any) -> int:
        return connection.scalar(select(trajectories, func.count()).where(*where)) or 0

    def tally(column: sa.Column[Any], *where: Any, amount: Any = None) -> dict[str, int]:
        measure = func.count() if amount is None else func.sum(amount)
        query = select(column.table, column, measure).where(column.is_not(None), *where)
        return {name: int(n) for name, n in connection.execute(query.group_by(column))}

    statuses = tally(exchanges.c.status)
    record_count, with_records = (
        total(trajectories.c.record_count),
        count(trajectories.c.record_count > 0),
    )
    return {
        "trajectories": count(),
        "trajectories_pending": count(trajectories.c.stale),
        "trajectories_failed": count(trajectories.c.build_error.is_not(None)),
        "trajectories_with_gap": count(trajectories.c.has_gap),
        "exchanges": sum(statuses.values()),
        "exchanges_by_status": statuses,
        "evidence_problems": tally(
            exchanges.c.evidence_problem, exchanges.c.status == Status.COMPLETE.value
        ),
        "records": record_count,
        "records_per_trajectory": record_count / with_records if with_records else None,
        "tokens": total(records.c.token_count),
        "loss_tokens": total(records.c.loss_token_count),
        "splits": tally(records.c.split_kind),
        "split_tokens": tally(records.c.split_kind, amount=records.c.repeated_token_count),
        "attribution_failures": tally(records.c.attribution_failure),
    }
