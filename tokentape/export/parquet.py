"""Rows as Parquet. Each format has fixed columns, so that all its files read as one table."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import printable

_ROW_GROUP_BYTES = 16 << 20
_OBJECT_BYTES = 256
"""About what one value of a row costs in memory, apart from an array's data."""


def write_parquet(
    file: Any, columns: JsonObject, rows: Iterable[JsonObject], file_bytes: int
) -> int:
    """Write the rows, holding only one row group at a time, and return how many there were."""
    schema = pa.schema(_arrow_type(columns))
    free_form = {name: kind for name, kind in columns.items() if _has_json(kind)}
    typed = (row | _as_text(row, free_form) for row in rows)
    count = 0
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for group in _row_groups(typed, min(file_bytes, _ROW_GROUP_BYTES)):
            arrays = [_column([row[field.name] for row in group], field.type) for field in schema]
            writer.write_table(pa.Table.from_arrays(arrays, schema=schema))
            count += len(group)
    return count


def _arrow_type(kind: Any) -> Any:
    if isinstance(kind, dict):
        return pa.struct({name: _arrow_type(field) for name, field in kind.items()})
    if isinstance(kind, list):
        return pa.list_(_arrow_type(kind[0]))
    return pa.string() if kind == "json" else pa.type_for_alias(kind)


def _row_groups(rows: Iterable[JsonObject], limit: int) -> Iterator[list[JsonObject]]:
    group: list[JsonObject] = []
    size = 0
    for row in rows:
        group.append(row)
        size += _size(row)
        if size >= limit:
            yield group
            group, size = [], 0
    if group:
        yield group


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return _OBJECT_BYTES + (value.nbytes if isinstance(value, np.ndarray) else 0)


def _has_json(kind: Any) -> bool:
    if isinstance(kind, str):
        return kind == "json"
    return any(map(_has_json, kind.values() if isinstance(kind, dict) else kind))


def _as_text(value: Any, kind: Any) -> Any:
    """A column has one type, so what is free-form becomes JSON text."""
    if value is None:
        return None
    if isinstance(kind, dict):
        return {name: _as_text(value[name], field) for name, field in kind.items()}
    if isinstance(kind, list):
        return [_as_text(item, kind[0]) for item in value]
    return jsonio.dumps_strict(value).decode() if kind == "json" else value


def _column(values: list[Any], kind: Any) -> Any:
    if any(isinstance(value, np.ndarray) and value.ndim > 1 for value in values):
        return pa.chunked_array([_nested(value, kind) for value in values], kind)
    try:
        return pa.array(values, kind)
    except UnicodeEncodeError:
        return pa.array(_encodable(values), kind)


def _nested(array: np.ndarray | None, kind: Any) -> Any:
    """Arrow reads only flat arrays, and going through lists would cost 30 bytes a number."""
    if array is None:
        return pa.nulls(1, kind)
    nested = pa.array(array.ravel())
    for depth in reversed(range(array.ndim)):
        ends = np.arange(np.prod(array.shape[:depth], dtype=int) + 1) * array.shape[depth]
        nested = pa.ListArray.from_arrays(ends, nested)
    return nested.cast(kind)


def _encodable(value: Any) -> Any:
    """Parquet's text is UTF-8, which has no lone surrogates."""
    if isinstance(value, dict):
        return {key: _encodable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_encodable, value))
    return printable(value) if isinstance(value, str) else value
