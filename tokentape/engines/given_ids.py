"""The fields in which a Chat request gives ids in place of its messages."""

from typing import Any

from tokentape.model.exchange import TokenIds
from tokentape.model.jsonio import JsonObject, as_object

_INPUT, _TRANSFER, _TRANSFERRED = "input_ids", "kv_transfer_params", "prompt_token_ids"


def as_input(request: JsonObject, ids: TokenIds | list[int]) -> JsonObject | None:
    """SGLang's way. None if the request has taken it already."""
    return {_INPUT: ids} if request.get(_INPUT) is None else None


def as_transfer(request: JsonObject, ids: TokenIds | list[int]) -> JsonObject | None:
    """vLLM's way. None if the request has taken it already."""
    transfer = as_object(request.get(_TRANSFER))
    return None if _TRANSFERRED in transfer else {_TRANSFER: transfer | {_TRANSFERRED: ids}}


def ids_in(request: JsonObject) -> Any:
    """Return what is given in either way, unchecked."""
    return request.get(_INPUT) or as_object(request.get(_TRANSFER)).get(_TRANSFERRED)


def without_ids(request: JsonObject) -> JsonObject:
    rest = {k: v for k, v in as_object(request.get(_TRANSFER)).items() if k != _TRANSFERRED}
    return request | {_INPUT: None, _TRANSFER: rest or None}
