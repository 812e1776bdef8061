"""Rows as Parquet. Each format has fixed columns, so that all its files read as one table."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokentape.formats.options import Format
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import printable

_ROW_GROUP_BYTES = 16 << 20
_OBJECT_BYTES = 256
"""About what one value of a row costs in memory, apart from an array's data."""

_TEXT, _NUMBER, _REAL, _BOOL = pa.string(), pa.int64(), pa.float64(), pa.bool_()
_IDS, _MASK, _REALS = pa.list_(pa.int32()), pa.list_(pa.uint8()), pa.list_(_REAL)
_EXPERTS = pa.list_(pa.list_(_IDS))
_EXTENT = {"start": _NUMBER, "end": _NUMBER, "exchange_id": _TEXT}
_FREE_FORM = ("sampling", "weight_versions")


def _tensor(kind: Any) -> Any:
    return pa.struct({"data": pa.list_(kind), "dtype": _TEXT, "shape": pa.list_(_NUMBER)})


_LABELS = {
    **{"id": _TEXT, "revision": _NUMBER, "trajectory_id": _TEXT},
    **{"run": _TEXT, "group": _TEXT, "model": _TEXT, "reward": _REAL},
}
_POLICY = {
    "advantage": _REAL,
    "weight_versions": pa.list_(_TEXT),
    "logprobs_mode": _TEXT,
    "sampling": pa.list_(_TEXT),
}
_TOP = {"top_token_ids": pa.list_(_IDS), "top_logprobs": pa.list_(_REALS)}
_COLUMNS: dict[Format, JsonObject] = {
    Format.RECORDS: {
        "record_count": _NUMBER,
        "purpose": _TEXT,
        "token_ids": _IDS,
        "logprobs": _REALS,
        "flags": _MASK,
        "loss_mask": _MASK,
        "generations": pa.list_(
            pa.struct(
                _EXTENT
                | {"index": _NUMBER, "trained": _BOOL}
                | dict.fromkeys(("finish_reason", "evidence_problem", *_FREE_FORM), _TEXT)
                | {"logprobs_mode": _TEXT}
            )
        ),
        "content_attribution_complete": _BOOL,
        "attribution_failure": _TEXT,
        "spans": pa.list_(pa.struct(_EXTENT | {"kind": _TEXT, "message_index": _NUMBER})),
        "edited": _BOOL,
        "routed_experts": _EXPERTS,
        "split_reason": pa.struct(
            {"kind": _TEXT, "token": _NUMBER, "record_id": _TEXT, "advice": _TEXT}
        ),
    },
    Format.TRL_SFT: {"input_ids": _IDS, "labels": _IDS},
    Format.TRL_GRPO: {
        "prompt_ids": _IDS,
        "completion_ids": _IDS,
        "logprobs": _REALS,
        "env_mask": _MASK,
    },
    Format.VERL: {
        "prompt_ids": _IDS,
        "response_ids": _IDS,
        "response_mask": _MASK,
        "response_logprobs": _REALS,
        "reward_score": _REAL,
        "num_turns": _NUMBER,
        "metrics": pa.struct({"generate_sequences": _REAL}),
        "routed_experts": _EXPERTS,
    },
    Format.SLIME: {
        "tokens": _IDS,
        "response_length": _NUMBER,
        "loss_mask": _MASK,
        "rollout_log_probs": _REALS,
        "status": _TEXT,
        **dict.fromkeys(("index", "rollout_id", "group_index"), _NUMBER),
        "rollout_routed_experts": _EXPERTS,
    },
    Format.TINKER: {
        "model_input": pa.struct({"chunks": pa.list_(pa.struct({"type": _TEXT, "tokens": _IDS}))}),
        "loss_fn_inputs": pa.struct(
            {"target_tokens": _tensor(_NUMBER)}
            | dict.fromkeys(("logprobs", "advantages"), _tensor(pa.float32()))
        ),
    },
}


def write_parquet(file: Any, format: Format, rows: Iterable[JsonObject], file_bytes: int) -> int:
    """Write the rows, holding only one row group at a time, and return how many there were."""
    schema = pa.schema(_LABELS | (_POLICY if format.is_rl else {}) | _COLUMNS[format] | _TOP)
    count = 0
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for group in _row_groups(map(_typed, rows), min(file_bytes, _ROW_GROUP_BYTES)):
            columns = [_column([row[field.name] for row in group], field.type) for field in schema]
            writer.write_table(pa.Table.from_arrays(columns, schema=schema))
            count += len(group)
    return count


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


def _typed(row: JsonObject) -> JsonObject:
    """A column has one type, so what is free-form becomes JSON text."""
    for generation in row.get("generations", ()):
        for name in _FREE_FORM:
            if generation[name] is not None:
                generation[name] = _json_text(generation[name])
    if "sampling" in row:
        row["sampling"] = list(map(_json_text, row["sampling"]))
    return row


def _json_text(value: Any) -> str:
    return jsonio.dumps_strict(value).decode()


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
