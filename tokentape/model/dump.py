"""An exchange as strict JSON that loses nothing. REST's exchange objects read back the same way."""

import math
from dataclasses import fields
from typing import Any, TypeVar

import numpy as np

from tokentape.model import clock, jsonio
from tokentape.model.exchange import (
    ARRAY_TYPES,
    EXCHANGE_FIELDS,
    GENERATION_FIELDS,
    EvidenceProblem,
    Exchange,
    Generation,
    GroupedBy,
    Protocol,
    Status,
)
from tokentape.model.jsonio import Document, JsonObject, fields_set
from tokentape.model.trajectory import is_reward

_T = TypeVar("_T", Exchange, Generation)

_INFINITE = {math.inf: "Infinity", -math.inf: "-Infinity"}
_BODIES = {"request": "request_body", "response": "response_body", "chat_request": "chat_body"}
_TIMES = ("started_at", "first_byte_at", "ended_at")


def dump_exchange(exchange: Exchange) -> JsonObject:
    """Return plain JSON values. A NaN logprob is null, and an infinite one is a string."""
    dumped = exchange.to_json()
    for generation in dumped["generations"]:
        for name in ARRAY_TYPES:
            if generation[name] is not None:
                generation[name] = _plain(generation[name])
    plain: JsonObject = jsonio.loads_exact(jsonio.dumps_strict(dumped))
    # Only the text can hold a NaN, or the very bytes of a body that is no JSON.
    plain["raw"] = {
        name: body.raw.decode("latin-1")
        for name, attribute in _BODIES.items()
        if (body := getattr(exchange, attribute)) and not _is_strict_json(body.raw)
    }
    return plain


def load_exchange(dumped: Any) -> Exchange:
    """Read what `dump_exchange` or REST gave. Raise ValueError, naming the cause, for all else."""
    if not isinstance(dumped, dict):
        raise ValueError("an exchange must be a JSON object")
    try:
        values = EXCHANGE_FIELDS.load(dumped)
        values |= {name: clock.from_iso(dumped[name]) for name in _TIMES if dumped.get(name)}
        values |= fields_set(dumped, "metadata")
        if (reward := dumped.get("reward")) is not None:
            if not is_reward(reward):
                raise ValueError(f"an exchange's reward must be a finite number, not {reward!r}")
            values["reward"] = float(reward)
        raw = dumped.get("raw") or {}
        for name, attribute in _BODIES.items():
            if name in raw:
                values[attribute] = Document(raw[name].encode("latin-1"))
            elif name != "chat_request" or dumped.get(name) is not None:
                values[attribute] = Document.of(dumped[name])
        values |= {
            "protocol": Protocol(dumped["protocol"]),
            "status": Status(dumped["status"]),
            "grouped_by": GroupedBy(dumped.get("grouped_by", GroupedBy.NEW)),
            "generations": [_load_generation(item) for item in dumped["generations"]],
        }
        return _checked(Exchange(**values))
    except KeyError as error:
        raise ValueError(f"an exchange lacks the field {error}") from None
    except (TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"an exchange is malformed: {error}") from None


def _load_generation(dumped: JsonObject) -> Generation:
    values = GENERATION_FIELDS.load(dumped)
    for name, kind in ARRAY_TYPES.items():
        if values.get(name) is not None:
            values[name] = _array(name, values[name], kind)
    if problem := values.get("evidence_problem"):
        values["evidence_problem"] = EvidenceProblem(problem)
    return _checked(Generation(**values))


def _array(name: str, values: Any, kind: str) -> np.ndarray:
    is_whole = np.dtype(kind).kind == "i"
    if not isinstance(values, list) or (is_whole and values and np.array(values).dtype.kind != "i"):
        raise ValueError(f"{name} must be a list of {'integers' if is_whole else 'numbers'}")
    array = np.array(values, kind)
    is_flat = name.startswith(("top_", "routed_")) or array.ndim == 1
    if not is_flat or (name in ("prompt_token_ids", "token_ids") and (array < 0).any()):
        raise ValueError(f"{name} must be one list, and ids are never negative")
    return array


def _checked(item: _T) -> _T:
    for field in fields(item):
        expected: Any = dict if field.type == JsonObject else field.type
        is_simple = expected in (str, int, bool, dict, str | None, int | None)
        if is_simple and not isinstance(getattr(item, field.name), expected):
            raise ValueError(f"{field.name} has the wrong type")
    return item


def _plain(array: np.ndarray) -> Any:
    if not np.isinf(array).any():
        return array
    return [_plain(item) if array.ndim > 1 else _INFINITE.get(item, float(item)) for item in array]


def _is_strict_json(raw: bytes) -> bool:
    try:
        value = jsonio.loads(raw)
    except ValueError:
        return False
    return jsonio.dumps(value) == jsonio.dumps_strict(value)
