"""Statements over many rows, at a cost in Python that hardly grows with their number.

SQLAlchemy would name and convert each parameter of each row, and psycopg send each row by itself.
"""

from collections.abc import Mapping, Sequence
from typing import Any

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


def insert(connection: Connection, table: sa.Table, rows: Sequence[Values]) -> None:
    """Insert rows that have the same keys in the same order."""
    if not rows:
        return
    defaults = {
        column.name: column.default.arg
        for column in table.c
        if isinstance(column.default, sa.ColumnDefault) and column.name not in rows[0]
    }
    names, rest = [*rows[0], *defaults], tuple(defaults.values())
    target = f"{table.name} ({', '.join(names)})"
    if _is_sqlite(connection):
        # `executemany` would hand the interpreter's lock to the relay and back for each row.
        marks = f"({','.join('?' * len(names))})"
        for some in batches(rows, _SQLITE_PARAMETERS // len(names)):
            values = tuple([value for row in some for value in (*row.values(), *rest)])
            statement = f"INSERT INTO {target} VALUES {','.join([marks] * len(some))}"
            connection.exec_driver_sql(statement, values)
        return
    statement, base = f"COPY {target} FROM STDIN (FORMAT BINARY)", connection.dialect.loaded_dbapi
    driver: Any = connection.connection.driver_connection
    try:
        with driver.cursor() as cursor, cursor.copy(statement) as copy:
            copy.set_types([_POSTGRES_TYPES[type(table.c[name].type)] for name in names])
            for row in rows:
                copy.write_row((*row.values(), *rest))
    except base.Error as error:
        if driver.closed:
            connection.invalidate()
        raise sa.exc.DBAPIError.instance(
            statement, None, error, base.Error, connection_invalidated=driver.closed
        ) from error


def update(
    connection: Connection, table: sa.Table, keys: Sequence[str], rows: Sequence[Values]
) -> None:
    """Set each row's values where the columns in `keys` equal its `old_` values, such as `old_id`.

    All rows have the same keys, and none holds bytes.
    """
    if not rows:
        return
    columns = {f"old_{key}": key for key in keys}
    new = [name for name in rows[0] if name not in columns]
    source = ":" if _is_sqlite(connection) else "given."
    change = f"UPDATE {table.name} SET {', '.join(f'{name} = {source}{name}' for name in new)}"
    where = " AND ".join(f"{table.name}.{key} = {source}{old}" for old, key in columns.items())
    if _is_sqlite(connection):
        connection.exec_driver_sql(f"{change} WHERE {where}", list(rows))
        return
    kinds = {name: _POSTGRES_TYPES[type(table.c[columns.get(name, name)].type)] for name in rows[0]}
    given = ", ".join(f"{name} {kind}" for name, kind in kinds.items())
    # The first key again as a list, or a merge join might walk through its whole index.
    listed = f"SELECT json_array_elements_text(%s::json)::{kinds[f'old_{keys[0]}']}"
    connection.exec_driver_sql(
        f"{change} FROM json_to_recordset(%s::json) AS given({given}) "
        f"WHERE {where} AND {table.name}.{keys[0]} = ANY(ARRAY({listed}))",
        tuple(jsonio.dumps(v).decode() for v in (rows, [row[f"old_{keys[0]}"] for row in rows])),
    )


def _is_sqlite(connection: Connection) -> bool:
    return connection.dialect.name == "sqlite"
