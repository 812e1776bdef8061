"""Reading the evidence that is captured only on request: top logprobs and routed experts."""

import base64
import io
from typing import Any

import numpy as np

from tokentape.engines.evidence import ids_in_pieces, read_logprobs
from tokentape.model.exchange import Generation
from tokentape.model.jsonio import JsonObject, as_object, objects

EXPERTS_PER_TOKEN = "_experts_per_token"
"""A key that the relay adds to the request for the reader alone. SGLang sends no shape."""


def read_extras(
    generation: Generation, request: JsonObject, response: JsonObject, choice: JsonObject
) -> None:
    """Add what a choice holds of either, if it lines up with the generation's ids."""
    if generation.token_ids is None or generation.prompt_token_ids is None:
        return
    try:
        _set_top(generation, _top_rows(request, choice)[-len(generation.token_ids) :])
        if per_token := request.get(EXPERTS_PER_TOKEN):
            rows = len(generation.prompt_token_ids) + len(generation.token_ids) - 1
            generation.routed_experts = _experts(generation, response, choice, rows, per_token)
    except (ValueError, TypeError, LookupError, EOFError, OverflowError):
        return  # They stay unset, and the ids and logprobs are none the worse.


def _top_rows(request: JsonObject, choice: JsonObject) -> list[list[tuple[Any, Any]]]:
    """Return (id, logprob) pairs for each position, or nothing if the tokens come without ids."""
    if triples := as_object(choice.get("meta_info")).get("output_top_logprobs"):
        return [[(token_id, logprob) for logprob, token_id, _ in row] for row in triples]
    logprobs = as_object(choice.get("logprobs"))
    entries = logprobs.get("content")
    if entries and as_object(entries[0]).get("top_logprobs"):
        rows = [{top["token"]: top["logprob"] for top in e["top_logprobs"]} for e in entries]
        count = request.get("top_logprobs")
    else:
        rows, count = objects(logprobs.get("top_logprobs")), request.get("logprobs")
    if not rows or not count or ids_in_pieces(list(rows[0])) is None:
        return []
    # vLLM's Completions add the sampled token to the top ones.
    pairs = (zip(ids_in_pieces(list(row)) or (), row.values(), strict=True) for row in rows)
    return [sorted(row, key=lambda pair: -pair[1])[:count] for row in pairs]


def _set_top(generation: Generation, rows: list[list[tuple[Any, Any]]]) -> None:
    if generation.token_ids is None or len(rows) != len(generation.token_ids):
        return
    shape = (len(rows), max(map(len, rows)))
    ids, logprobs = np.full(shape, -1, np.int32), np.full(shape, np.nan)
    for position, row in enumerate(rows):
        ids[position, : len(row)] = [token_id for token_id, _ in row]
        logprobs[position, : len(row)] = read_logprobs([logprob for _, logprob in row])
    generation.top_token_ids, generation.top_logprobs = ids, logprobs


def _experts(
    generation: Generation, response: JsonObject, choice: JsonObject, rows: int, per_token: int
) -> np.ndarray | None:
    if encoded := choice.get("routed_experts"):
        experts = np.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False)
        return experts.astype(np.int16) if experts.ndim == 3 and len(experts) == rows else None
    encoded = as_object(choice.get("meta_info")).get("routed_experts")
    if not encoded and generation.index == 0:
        encoded = as_object(response.get("sglext")).get("routed_experts")
    if not encoded:
        return None
    flat = np.frombuffer(base64.b64decode(encoded), "<i4")
    return flat.reshape(rows, -1, per_token).astype(np.int16)
