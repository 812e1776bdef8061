"""A record without its token lists.

A rollout that splits on every turn repeats its tokens in each record. Outlines share what they
repeat, so the worker can derive and store them without ever laying those tokens out.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tokentape.model.exchange import Exchange, Generation, Logprobs, Protocol, TokenIds
from tokentape.model.record import Record, RecordGeneration, Span, TokenFlag
from tokentape.model.split import SplitReason
from tokentape.tokenization.histories import History
from tokentape.tokenization.runs import Runs
from tokentape.tokenization.sampled import add_extras, place, sampled_logprobs

_AS_IN_THE_RECORD = (
    *("id", "model", "generations", "purpose", "split_reason", "spans"),
    *("content_attribution_complete", "attribution_failure", "edited"),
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

    @classmethod
    def from_ids(cls, history: History) -> "Outline":
        """What the engine's evidence alone says about a history."""
        exact, stop = TokenFlag.EXACT.value, TokenFlag.STOP.value
        drawn = (TokenFlag.EXACT | TokenFlag.SAMPLED | TokenFlag.OUTPUT).value
        values, ends, generations = [], [], []
        for position, turn in enumerate(history.turns):
            start, end = len(turn.prompt), turn.length
            is_raw = turn.exchange.protocol is Protocol.COMPLETIONS
            sampled = drawn if is_raw else drawn | TokenFlag.ASSISTANT.value
            values += [exact, sampled, sampled | stop]
            ends += [start, max(start, end - turn.generation.stop_tokens), end]
            trained = position >= history.first_own
            generations.append(place(*turn.source, start, end, trained=trained))
        purpose = history.turns[history.first_own].exchange.purpose
        return cls(history.id, history.model, Runs.of(values, ends), generations, purpose)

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

    def assemble(self, exchanges: Mapping[str, Exchange]) -> Record:
        placed = [
            (g.start, generation_of(exchanges[g.exchange_id], g.index)) for g in self.generations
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


def generation_of(exchange: Exchange, index: int) -> Generation:
    return next(generation for generation in exchange.generations if generation.index == index)
