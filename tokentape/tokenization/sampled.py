"""What the engine's evidence alone says about a record's tokens."""

from collections.abc import Iterable, Sequence

import numpy as np

from tokentape.model.exchange import Exchange, Generation, Logprobs, are_known
from tokentape.model.record import Record, RecordGeneration


def add_extras(record: Record, placed: Sequence[tuple[int, Generation]]) -> None:
    """Give a record the top logprobs and routed experts that all its generations have."""
    generations = [generation for _, generation in placed]
    ids = [g.top_token_ids for g in generations if g.top_token_ids is not None]
    logprobs = [g.top_logprobs for g in generations if g.top_logprobs is not None]
    if len(ids) == len(logprobs) == len(placed) > 0:
        record.top_token_ids, record.top_logprobs = _stacked(ids, -1), _stacked(logprobs, np.nan)
    routed = [(start, g.routed_experts) for start, g in placed if g.routed_experts is not None]
    if len(routed) == len(placed) > 0 and len(routed[-1][1]) == len(record.token_ids) - 1:
        record.routed_experts = routed[-1][1].copy()
        # A later prefill may route the same token otherwise than when it was sampled.
        for start, experts in routed[:-1]:
            if experts.shape[1:] == record.routed_experts.shape[1:]:
                record.routed_experts[start - 1 : len(experts)] = experts[start - 1 :]


def _stacked(tables: Sequence[np.ndarray], filler: float) -> np.ndarray:
    width = max(table.shape[1] for table in tables)
    return np.concatenate(
        [np.pad(t, ((0, 0), (0, width - t.shape[1])), constant_values=filler) for t in tables]
    )


def place(
    exchange: Exchange, generation: Generation, start: int, end: int, *, trained: bool
) -> RecordGeneration:
    return RecordGeneration(
        start=start,
        end=end,
        exchange_id=exchange.id,
        index=generation.index,
        trained=trained,
        finish_reason=generation.finish_reason,
        evidence_problem=generation.evidence_problem,
        sampling=exchange.sampling,
        weight_versions=generation.weight_versions,
        logprobs_mode=exchange.logprobs_mode,
    )


def sampled_logprobs(length: int, placed: Iterable[tuple[int, Generation]]) -> Logprobs:
    """Lay out the logprobs of generations whose outputs start at the given positions."""
    logprobs = np.full(length, np.nan)
    # Newest first, so that a later score of the prompt never replaces a sampled logprob.
    for start, generation in reversed(list(placed)):
        scored, sampled, ids = generation.prompt_logprobs, generation.logprobs, generation.token_ids
        if scored is not None and len(scored) == start <= length:
            logprobs[:start] = scored
        if ids is not None and start + len(ids) <= length:
            is_aligned = sampled is not None and len(sampled) == len(ids)
            logprobs[start : start + len(ids)] = sampled if is_aligned else np.nan
    logprobs[~are_known(logprobs)] = np.nan
    return logprobs
