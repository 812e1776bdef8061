"""A record without its token lists.

A rollout that splits on every turn repeats its tokens in each record. Outlines share what they
repeat, so the worker can derive and store them without ever laying those tokens out.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokentape.engines.samples import Sample
from tokentape.model.exchange import Exchange, Experts, Generation, Logprobs, TokenIds, are_known
from tokentape.model.record import (
    Flags,
    LazyRecords,
    Record,
    RecordGeneration,
    RecordHead,
    RecordImage,
    Span,
    TokenFlag,
)
from tokentape.model.split import SplitReason
from tokentape.model.trajectory import TrajectoryInfo
from tokentape.tokenization.histories.tree import History


class Runs(NamedTuple):
    values: Flags
    ends: NDArray[np.int64]

    @classmethod
    def of(cls, values: Sequence[int] | Flags, ends: Sequence[int] | NDArray[np.int64]) -> "Runs":
        """Drop the empty runs and merge equal neighbours, so that equal flags have equal runs."""
        is_filled = np.diff(ends, prepend=0) > 0
        filled, filled_ends = np.asarray(values, np.uint8)[is_filled], np.asarray(ends, np.int64)
        is_last = np.append(filled[1:] != filled[:-1], True)[: len(filled)]
        return cls(filled[is_last], filled_ends[is_filled][is_last])

    @classmethod
    def of_flags(cls, flags: Flags) -> "Runs":
        ends = np.append(np.flatnonzero(flags[1:] != flags[:-1]) + 1, len(flags))[: len(flags)]
        return cls(flags[ends - 1], ends)

    @property
    def length(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0

    @property
    def sizes(self) -> NDArray[np.int64]:
        return np.diff(self.ends, prepend=0)

    def flags(self, start: int = 0) -> Flags:
        """Return the flags of the tokens from `start` on."""
        return np.repeat(self.values, np.diff(self.ends.clip(start), prepend=start))

    def replaced_from(self, start: int, flags: Flags) -> "Runs":
        kept, tail = int(self.ends.searchsorted(start)) + 1, Runs.of_flags(flags)
        return Runs.of(
            np.concatenate([self.values[:kept], tail.values]),
            np.concatenate([self.ends[:kept].clip(max=start), tail.ends + start]),
        )

    def flagged(self, flag: TokenFlag, ranges: Sequence[tuple[int, int]]) -> int:
        """Return how many tokens in the ranges have the flag."""
        so_far = np.cumsum(self.sizes * (self.values & flag.value > 0))
        edges = np.array(ranges, np.int64).reshape(-1, 2)
        before = np.interp(edges, np.append(0, self.ends), np.append(0, so_far))
        return round(float(np.diff(before).sum()))


_AS_IN_THE_RECORD = (
    *("id", "model", "generations", "purpose", "split_reason", "spans"),
    *("content_attribution_complete", "attribution_failure", "edited", "images"),
)


@dataclass(slots=True, eq=False)
class Outline:
    id: str
    model: str | None
    runs: Runs
    generations: list[RecordGeneration]
    purpose: str | None = None
    split_reason: SplitReason | None = None
    spans: list[Span] = field(default_factory=list)
    content_attribution_complete: bool = False
    attribution_failure: str | None = None
    edited: bool = False
    token_ids: TokenIds | None = None
    """Only where the generations do not give them, as with the logprobs."""
    logprobs: Logprobs | None = None
    images: list[RecordImage] = field(default_factory=list)

    @classmethod
    def from_ids(cls, history: History) -> "Outline":
        """What the engine's evidence alone says about a history."""
        exact, stop = TokenFlag.EXACT.value, TokenFlag.STOP.value
        output = (TokenFlag.EXACT | TokenFlag.SAMPLED | TokenFlag.OUTPUT).value
        values, ends, generations = [], [], []
        for position, turn in enumerate(history.turns):
            start, end = len(turn.prompt), turn.length
            sampled = output if turn.sample.is_raw else output | TokenFlag.ASSISTANT.value
            values += [exact, sampled, sampled | stop]
            ends += [start, max(start, end - turn.sample.generation.stop_tokens), end]
            trained = position >= history.first_own
            generations.append(place(*turn.sample, start, end, trained=trained))
        purpose = history.turns[history.first_own].exchange.purpose
        model = history.turns[0].exchange.model
        return cls(history.id, model, Runs.of(values, ends), generations, purpose)

    @classmethod
    def of(cls, record: Record, exchanges: Mapping[str, Exchange]) -> "Outline":
        shared = {name: getattr(record, name) for name in _AS_IN_THE_RECORD}
        outline = cls(runs=Runs.of_flags(record.flags), **shared)
        given = outline.assemble(exchanges)
        if not np.array_equal(given.token_ids, record.token_ids):
            outline.token_ids = record.token_ids
        if not np.array_equal(given.logprobs, record.logprobs, equal_nan=True):
            outline.logprobs = record.logprobs
        return outline

    @property
    def loss_token_count(self) -> int:
        trained = [(max(g.start, 1), max(g.end, 1)) for g in self.generations if g.trained]
        return self.runs.flagged(TokenFlag.SAMPLED, trained)

    @property
    def head(self) -> RecordHead:
        counts = (self.runs.length, self.loss_token_count)
        return RecordHead(self.id, self.purpose, self.split_reason, self.generations, *counts)

    def assemble(self, exchanges: Mapping[str, Exchange]) -> Record:
        placed = [
            (g.start, Sample.of(exchanges[g.exchange_id], g.index).generation)
            for g in self.generations
        ]
        token_ids, logprobs = self.token_ids, self.logprobs
        if token_ids is None:
            last = placed[-1][1] if placed else Generation()
            parts = [ids for ids in (last.prompt_token_ids, last.token_ids) if ids is not None]
            token_ids = np.concatenate(parts) if parts else np.empty(0, np.int32)
        record = Record(
            token_ids=token_ids,
            logprobs=sampled_logprobs(self.runs.length, placed) if logprobs is None else logprobs,
            flags=self.runs.flags(),
            **{name: getattr(self, name) for name in _AS_IN_THE_RECORD},
        )
        add_extras(record, placed)
        return record


