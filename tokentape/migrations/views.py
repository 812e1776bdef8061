"""The views that users query with SQL. Their columns are public, and new ones go at the end.

No revision names them. They are taken off the tables before the revisions run and put back after,
so a revision may change any table. A change here needs a revision too, even an empty one.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa
from sqlalchemy import Connection

_IS_CURRENT = "t.built_revision = t.exchanges_revision"

# Each view's tables, and each column's kind and source.
_VIEWS = {
    "tokentape_trajectories": (
        "trajectories t",
        {
            "id": ("text", "t.id"),
            "name": ("text", "coalesce(t.name, t.id)"),
            "run": ("text", "t.run"),
            "group_name": ("text", "t.group_name"),
            "reward": ("real", "t.reward"),
            "metrics": ("json", "t.metrics"),
            "metadata": ("json", "t.metadata"),
            "finished": ("truth", "t.finished"),
            "has_gap": ("truth", "t.has_gap"),
            "set_aside": ("text", "t.set_aside"),
            "created_at": ("time", "t.created_at"),
            "updated_at": ("time", "t.updated_at"),
            "revision": ("count", "t.revision"),
            "call_count": ("count", "SELECT count(id) FROM exchanges WHERE trajectory_id = t.id"),
            "record_count": ("count", f"CASE WHEN {_IS_CURRENT} THEN t.record_count END"),
            "token_count": ("count", f"CASE WHEN {_IS_CURRENT} THEN t.token_count END"),
            "is_indexed": ("truth", "t.indexed_revision >= t.exchanges_revision"),
        },
    ),
    "tokentape_calls": (
        "exchanges e",
        {
            "id": ("text", "e.id"),
            "trajectory_id": ("text", "e.trajectory_id"),
            "parent_id": ("text", "e.parent_id"),
            "response_id": ("text", "e.response_id"),
            "thread": ("text", "e.thread"),
            "protocol": ("text", "e.protocol"),
            "model": ("text", "e.model"),
            "status": ("text", "e.status"),
            "evidence_problem": ("text", "e.evidence_problem"),
            "started_at": ("time", "e.started_at"),
            "ended_at": ("time", "e.ended_at"),
            "seconds": ("seconds", "e.ended_at - e.started_at"),
            "reward": ("real", "e.reward"),
            "metadata": ("json", "e.metadata"),
        },
    ),
    "tokentape_generations": (
        "generations g JOIN exchanges e ON e.id = g.exchange_id",
        {
            "call_id": ("text", "g.exchange_id"),
            "ordinal": ("count", "g.ordinal"),
            "trajectory_id": ("text", "e.trajectory_id"),
            "model": ("text", "e.model"),
            "prompt_tokens": ("count", "g.prompt_tokens"),
            "completion_tokens": ("count", "g.completion_tokens"),
            "finish_reason": ("text", "g.finish_reason"),
            "started_at": ("time", "e.started_at"),
            "first_byte_seconds": ("seconds", "g.first_byte_at - e.started_at"),
            "seconds": ("seconds", "e.ended_at - e.started_at"),
        },
    ),
    "tokentape_records": (
        f"records r JOIN trajectories t ON t.id = r.trajectory_id AND {_IS_CURRENT}",
        {
            "id": ("text", "r.id"),
            "trajectory_id": ("text", "r.trajectory_id"),
            "ordinal": ("count", "r.ordinal"),
            "model": ("text", "r.model"),
            "token_count": ("count", "r.token_count"),
            "loss_token_count": ("count", "r.loss_token_count"),
            "split_kind": ("text", "r.split_kind"),
            "attribution_failure": ("text", "r.attribution_failure"),
        },
    ),
}

_KINDS = {
    "sqlite": {
        "text": "{0}",
        "json": "CAST(({0}) AS TEXT)",
        "real": "nullif(quote({0}), 'NULL')",  # With all its digits.
        "count": "({0})",
        "truth": "({0})",
        "seconds": "({0}) / 1e6",
        "time": "CAST(strftime('%Y-%m-%dT%H:%M:%S', {0} / 1000000, 'unixepoch') "
        "|| printf('.%06dZ', {0} % 1000000) AS TEXT)",
    },
    "postgresql": {
        "text": "({0})",
        # Not jsonb, which refuses some valid JSON and would then fail the whole query.
        "json": "convert_from({0}, 'UTF8') COLLATE \"default\"",
        "real": "({0})",
        "count": "CAST(({0}) AS bigint)",
        "truth": "({0})",
        "seconds": "CAST(({0}) AS double precision) / 1e6",
        "time": "timestamptz 'epoch' + {0} * interval '1 microsecond'",
    },
}
# DuckDB runs a SQLite view's SQL itself. One that it cannot run it leaves to SQLite, and then reads
# every column as text. So each view is two: SQLite's own SQL inside, and around it casts for both.
_OUTER_TYPES = {"real": "DOUBLE", "seconds": "DOUBLE", "count": "BIGINT", "truth": "BIGINT"}
_EMPTY_COLUMNS = {
    "sqlite": """SELECT group_concat('NULL AS "' || name || '"') FROM pragma_table_info(:name)""",
    "postgresql": "SELECT string_agg(format('NULL::%s AS %I', format_type(atttypid, atttypmod), "
    "attname), ', ' ORDER BY attnum) FROM pg_attribute "
    "WHERE attrelid = to_regclass(:name) AND attnum > 0",
}


@contextmanager
def views_set_aside(connection: Connection) -> Iterator[None]:
    """They are emptied and not dropped, which keeps users' grants and their own views on them."""
    dialect = connection.dialect.name
    for name in _VIEWS:
        if empty := connection.scalar(sa.text(_EMPTY_COLUMNS[dialect]), {"name": name}):
            _replace(connection, name, empty)
        if dialect == "sqlite":
            connection.exec_driver_sql(f"DROP VIEW IF EXISTS _{name}")
    yield
    for name, (tables, columns) in _VIEWS.items():
        listed = ", ".join(
            f'{_KINDS[dialect][kind].format(source)} AS "{column}"'
            for column, (kind, source) in columns.items()
        )
        if dialect == "sqlite":
            _replace(connection, f"_{name}", f"{listed} FROM {tables}")
            tables, listed = f"_{name}", ", ".join(_cast(c, columns[c][0]) for c in columns)
        _replace(connection, name, f"{listed} FROM {tables}")


def _cast(column: str, kind: str) -> str:
    is_cast = kind in _OUTER_TYPES
    return f'CAST("{column}" AS {_OUTER_TYPES[kind]}) AS "{column}"' if is_cast else f'"{column}"'


def _replace(connection: Connection, name: str, selection: str) -> None:
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql(f"DROP VIEW IF EXISTS {name}")
        connection.exec_driver_sql(f"CREATE VIEW {name} AS SELECT {selection}")
    else:
        connection.exec_driver_sql(f"CREATE OR REPLACE VIEW {name} AS SELECT {selection}")
