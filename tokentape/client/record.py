"""A record as the library hands it out."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tokentape.client.documents import dump_labels, load_labels, reading
from tokentape.client.errors import AttributionError, advised
from tokentape.model import jsonio, record
from tokentape.model.arrays import shared_prefix_length
from tokentape.model.exchange import ARRAY_TYPES
from tokentape.model.images import shared_with_media
from tokentape.model.jsonio import JsonObject
from tokentape.model.record import (
    IMAGE_FIELDS,
    RECORD_GENERATION_FIELDS,
    SPAN_FIELDS,
    RecordGeneration,
    RecordImage,
    Span,
    SpanKind,
    TokenFlag,
)
from tokentape.model.split import SplitReason

_ARRAY_TYPES = ARRAY_TYPES | {"flags": "u1"}
_LABELS = ("reward", "metrics", "metadata")


@dataclass(slots=True, eq=False, repr=False)
class Record(record.Record):
    """A tokenized history. `metrics` and `metadata` are its trajectory's."""

    @classmethod
    def _of(cls, built: record.Record, **changes: Any) -> Self:
        return cls(**{f.name: getattr(built, f.name) for f in fields(built)} | changes)

    def mask(self, flag: TokenFlag) -> NDArray[np.uint8]:
        """Return 1 for each token that has all of `flag`."""
        return np.asarray(self.flags & flag.value == flag.value, np.uint8)

    def content_mask(self) -> NDArray[np.uint8]:
        """Return 1 for each token of a message's body, or raise if that is unproved or empty."""
        if not self.content_attribution_complete:
            cause = f"The content of {self.id} is not proved: {self.attribution_failure}."
            raise AttributionError(advised(cause, self.attribution_failure))
        mask = self.mask(TokenFlag.CONTENT)
        if not mask.any():
            raise AttributionError(f"No token of {self.id} is content.")
        return mask

    def to_json(self) -> JsonObject:
        """Return strict JSON values, as REST has them: an unknown logprob is null."""
        dumped: JsonObject = jsonio.loads(jsonio.dumps_strict(record.Record.to_json(self)))
        return dumped | dump_labels(**{name: getattr(self, name) for name in _LABELS})

    @classmethod
    def from_json(cls, dumped: JsonObject | str | bytes) -> Self:
        with reading("record", dumped) as given:
            values = {f.name: given[f.name] for f in fields(cls) if f.name in given}
            for name in values.keys() & _ARRAY_TYPES:
                if values[name] is not None:
                    values[name] = np.array(values[name], _ARRAY_TYPES[name])
            generations = map(RECORD_GENERATION_FIELDS.load, given["generations"])
            values["generations"] = [RecordGeneration(**item) for item in generations]
            spans: Any = map(SPAN_FIELDS.load, given.get("spans", ()))
            values["spans"] = [Span(**span | {"kind": SpanKind(span["kind"])}) for span in spans]
            images = map(IMAGE_FIELDS.load, given.get("images", ()))
            values["images"] = [RecordImage(**image) for image in images]
            if split := given.get("split_reason"):
                values["split_reason"] = SplitReason.from_json(split)
            values |= {name: given.get(f"trajectory_{name}", {}) for name in _LABELS[1:]}
            return cls(**values | load_labels(given, *_LABELS))

    def __repr__(self) -> str:
        counts = f"{len(self.token_ids)} tokens, {self.loss_mask.sum()} with loss"
        return f"<Record {self.id!r} of {self.model!r}: {counts}, reward={self.reward}>"


def first_occurrence_masks(
    records: Iterable[Record], *, where: TokenFlag = TokenFlag.SAMPLED
) -> list[NDArray[np.uint8]]:
    """For each record, mark the tokens with `where` that no earlier one has after the same ids.

    `loss_mask` trains every generation in full. This trains what several share only once.
    """
    masks: list[NDArray[np.uint8]] = []
    earlier: list[Record] = []
    for current in records:
        mask = current.mask(where)
        for other, taken in zip(earlier, masks, strict=True):
            if other.model == current.model:
                shared = _shared_length(other, current)
                mask[:shared] &= 1 - taken[:shared]
        mask[:1] = 0
        masks.append(mask)
        earlier.append(current)
    return masks


def _shared_length(one: Record, other: Record) -> int:
    def start_of(image: int) -> int:
        return one.images[image].start or other.images[image].start or 0

    ours, theirs = map(_as_seen, one.images), map(_as_seen, other.images)
    shared = shared_prefix_length(one.token_ids, other.token_ids)
    return shared_with_media(shared, ours, theirs, start_of)


def _as_seen(image: RecordImage) -> object:
    """A record keeps less of an image than its call does. Without a name, it equals no other."""
    if not (image.sha256 or image.url):
        return object()
    return image.sha256, image.url, image.settings, image.processor_kwargs, image.background
