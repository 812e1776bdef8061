"""A record as it is stored: references to generations, with run-length flags and spans.

Ids and logprobs are stored only if the references do not reproduce them.
"""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from tokentape.capture_store.encoding.sections import Sections
from tokentape.engines.samples import Sample
from tokentape.model import jsonio
from tokentape.model.exchange import Exchange
from tokentape.model.fields import Fields
from tokentape.model.record import (
    IMAGE_FIELDS,
    Record,
    RecordGeneration,
    RecordHead,
    RecordImage,
    Span,
    SpanKind,
)
from tokentape.model.split import Remedy, SplitKind, SplitReason
from tokentape.tokenization.outlines import Outline, Runs, place

_OUTLINE = Fields(
    "id model purpose content_attribution_complete attribution_failure split_reason token_ids "
    "logprobs"
)
_ARRAYS = {"token_ids": "<i4", "logprobs": "<f8"}


def encode_outlines(outlines: Iterable[Outline]) -> Iterator[Sections]:
    spans = _SpanWriter()
    for outline in outlines:
        head = _OUTLINE.dump(outline)
        optional = {
            name: values.astype(dtype).tobytes()
            for name, dtype in _ARRAYS.items()
            if (values := head.pop(name)) is not None
        }
        if split := outline.split_reason:
            head["split_reason"] = [split.kind, split.token, split.record_id]
            optional |= {"remedy": split.remedy.encode()} if split.remedy else {}
        if outline.images:
            optional["images"] = jsonio.dumps(list(map(IMAGE_FIELDS.dump, outline.images)))
        runs = np.stack([outline.runs.values, outline.runs.sizes], axis=1)
        placed = [(g.exchange_id, g.index, g.start, g.end, g.trained) for g in outline.generations]
        yield {
            "head": jsonio.dumps(head),
            "generations": jsonio.dumps(placed),
            "flags": runs.astype("<i4").tobytes(),
            "spans": spans.write(outline.spans),
        } | optional


def decode_record(sections: Sections, exchanges: Mapping[str, Exchange]) -> Record:
    head = jsonio.loads(sections["head"])
    head["split_reason"] = decode_split(sections)
    for name in _ARRAYS.keys() & sections.keys():
        head[name] = np.frombuffer(sections[name], _ARRAYS[name])
    runs = np.frombuffer(sections["flags"], "<i4").reshape(-1, 2)
    return Outline(
        **_OUTLINE.load(head),
        runs=Runs(runs[:, 0].astype(np.uint8), runs[:, 1].cumsum(dtype=np.int64)),
        generations=[
            place(*Sample.of(exchanges[key], index), start, end, trained=trained)
            for key, index, start, end, trained, *_ in jsonio.loads(sections["generations"])
        ],
        spans=[
            Span(start=start, end=end, kind=SpanKind(kind), exchange_id=key, message_index=index)
            for start, end, kind, key, index, *_ in jsonio.loads(sections["spans"])
        ],
        images=[
            RecordImage(**IMAGE_FIELDS.load(image))
            for image in jsonio.loads(sections.get("images", b"[]"))
        ],
    ).assemble(exchanges)


def decode_head(sections: Sections, token_count: int, loss_token_count: int) -> RecordHead:
    head = jsonio.loads(sections["head"])
    generations = [
        RecordGeneration(start, end, key, index, trained)
        for key, index, start, end, trained, *_ in jsonio.loads(sections["generations"])
    ]
    split = decode_split(sections)
    return RecordHead(
        head["id"], head["purpose"], split, generations, token_count, loss_token_count
    )


def exchange_ids(sections: Sections) -> list[str]:
    """Return the calls that a record is assembled from."""
    return list(dict.fromkeys(placed[0] for placed in jsonio.loads(sections["generations"])))


def decode_split(sections: Sections) -> SplitReason | None:
    if not (split := jsonio.loads(sections["head"])["split_reason"]):
        return None
    kind, token, record_id, *_ = split
    remedy = next((known for known in Remedy if known.encode() == sections.get("remedy")), None)
    return SplitReason(SplitKind(kind), token, record_id, remedy)


class _SpanWriter:
    """Writes lists of spans as JSON. What one shares with the list before is not written again."""

    def __init__(self) -> None:
        self._spans: list[Span] = []
        self._text = bytearray(b"[")
        self._ends = [1]

    def write(self, spans: list[Span]) -> bytes:
        kept, step = min(len(spans), len(self._spans)), 8
        del self._spans[kept:]
        while self._spans != spans[:kept]:
            kept, step = max(kept - step, 0), step * 2
            del self._spans[kept:]
        del self._text[self._ends[kept] :], self._ends[kept + 1 :]
        for s in spans[kept:]:
            self._text += b"," if self._spans else b""
            self._text += jsonio.dumps((s.start, s.end, s.kind, s.exchange_id, s.message_index))
            self._spans.append(s)
            self._ends.append(len(self._text))
        return b"".join((self._text, b"]"))
