"""Rows as Parquet. Each format has fixed columns, so that all its files read as one table."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow.parquet as pq

from tokentape.formats.arrow import schema_of, size_of, table_of
from tokentape.model.jsonio import JsonObject

_ROW_GROUP_BYTES = 16 << 20


def write_parquet(
    file: Any, columns: JsonObject, rows: Iterable[JsonObject], file_bytes: int
) -> int:
    """Write the rows, holding only one row group at a time, and return how many there were."""
    count = 0
    with pq.ParquetWriter(file, schema_of(columns), compression="zstd") as writer:
        for group in _row_groups(rows, min(file_bytes, _ROW_GROUP_BYTES)):
            writer.write_table(table_of(columns, group))
            count += len(group)
    return count


def _row_groups(rows: Iterable[JsonObject], limit: int) -> Iterator[list[JsonObject]]:
    group: list[JsonObject] = []
    size = 0
    for row in rows:
        group.append(row)
        size += size_of(row)
        if size >= limit:
            yield group
            group, size = [], 0
    if group:
        yield group
