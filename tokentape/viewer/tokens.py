"""A record's tokens as people read them: in labelled stretches, and beside the record they left."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokentape.model.exchange import Exchange, TokenIds
from tokentape.model.record import Record
from tokentape.model.split import SplitKind

TokenTexts = Callable[[Exchange, TokenIds], list[str] | None]
"""Spells each id with the tokenizer of an exchange's model. None means that there is none."""

_BEFORE_SPLIT, _AFTER_SPLIT = 5, 9


@dataclass(frozen=True, slots=True)
class Stretch:
    start: int
    end: int
    kind: str
    """A span's kind; or `prompt` or `sampled`, which is all that the ids prove by themselves."""
    exchange_id: str | None
    message_index: int | None = None


@dataclass(frozen=True, slots=True)
class Side:
    """One record's tokens around a split."""

    number: int
    ids: list[int]
    texts: list[str] | None


@dataclass(frozen=True, slots=True)
class Parting:
    kind: SplitKind
    start: int
    token: int
    sides: tuple[Side, Side]
    """The earlier record, then the one that left it."""


def stretches(record: Record) -> list[Stretch]:
    if record.spans:
        return [
            Stretch(s.start, s.end, s.kind, s.exchange_id, s.message_index) for s in record.spans
        ]
    found, position = [], 0
    for placed in record.generations:
        found.append(Stretch(position, placed.start, "prompt", placed.exchange_id))
        found.append(Stretch(placed.start, placed.end, "sampled", placed.exchange_id))
        position = placed.end
    found.append(Stretch(position, len(record.token_ids), "prompt", None))
    return [stretch for stretch in found if stretch.start < stretch.end]


class Speller:
    """Spells the tokens of one trajectory's records."""

    def __init__(self, token_texts: TokenTexts, exchanges: Sequence[Exchange]) -> None:
        self._token_texts = token_texts
        self._exchanges = {exchange.id: exchange for exchange in exchanges}

    def texts(self, record: Record, part: slice = slice(None)) -> list[str] | None:
        # A trajectory may have been merged or deleted since its records were read.
        known = (self._exchanges.get(placed.exchange_id) for placed in record.generations)
        exchange = next(filter(None, known), None)
        return self._token_texts(exchange, record.token_ids[part]) if exchange else None

    def parting(self, record: Record, records: Sequence[Record]) -> Parting | None:
        split = record.split_reason
        if split is None:
            return None
        part = slice(max(split.token - _BEFORE_SPLIT, 0), split.token + _AFTER_SPLIT)
        sides = {
            one.id: Side(number, one.token_ids[part].tolist(), self.texts(one, part))
            for number, one in enumerate(records, 1)
            if one.id in (split.record_id, record.id)
        }
        return Parting(
            split.kind, part.start, split.token, (sides[split.record_id], sides[record.id])
        )
