"""What must hold for any bytes. Both the fuzzer and the seeded tests call these.

Each target has real samples to start from. `mutate` changes the JSON in a stream, where changing
bytes alone would rarely get past the JSON parser.
"""

import asyncio
import json
from contextlib import suppress

from tests.support import recordings
from tests.support.draws import A, B, draw
from tests.support.stored import decode_capture, encode_capture
from tokentape.capture_store.ingest import journal
from tokentape.engines.registry import ENGINES
from tokentape.model import jsonio
from tokentape.model.capture import Capture
from tokentape.model.exchange import Protocol
from tokentape.protocols import sse
from tokentape.protocols.registry import WIRES
from tokentape.proxy.admission.routes import Identity
from tokentape.proxy.attempt import Attempt
from tokentape.proxy.call import Call
from tokentape.proxy.conclusion import Progress, exchange_of
from tokentape.proxy.grouping.grouper import Grouper
from tokentape.proxy.stream import Stream
from tokentape.tokenization.records import build_records

_WIRES = {f"/v1{wire.path}": wire for wire in WIRES}
_STREAMS = [recording for recording in recordings.all_for(*_WIRES) if recording.is_stream]
_TRANSLATED = [
    (_WIRES["/v1/messages"], {"messages": [{"role": "user", "content": "Go"}], "max_tokens": 9}),
    (_WIRES["/v1/responses"], {"input": "Go"}),
]
_ODD = [
    None,
    True,
    0,
    -1,
    7,
    1 << 70,
    0.5,
    float("nan"),
    "",
    "x",
    "\ud83d",
    [],
    [None],
    [[]],
    {},
    {"": {}},
]


def sse_parser(data):
    """Where the bytes are cut changes nothing, and none is lost."""

    def read(size):
        parser = sse.Parser()
        events = [event for piece in _cut(data, size) for event in parser.feed(piece)]
        events += parser.close()
        assert b"".join(event.raw for event in events) == data
        return [(event.name, event.data) for event in events if event.data is not None]

    assert read(1) == read(3) == read(len(data) + 1)


def assemblers(data):
    """Any stream can be passed on or translated, and becomes an exchange that can be stored.

    The first two bytes choose the recorded request, and the third the agent's protocol.
    """
    recording = _STREAMS[int.from_bytes(data[:2]) % len(_STREAMS)]
    attempt = _attempt(recording, int.from_bytes(data[2:3]) % 4)
    placement = asyncio.run(
        Grouper().place(Identity(), attempt.wire.protocol, lambda: attempt.request, None)
    )
    stream = Stream(attempt, 200)
    for piece in (*_cut(data[3:], 1000), b""):
        stream.feed(piece)
    outcome = stream.outcome()
    exchange, _ = exchange_of(attempt, placement, Progress(0), outcome)
    Grouper().settle(placement, exchange)
    stream.ending(outcome)

    stored = decode_capture(encode_capture(Capture(exchange))).exchange
    # Compared as parsed, since an integer beyond 64 bits is read back as a float.
    after, before = (jsonio.loads(jsonio.dumps_strict(e.to_json())) for e in (stored, exchange))
    assert after == before
    for record in build_records([stored]):
        assert len(record.token_ids) == len(record.logprobs) == len(record.flags)


def journal_reader(data):
    """Only what was written whole is read, and damage after an entry does not cost it."""
    entries, _ = journal.parse(data)
    assert all(journal.frame(entry) in data for entry in entries)
    assert journal.parse(journal.frame(data) + data)[0] == [data, *entries]


def _attempt(recording, mode):
    wire, request = _WIRES[recording.path], recording.request
    is_translated = wire.protocol is Protocol.CHAT and mode >= 2
    if is_translated:
        wire, request = _TRANSLATED[mode - 2]
        request = request | {"model": "policy", "stream": True}
    engine = ENGINES[recording.engine]()
    translation = wire.translate(request, None) if is_translated else None
    sent_wire = _WIRES[recording.path]
    sent = translation.chat_request if translation else request
    body = json.dumps(request).encode()
    call = Call(wire, Identity(), body, request, translation=translation)
    if sent_wire.translate:
        return Attempt(call, engine)
    evidence = engine.request_evidence(sent_wire.protocol, sent)
    return Attempt(call, engine, translation, evidence=evidence)


def _cut(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def mutate(data, rng):
    """Drop or repeat an event, or put an odd value somewhere in one."""
    head, lines = data[:3], data[3:].split(b"\n")
    events = [at for at, line in enumerate(lines) if line.startswith(b"data: {")]
    if not events:
        return data
    # The first and last events differ most from the others.
    at = rng.choice(rng.choice([events, events[:2] + events[-3:]]))
    if rng.random() < 0.2:
        lines[at] = rng.choice([b"", lines[rng.choice(events)]])
    else:
        with suppress(ValueError, RecursionError):
            event = json.loads(lines[at][6:])
            holder, key = rng.choice(list(_places(event)) or [(event, "choices")])
            holder[key] = rng.choice(_ODD)
            lines[at] = b"data: " + json.dumps(event).encode()
    return head + b"\n".join(lines)


def _places(value):
    keys = list(value) if isinstance(value, dict) else range(len(value))[:2]
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def _shortened(body):
    events = body.split(b"\n\n")
    return b"\n\n".join(events if len(events) < 16 else events[:4] + events[-12:])


_ENTRIES = [journal.frame(encode_capture(Capture(draw(*ids)))) for ids in (A, B)]
SAMPLES = {
    sse_parser: [_STREAMS[0].body[:300], b"\xef\xbb\xbfevent: a\r\ndata:b\r\ndata: c\r\r: d\n\n"],
    assemblers: [
        number.to_bytes(2) + bytes([mode]) + _shortened(recording.body)
        for number, recording in enumerate(_STREAMS)
        for mode in ((0, 2, 3) if "chat" in recording.path else (0,))
    ],
    journal_reader: [b"".join(_ENTRIES), journal.frame(b"") + journal.frame(_ENTRIES[0])],
}
