"""An exchange as sections, the form in which both the journal and SQL hold it.

`head` is the exchange as JSON, less its bodies and its generations' arrays, which are a section
each. In place of an array, a generation has its offset in that section and its shape. A journal
entry adds the section `capture`. A call's mark is the little that finds its trajectory without it.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tokentape.capture_store.encoding.sections import Sections
from tokentape.model import jsonio
from tokentape.model.capture import Capture, Links, Lookup, lost_call
from tokentape.model.exchange import (
    ARRAY_TYPES,
    EXCHANGE_FIELDS,
    GENERATION_FIELDS,
    EvidenceProblem,
    Exchange,
    Generation,
    GroupedBy,
    Protocol,
    Status,
)
from tokentape.model.fields import Fields
from tokentape.model.jsonio import Document, JsonObject

Buffer = bytes | memoryview

DOCUMENTS = ("request_body", "response_body", "chat_body")
RESENT_ARRAYS = ("prompt_token_ids", "prompt_logprobs", "routed_experts")
RESENT = (*DOCUMENTS, *RESENT_ARRAYS)
"""The sections that repeat the conversation so far, and are therefore stored as patches."""

_BODIES = Fields(" ".join(DOCUMENTS))
_CAPTURE = Fields("run group origin caller")


def to_sections(exchange: Exchange) -> Sections:
    head = EXCHANGE_FIELDS.dump(exchange)
    head["generations"] = list(map(GENERATION_FIELDS.dump, exchange.generations))
    sections = {name: body.raw for name, body in _BODIES.dump(exchange).items() if body}
    for name, dtype in ARRAY_TYPES.items():
        # The choices of one call share their prompt, which is then kept once.
        offsets: dict[bytes, int] = {}
        size = 0
        for described in head["generations"]:
            if (values := described.pop(name)) is not None:
                data = np.asarray(values, dtype).tobytes()
                if data not in offsets:
                    offsets[data], size = size, size + len(data)
                described[name] = [offsets[data], *values.shape]
        if offsets:
            sections[name] = b"".join(offsets)
    return sections | {"head": jsonio.dumps(head)}


def from_sections(sections: Mapping[str, Buffer], documents: Mapping[str, Document]) -> Exchange:
    head = jsonio.loads(bytes(sections["head"]))
    head |= {
        "protocol": Protocol(head["protocol"]),
        "status": Status(head["status"]),
        "grouped_by": GroupedBy(head["grouped_by"]),
        "generations": [_generation(described, sections) for described in head["generations"]],
    }
    return Exchange(**EXCHANGE_FIELDS.load(head), **_BODIES.load(documents))


def capture_sections(capture: Capture) -> Sections:
    envelope = _CAPTURE.dump(capture) | {
        "offers": capture.links.reply_keys,
        "seeks": _seeks(capture.links),
    }
    return to_sections(capture.exchange) | {"capture": jsonio.dumps(envelope)}


def capture_of(sections: Sections) -> Capture:
    envelope = jsonio.loads(sections["capture"])
    links = _links(envelope["seeks"], envelope["offers"])
    documents = {name: Document(sections[name]) for name in DOCUMENTS if name in sections}
    exchange = from_sections(sections, documents)
    return Capture(exchange, links=links, **_CAPTURE.load(envelope))


def encode_mark(capture: Capture) -> bytes:
    """A mark is a list, since marks must fit on a full disk. New items go at the end of a list."""
    call, links = capture.exchange, capture.links
    unnamed = None
    if call.grouped_by.is_inferred:
        unnamed = [call.parent_id, capture.origin, capture.caller, _seeks(links), links.reply_keys]
    where = [call.trajectory_id, capture.run, capture.group, call.grouped_by, call.protocol]
    return jsonio.dumps([call.id, call.started_at, call.ended_at, *where, unnamed])


def decode_mark(mark: bytes) -> Capture:
    items = jsonio.loads(mark)
    key, started_at, ended_at, name, run, group, grouped_by, protocol, unnamed, *_ = items
    parent_id, origin, caller, seeks, offers, *_ = unnamed or (None, "", "", [], [])
    call = lost_call(name, started_at, Protocol(protocol), GroupedBy(grouped_by), parent_id)
    call.id, call.ended_at = key, ended_at
    return Capture(call, run, group, _links(seeks, offers), origin, caller)


def _seeks(links: Links) -> list[list[int]]:
    return [[s.key, s.conclusive, s.must_be_unique] for s in links.lookups]


def _links(seeks: list[list[Any]], offers: list[int]) -> Links:
    return Links([Lookup(key=s[0], conclusive=s[1], must_be_unique=s[2]) for s in seeks], offers)


def _generation(described: JsonObject, sections: Mapping[str, Buffer]) -> Generation:
    for name, dtype in ARRAY_TYPES.items():
        if name in described:
            offset, *shape = described[name]
            flat = np.frombuffer(sections[name], dtype, math.prod(shape), offset)
            described[name] = flat.reshape(shape)
    if problem := described["evidence_problem"]:
        described["evidence_problem"] = EvidenceProblem(problem)
    return Generation(**GENERATION_FIELDS.load(described))
