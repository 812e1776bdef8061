"""A record as it is stored: references to generations, with run-length flags and spans.

Ids and logprobs are stored only if the references do not reproduce them.
"""

from collections.abc import Mapping
from dataclasses import astuple

import numpy as np

from tokentape.capture_store.sections import Sections
from tokentape.model import jsonio
from tokentape.model.exchange import Exchange, Generation, Logprobs, TokenIds
from tokentape.model.record import Record, Span, SpanKind
from tokentape.model.split import SplitKind, SplitReason
from tokentape.tokenization.sampled import add_extras, place, sampled_logprobs

_PLAIN_FIELDS = ("id", "model", "purpose", "content_attribution_complete", "attribution_failure")


def encode_record(record: Record, exchanges: Mapping[str, Exchange]) -> Sections:
    head = {name: getattr(record, name) for name in _PLAIN_FIELDS}
    head["split_reason"] = record.split_reason and astuple(record.split_reason)
    flags = record.flags
    starts = np.flatnonzero(np.diff(flags.astype(np.int16), prepend=-1))
    runs = np.stack([flags[starts], np.diff(starts, append=len(flags))], axis=1)
    spans = [(s.start, s.end, s.kind, s.exchange_id, s.message_index) for s in record.spans]
    references = [(g.exchange_id, g.index, g.start, g.end, g.trained) for g in record.generations]
    sections = {
        "head": jsonio.dumps(head),
        "generations": jsonio.dumps(references),
        "flags": runs.astype("<i4").tobytes(),
        "spans": jsonio.dumps(spans),
    }
    token_ids, logprobs = _assemble(record, exchanges)
    if not np.array_equal(token_ids, record.token_ids):
        sections["token_ids"] = record.token_ids.astype("<i4").tobytes()
    if not np.array_equal(logprobs, record.logprobs, equal_nan=True):
        sections["logprobs"] = record.logprobs.astype("<f8").tobytes()
    return sections


def decode_record(sections: Sections, exchanges: Mapping[str, Exchange]) -> Record:
    head = jsonio.loads(sections["head"])
    if split := head["split_reason"]:
        head["split_reason"] = SplitReason(SplitKind(split[0]), *split[1:])
    runs = np.frombuffer(sections["flags"], "<i4").reshape(-1, 2)
    record = Record(
        **head,
        token_ids=np.empty(0, np.int32),
        logprobs=np.empty(0),
        flags=np.repeat(runs[:, 0].astype(np.uint8), runs[:, 1]),
        generations=[
            place(exchanges[key], _generation(exchanges[key], index), start, end, trained=trained)
            for key, index, start, end, trained in jsonio.loads(sections["generations"])
        ],
        spans=[
            Span(start, end, SpanKind(kind), *source)
            for start, end, kind, *source in jsonio.loads(sections["spans"])
        ],
    )
    record.token_ids, record.logprobs = _assemble(record, exchanges)
    if "token_ids" in sections:
        record.token_ids = np.frombuffer(sections["token_ids"], "<i4")
    if "logprobs" in sections:
        record.logprobs = np.frombuffer(sections["logprobs"], "<f8")
    add_extras(record, _placed(record, exchanges))
    return record


def _assemble(record: Record, exchanges: Mapping[str, Exchange]) -> tuple[TokenIds, Logprobs]:
    placed = _placed(record, exchanges)
    last = placed[-1][1] if placed else Generation()
    parts = [ids for ids in (last.prompt_token_ids, last.token_ids) if ids is not None]
    token_ids = np.concatenate(parts) if parts else np.empty(0, np.int32)
    return token_ids, sampled_logprobs(len(record.flags), placed)


def _placed(record: Record, exchanges: Mapping[str, Exchange]) -> list[tuple[int, Generation]]:
    return [(g.start, _generation(exchanges[g.exchange_id], g.index)) for g in record.generations]


def _generation(exchange: Exchange, index: int) -> Generation:
    return next(generation for generation in exchange.generations if generation.index == index)
