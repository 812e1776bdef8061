"""Rows as Arrow tables, in each format's fixed columns, and back."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from tokentape.model import jsonio
from tokentape.model.images import bytes_in, data_url
from tokentape.model.jsonio import JsonObject, without_nulls
from tokentape.model.names import printable

_OBJECT_BYTES = 256
"""About what one value of a row costs in memory, apart from an array's data."""
_RAGGED = ("sampling_mask",)
_UNIONS = ("chunks",)
"""Lists whose items are of several kinds, and have only their own kind's fields."""


def schema_of(columns: JsonObject) -> Any:
    """`datasets` shows a column as pictures if the schema's metadata has it as such."""
    pictures = {name: _feature(kind) for name, kind in columns.items() if _holds(kind, "image")}
    about = {"huggingface": jsonio.dumps({"info": {"features": pictures}})} if pictures else None
    return pa.schema(_arrow_type(columns), about)


def table_of(columns: JsonObject, rows: Sequence[JsonObject]) -> Any:
    untyped = {name: kind for name, kind in columns.items() if _holds(kind, "json", "image")}
    typed, schema = [row | _typed(row, untyped) for row in rows], schema_of(columns)
    arrays = [_column([row[field.name] for row in typed], field.type) for field in schema]
    return pa.Table.from_arrays(arrays, schema=schema)


def write_page(columns: JsonObject, rows: Sequence[JsonObject], rest: JsonObject) -> memoryview:
    """Return an Arrow stream. Its schema's metadata has `rest`, and which columns hold JSON."""
    about = {"page": jsonio.dumps(rest), "columns": jsonio.dumps(columns)}
    table = table_of(columns, rows).replace_schema_metadata(about)
    # Measured first, since a buffer that grows would be copied again and again.
    _write_stream(table, measure := pa.MockOutputStream())
    _write_stream(table, pa.FixedSizeBufferWriter(buffer := pa.allocate_buffer(measure.size())))
    return memoryview(buffer).cast("B")


def _write_stream(table: Any, sink: Any) -> None:
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


def read_page(stream: bytes) -> JsonObject:
    """Return a page as JSON would give it, but with lists of numbers as numpy arrays."""
    table = pa.ipc.open_stream(stream).read_all()
    about = table.schema.metadata
    columns = jsonio.loads(about[b"columns"])
    parts = (_values(part.to_struct_array(), columns) for part in table.to_batches())
    page: JsonObject = jsonio.loads(about[b"page"])
    return page | {"data": [row for part in parts for row in part]}


def size_of(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return _OBJECT_BYTES + len(value)
    return _OBJECT_BYTES + (value.nbytes if isinstance(value, np.ndarray) else 0)


def _values(array: Any, kind: Any, name: str = "") -> list[Any]:
    values: list[Any]
    if isinstance(kind, str) or name in _RAGGED:
        values = array.to_pylist()
        if kind == "image":
            return [picture and data_url(picture["bytes"]) for picture in values]
        return [text and jsonio.loads_exact(text) for text in values] if kind == "json" else values
    if isinstance(kind, dict):
        fields = [_values(array.field(key), field, key) for key, field in kind.items()]
        values = [dict(zip(kind, one, strict=True)) for one in zip(*fields, strict=True)]
    elif _holds_numbers(kind):
        values = [_numbers(item.values) if item.is_valid else None for item in array]
    else:
        items, ends = _values(array.flatten(), kind[0]), array.offsets.to_numpy()
        items = list(map(without_nulls, items)) if name in _UNIONS else items
        values = [items[start:end] for start, end in pairwise(ends - ends[0])]
    is_there = array.is_valid().to_pylist()
    return [value if there else None for value, there in zip(values, is_there, strict=True)]


def _holds_numbers(kind: Any) -> bool:
    if isinstance(kind, list):
        return _holds_numbers(kind[0])
    return isinstance(kind, str) and kind.startswith(("int", "uint", "float"))


def _numbers(array: Any) -> np.ndarray:
    shape = [len(array)]
    while pa.types.is_list(array.type):
        shape.append(len(inner := array.flatten()) // max(len(array), 1))
        array = inner
    # A copy, since torch warns of an array that cannot be written.
    return np.array(array.to_numpy()).reshape(shape)


def _arrow_type(kind: Any) -> Any:
    if isinstance(kind, dict):
        return pa.struct({name: _arrow_type(field) for name, field in kind.items()})
    if isinstance(kind, list):
        return pa.list_(_arrow_type(kind[0]))
    if kind == "image":
        return _arrow_type({"bytes": "binary", "path": "string"})
    return pa.string() if kind == "json" else pa.type_for_alias(kind)


def _feature(kind: Any) -> Any:
    if isinstance(kind, dict):
        return {name: _feature(field) for name, field in kind.items()}
    if isinstance(kind, list):
        return [_feature(kind[0])]
    value = {"_type": "Value", "dtype": "string" if kind == "json" else kind}
    return {"_type": "Image"} if kind == "image" else value


def _holds(kind: Any, *names: str) -> bool:
    if isinstance(kind, str):
        return kind in names
    return any(_holds(part, *names) for part in (kind.values() if isinstance(kind, dict) else kind))


def _typed(value: Any, kind: Any) -> Any:
    """A column has one type, so what is free-form becomes JSON text."""
    if value is None:
        return None
    if isinstance(kind, dict):
        return {name: _typed(value[name], field) for name, field in kind.items()}
    if isinstance(kind, list):
        return [_typed(item, kind[0]) for item in value]
    if kind == "image":
        return {"bytes": bytes_in(value), "path": None}
    return jsonio.dumps_strict(value).decode() if kind == "json" else value


def _column(values: list[Any], kind: Any) -> Any:
    if any(isinstance(value, np.ndarray) and value.ndim > 1 for value in values):
        return pa.chunked_array([_nested(value, kind) for value in values], kind)
    if values and all(isinstance(value, np.ndarray) for value in values):
        ends = np.cumsum([0, *map(len, values)])
        return pa.ListArray.from_arrays(ends, np.concatenate(values)).cast(kind)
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
