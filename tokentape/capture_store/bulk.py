"""Statements over many rows, at a cost in Python that hardly grows with their number.

SQLAlchemy would name and convert each parameter of each row, and psycopg send each row by itself.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy import Connection
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from tokentape.capture_store.database import batches
from tokentape.model import jsonio

Values = Mapping[str, Any]

_SQLITE_PARAMETERS = 999
_POSTGRES_TYPES = {
    sa.Text: "text",
    sa.BigInteger: "int8",
    sa.Integer: "int4",
    sa.Boolean: "bool",
    sa.LargeBinary: "bytea",
}
# A seemingly costly plan would also be compiled to machine code, which takes far longer than it.
_BY_INDEX = "SET LOCAL enable_seqscan = off; SET LOCAL jit = off"


class _Json(sa.TypeDecorator[Any]):
    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str:
        return jsonio.dumps(list(value)).decode()


class _Among(FunctionElement[bool]):
    inherit_cache = True


@compiles(_Among, "sqlite")
def _among_on_sqlite(element: _Among, compiler: Any, **options: Any) -> str:
    column, values = (compiler.process(part, **options) for part in element.clauses)
    return f"{column} IN (SELECT value FROM json_each({values}))"


@compiles(_Among, "postgresql")
def _among_on_postgres(element: _Among, compiler: Any, **options: Any) -> str:
    column, values = (compiler.process(part, **options) for part in element.clauses)
    kind = _POSTGRES_TYPES[type(next(iter(element.clauses)).type)]
    return f"{column} = ANY(ARRAY(SELECT json_array_elements_text({values}::json)::{kind}))"


def among(column: sa.ColumnElement[Any], name: str = "keys") -> sa.ColumnElement[bool]:
    """Like `column.in_`, for any number of values, which are given as the parameter `name`."""
    return _Among(column, sa.bindparam(name, type_=_Json))


def use_indexes(connection: Connection) -> None:
    """PostgreSQL scans a table that has outgrown its statistics, as a new one does in seconds."""
    if not _is_sqlite(connection):
        connection.exec_driver_sql(_BY_INDEX)


class Insert(NamedTuple):
    """Rows that have the same keys in the same order."""

    table: sa.Table
    rows: Sequence[Values]


class Update(NamedTuple):
    """Sets each row's values where the columns in `keys` equal its `old_` values, such as `old_id`.

    All rows have the same keys, and none holds bytes.
    """

    table: sa.Table
    keys: Sequence[str]
    rows: Sequence[Values]


def apply(connection: Connection, *changes: Insert | Update) -> None:
    """Make changes that do not touch each other's rows. Give a row before those that refer to it.

    PostgreSQL gets them as one statement. After each one that it answers, this thread has to win
    the interpreter's lock back from the relay, while all replicas wait for the write lock.
    """
    if not (changes := tuple(change for change in changes if change.rows)):
        return
    if _is_sqlite(connection):
        for change in changes:
            if isinstance(change, Insert):
                _insert_on_sqlite(connection, *change)
            else:
                connection.exec_driver_sql(" WHERE ".join(_clauses(change, ":")), list(change.rows))
        return
    parts = [_insertion(*c) if isinstance(c, Insert) else _updating(c) for c in changes]
    steps = ", ".join(f"step{number} AS ({text})" for number, (text, _) in enumerate(parts))
    values = tuple(value for _, some in parts for value in some)
    connection.exec_driver_sql(f"WITH {steps} SELECT", values)


def _defaults(table: sa.Table, row: Values) -> dict[str, Any]:
    return {
        column.name: column.default.arg
        for column in table.c
        if isinstance(column.default, sa.ColumnDefault) and column.name not in row
    }


def _insert_on_sqlite(connection: Connection, table: sa.Table, rows: Sequence[Values]) -> None:
    defaults = _defaults(table, rows[0])
    names, rest = [*rows[0], *defaults], tuple(defaults.values())
    target, marks = f"{table.name} ({', '.join(names)})", f"({','.join('?' * len(names))})"
    # `executemany` would hand the interpreter's lock to the relay and back for each row.
    for some in batches(rows, _SQLITE_PARAMETERS // len(names)):
        values = tuple([value for row in some for value in (*row.values(), *rest)])
        statement = f"INSERT INTO {target} VALUES {','.join([marks] * len(some))}"
        connection.exec_driver_sql(statement, values)


def _insertion(table: sa.Table, rows: Sequence[Values]) -> tuple[str, list[Any]]:
    """Bytes go as one array for each column, and all else as JSON."""
    defaults = _defaults(table, rows[0])
    kinds = {name: _POSTGRES_TYPES[type(table.c[name].type)] for name in (*rows[0], *defaults)}
    binary = [name for name in rows[0] if kinds[name] == "bytea"]
    plain = [name for name in rows[0] if name not in binary]
    arrays = [[row[name] for row in rows] for name in binary]
    if binary:
        rows = [{name: row[name] for name in plain} for row in rows]
    given = ", ".join(f"{name} {kinds[name]}" for name in plain)
    sources = f"json_to_recordset(%s::json) AS ({given})" + ", unnest(%b::bytea[])" * len(binary)
    constants = "".join(f", %s::{kinds[name]}" for name in defaults)
    return (
        f"INSERT INTO {table.name} ({', '.join([*plain, *binary, *defaults])}) "
        f"SELECT *{constants} FROM ROWS FROM ({sources})",
        [*defaults.values(), jsonio.dumps(rows).decode(), *arrays],
    )


def _updating(change: Update) -> tuple[str, list[Any]]:
    table, (key, *_), rows = change
    setting, where = _clauses(change, "given.")
    kinds = {n: _POSTGRES_TYPES[type(table.c[n.removeprefix("old_")].type)] for n in rows[0]}
    given = ", ".join(f"{name} {kind}" for name, kind in kinds.items())
    # The first key again as a list, or a merge join might walk through its whole index.
    listed = f"SELECT json_array_elements_text(%s::json)::{kinds[f'old_{key}']}"
    return (
        f"{setting} FROM json_to_recordset(%s::json) AS given({given}) "
        f"WHERE {where} AND {table.name}.{key} = ANY(ARRAY({listed}))",
        [jsonio.dumps(v).decode() for v in (rows, [row[f"old_{key}"] for row in rows])],
    )


def _clauses(change: Update, source: str) -> tuple[str, str]:
    """Return an UPDATE's beginning and its condition. `source` goes before each given value."""
    table, old = change.table.name, {f"old_{key}": key for key in change.keys}
    new = ", ".join(f"{name} = {source}{name}" for name in change.rows[0] if name not in old)
    where = " AND ".join(f"{table}.{key} = {source}{name}" for name, key in old.items())
    return f"UPDATE {table} SET {new}", where


def _is_sqlite(connection: Connection) -> bool:
    return connection.dialect.name == "sqlite"
