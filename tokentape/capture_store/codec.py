"""An exchange as sections, the form in which both the journal and SQL hold it.

A field that is added later needs a default, so that older data keeps opening.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np

from tokentape.capture_store.sections import Sections, pack, unpack
from tokentape.model import jsonio
from tokentape.model.capture import Capture
from tokentape.model.exchange import (
    ARRAY_TYPES,
    EvidenceProblem,
    Exchange,
    Generation,
    GroupedBy,
    Protocol,
    Status,
)
from tokentape.model.jsonio import Document, JsonObject
from tokentape.model.links import Links, Seek

Buffer = bytes | memoryview

DOCUMENTS = ("request_body", "response_body", "chat_body")
RESENT_ARRAYS = ("prompt_token_ids", "prompt_logprobs", "routed_experts")
RESENT = (*DOCUMENTS, *RESENT_ARRAYS)
"""The sections that repeat the conversation so far, and are therefore stored as patches."""

_EXCHANGE_FIELDS = [f.name for f in fields(Exchange) if f.name not in (*DOCUMENTS, "generations")]
_GENERATION_FIELDS = [f.name for f in fields(Generation) if f.name not in ARRAY_TYPES]


def to_sections(exchange: Exchange) -> Sections:
    head = {name: getattr(exchange, name) for name in _EXCHANGE_FIELDS}
    head["generations"] = [
        {name: getattr(generation, name) for name in _GENERATION_FIELDS}
        for generation in exchange.generations
    ]
    sections = {name: body.raw for name in DOCUMENTS if (body := getattr(exchange, name))}
    for name, dtype in ARRAY_TYPES.items():
        # The choices of one call share their prompt, which is then kept once.
        offsets: dict[bytes, int] = {}
        size = 0
        for generation, described in zip(exchange.generations, head["generations"], strict=True):
            if (values := getattr(generation, name)) is not None:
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
    return Exchange(**(head | dict(documents)))


def lazy_documents(names: Mapping[str, Any], load: Callable[[str], bytes]) -> dict[str, Document]:
    return {name: Document(partial(load, name)) for name in DOCUMENTS if name in names}


def encode_capture(capture: Capture) -> bytes:
    envelope = {
        "run": capture.run,
        "group": capture.group,
        "origin": capture.origin,
        "caller": capture.caller,
        "offers": capture.links.offers,
        "seeks": [[s.key, s.conclusive, s.must_be_unique] for s in capture.links.seeks],
    }
    return pack(to_sections(capture.exchange) | {"capture": jsonio.dumps(envelope)})


def decode_capture(entry: bytes) -> Capture:
    sections = unpack(entry)
    envelope = jsonio.loads(sections["capture"])
    links = Links([Seek(*seek) for seek in envelope.pop("seeks")], envelope.pop("offers"))
    exchange = from_sections(sections, lazy_documents(sections, sections.__getitem__))
    return Capture(exchange, links=links, **envelope)


def _generation(described: JsonObject, sections: Mapping[str, Buffer]) -> Generation:
    for name, dtype in ARRAY_TYPES.items():
        if name in described:
            offset, *shape = described[name]
            flat = np.frombuffer(sections[name], dtype, math.prod(shape), offset)
            described[name] = flat.reshape(shape)
    problem = described.pop("evidence_problem")
    return Generation(**described, evidence_problem=EvidenceProblem(problem) if problem else None)
