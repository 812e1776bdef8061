"""Reading a Parquet file's rows as JSON objects, a few at a time."""

from collections.abc import Iterator
from datetime import date, time
from decimal import Decimal
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from tokentape.formats.textfiles import InputError
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject

_ROWS_AT_ONCE = 16
_BUFFER_BYTES = 1 << 20


def parquet_rows(file: BinaryIO) -> Iterator[JsonObject]:
    try:
        # With a buffer, a column is read page by page, and not a whole row group at once.
        table = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        kind = pa.struct(list(table.schema_arrow))
        for batch in table.iter_batches(_ROWS_AT_ONCE, use_threads=False):
            yield from (_plain(row, kind) for row in batch.to_pylist())
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(None, f"this Parquet file cannot be read: {error}") from None


def _plain(value: Any, kind: Any) -> Any:
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return jsonio.loads_exact(value)
    if pa.types.is_struct(kind):
        # A struct has the fields of all its rows, and null in those that this one lacks.
        return {f.name: _plain(value[f.name], f.type) for f in kind if value[f.name] is not None}
    if pa.types.is_map(kind):
        return {str(key): _plain(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_plain(item, kind.value_type) for item in value]
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, Decimal):
        return float(value)
    return value.isoformat() if isinstance(value, date | time) else str(value)