def add_extras(record: Record, placed: Sequence[tuple[int, Generation]]) -> None:
    """Give a record the extra evidence that all its generations have."""
    generations = [generation for _, generation in placed]
    ids = [g.top_token_ids for g in generations if g.top_token_ids is not None]
    logprobs = [g.top_logprobs for g in generations if g.top_logprobs is not None]
    if len(ids) == len(logprobs) == len(placed) > 0:
        record.top_token_ids, record.top_logprobs = _stacked(ids, -1), _stacked(logprobs, np.nan)
    masks = [g.sampling_mask_ids for g in generations if g.sampling_mask_ids is not None]
    if len(masks) == len(placed) > 0:
        runs = groupby(np.concatenate(masks).tolist(), lambda token: token >= 0)
        record.sampling_mask = [list(run) for is_row, run in runs if is_row]
    record.routed_experts = _routed_experts(placed, len(record.token_ids) - 1)


def _routed_experts(placed: Sequence[tuple[int, Generation]], length: int) -> Experts | None:
    """A generation's rows end at its last token but one, and may leave out what came before."""
    parts = [
        (start - 1, start - 1 + len(g.token_ids), g.routed_experts)
        for start, g in placed
        if g.routed_experts is not None and g.token_ids is not None
    ]
    if not parts or len(parts) < len(placed) or parts[-1][1] != length:
        return None
    table = np.empty((length, *parts[-1][2].shape[1:]), np.int16)
    parts = [part for part in parts if part[2].shape[1:] == table.shape[1:]]
    missing = length
    for _, end, rows in reversed(parts):
        if 0 <= (first := end - len(rows)) < missing <= end:
            table[first:missing], missing = rows[: missing - first], first
    # A later prefill may route the same token otherwise than when it was sampled.
    for start, end, rows in parts:
        table[start:end] = rows[start - end :]
    return None if missing else table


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
        reward=exchange.reward,
        metadata=exchange.metadata,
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


def lazy_records(
    info: TrajectoryInfo, outlines: Sequence[Outline], exchanges: Mapping[str, Exchange]
) -> LazyRecords:
    """Return the records of outlines that were just built, and are not stored."""
    return LazyRecords(
        info,
        len(outlines),
        lambda ordinal: outlines[ordinal].assemble(exchanges),
        lambda ordinal: outlines[ordinal].head,
    )
