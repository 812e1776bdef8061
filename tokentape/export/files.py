"""Writing rows to Parquet or JSONL."""

from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import Any, BinaryIO

from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import printable

_ROW_GROUP_TOKENS = 1_000_000


class FileType(StrEnum):
    PARQUET = "parquet"
    JSONL = "jsonl"


def write_rows(file: BinaryIO, file_type: FileType, rows: Iterable[JsonObject]) -> None:
    if file_type is FileType.JSONL:
        file.writelines(jsonio.dumps_strict(row) + b"\n" for row in rows)
        return
    import pyarrow as pa  # Slow to import, and only this needs it.
    import pyarrow.parquet as pq

    schema = _record_schema(pa)
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for group in _row_groups(rows):
            writer.write_table(pa.Table.from_pylist(group, schema))


def _row_groups(rows: Iterable[JsonObject]) -> Iterator[list[JsonObject]]:
    group: list[JsonObject] = []
    tokens = 0
    for row in rows:
        group.append(_for_parquet(row))
        tokens += len(row["token_ids"])
        if tokens >= _ROW_GROUP_TOKENS:
            yield group
            group, tokens = [], 0
    if group:
        yield group


def _for_parquet(row: JsonObject) -> JsonObject:
    """Columns have one type, so what is free-form becomes JSON text."""
    generations = [
        generation
        | {name: _json_text(generation[name]) for name in ("sampling", "weight_versions")}
        for generation in row["generations"]
    ]
    return row | {"model": row["model"] and printable(row["model"]), "generations": generations}


def _json_text(value: Any) -> str | None:
    return None if value is None else jsonio.dumps_strict(value).decode()


def _record_schema(pa: Any) -> Any:
    text, number = pa.string(), pa.int64()
    extent = {"start": number, "end": number, "exchange_id": text}
    generation = extent | {"index": number, "trained": pa.bool_()}
    for name in ("finish_reason", "evidence_problem", "sampling", "weight_versions"):
        generation[name] = text
    return pa.schema(
        {
            "id": text,
            "revision": number,
            "trajectory_id": text,
            "record_count": number,
            **dict.fromkeys(("run", "group", "model", "purpose"), text),
            "reward": pa.float64(),
            "token_ids": pa.list_(pa.int32()),
            "logprobs": pa.list_(pa.float64()),
            "flags": pa.list_(pa.uint8()),
            "loss_mask": pa.list_(pa.uint8()),
            "generations": pa.list_(pa.struct(generation | {"logprobs_mode": text})),
            "content_attribution_complete": pa.bool_(),
            "attribution_failure": text,
            "spans": pa.list_(pa.struct(extent | {"kind": text, "message_index": number})),
            "edited": pa.bool_(),
            "top_token_ids": pa.list_(pa.list_(pa.int32())),
            "top_logprobs": pa.list_(pa.list_(pa.float64())),
            "routed_experts": pa.list_(pa.list_(pa.list_(pa.int32()))),
            "split_reason": pa.struct(
                {"kind": text, "token": number, "record_id": text, "advice": text}
            ),
        }
    )
