"""A record's tokens as people read them: in labelled stretches, and beside the record they left."""

import codecs
from collections.abc import Callable
from dataclasses import dataclass

from tokentape.capture_store.records import Built
from tokentape.model.record import Record
from tokentape.model.split import SplitKind

TokenBytes = Callable[[str | None, str | None, list[int]], list[bytes] | None]
"""Takes a model, its base model and ids. Returns each id's bytes, or None without a tokenizer."""

_BEFORE_SPLIT, _AFTER_SPLIT = 5, 9


@dataclass(frozen=True, slots=True)
class Stretch:
    start: int
    end: int
    kind: str
    """A span's kind; or `prompt` or `reply`, which is all that the ids prove by themselves."""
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
    advice: str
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
        found.append(Stretch(placed.start, placed.end, "reply", placed.exchange_id))
        position = placed.end
    found.append(Stretch(position, len(record.token_ids), "prompt", None))
    return [stretch for stretch in found if stretch.start < stretch.end]


class Speller:
    """Spells the tokens of one trajectory's records. None means that there is no tokenizer."""

    def __init__(self, token_bytes: TokenBytes, built: Built) -> None:
        self._token_bytes, self._built = token_bytes, built
        self._numbers = {head.id: number for number, head in enumerate(built.records.heads(), 1)}

    def texts(self, record: Record) -> list[str] | None:
        """A character that spans tokens goes to the last of them, and the others are empty."""
        pieces = self._pieces(record, slice(None))
        decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        return None if pieces is None else [decoder.decode(piece) for piece in pieces]

    def parting(self, record: Record) -> Parting | None:
        split = record.split_reason
        if split is None:
            return None
        part = slice(max(split.token - _BEFORE_SPLIT, 0), split.token + _AFTER_SPLIT)

        def side(one: Record) -> Side:
            pieces = self._pieces(one, part)
            texts = (
                None if pieces is None else [p.decode(errors="backslashreplace") for p in pieces]
            )
            return Side(self._numbers[one.id], one.token_ids[part].tolist(), texts)

        sides = side(self._built.records[self._numbers[split.record_id] - 1]), side(record)
        return Parting(split.kind, split.advice, part.start, split.token, sides)

    def _pieces(self, record: Record, part: slice) -> list[bytes] | None:
        exchange = self._built.exchanges[record.generations[0].exchange_id]
        return self._token_bytes(
            exchange.model, exchange.base_model, record.token_ids[part].tolist()
        )
