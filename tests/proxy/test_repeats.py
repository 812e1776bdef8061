"""The short way for repeating chunks gives exactly what parsing each of them gives."""

import json
import re
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import recordings
from tokentape.engines.registry import ENGINES
from tokentape.protocols.chat import CHAT
from tokentape.protocols.chunk_patterns import ChunkPattern, PatternReader
from tokentape.protocols.messages import MESSAGES
from tokentape.protocols.responses import RESPONSES
from tokentape.proxy.admission.routes import Identity
from tokentape.proxy.attempt import Attempt
from tokentape.proxy.call import Call
from tokentape.proxy.stream import Stream

HELLO = [{"role": "user", "content": "Hi"}]
REQUESTS = {
    "chat": (CHAT, {"messages": HELLO}),
    "own-logprobs": (CHAT, {"messages": HELLO, "logprobs": True}),
    "own-ids": (CHAT, {"messages": HELLO, "return_token_ids": True}),
    "messages": (MESSAGES, {"messages": HELLO, "max_tokens": 9}),
    "responses": (RESPONSES, {"input": "Hi"}),
}
STREAMS = [case for case in recordings.all_for("/v1/chat/completions") if case.is_stream]


def meaning(events):
    """Respell the JSON, and leave out the ids and times that a translation makes up."""
    lines = events.decode(errors="replace").split("\n")
    respelled = (
        json.dumps(json.loads(line[6:])) if line.startswith("data: {") else line for line in lines
    )
    return re.sub(r'[0-9a-f]{25}|_at": \d+', "", "\n".join(respelled))


def relayed(engine, kind, events):
    wire, request = REQUESTS[kind]
    request = request | {"model": "policy", "stream": True}
    call = Call(wire, Identity(), b"", request)
    translation = wire.translate(request, None) if wire.translate else None
    chat_request = translation.chat_request if translation else request
    evidence = ENGINES[engine]().request_evidence(CHAT.protocol, chat_request)
    stream = Stream(Attempt(call, translation=translation, evidence=evidence), 200)
    sent = [stream.feed(event) for event in events]
    outcome = stream.outcome()
    return (
        [meaning(data) for data in sent],
        json.dumps(outcome.response, sort_keys=True),
        outcome.error,
    )


def both_ways(engine, kind, events):
    with mock.patch.object(ChunkPattern, "of", return_value=None):
        long = relayed(engine, kind, events)
    with mock.patch.object(
        PatternReader, "merged", autospec=True, side_effect=PatternReader.merged
    ) as merged:
        short = relayed(engine, kind, events)
    return short, long, sum(len(call.args[0].taken) for call in merged.call_args_list)


def event_of(choice, **envelope):
    chunk = {"id": "100%b", "choices": [choice]} | envelope
    return b"data: %b\n\n" % json.dumps(chunk, separators=(",", ":")).encode()


@pytest.mark.parametrize("kind", REQUESTS)
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_on_real_streams(engine, kind):
    taken = 0
    for case in (case for case in STREAMS if case.engine == engine):
        short, long, count = both_ways(engine, kind, re.findall(rb"(?s).+?\n\n", case.body))
        assert short == long, case.name
        taken += count

    assert taken > 50


def some_of(**fields):
    return st.fixed_dictionaries({}, optional=fields)


TEXT, IDS, ENTRIES = "TEXT", "IDS", "ENTRIES"
FIXED = st.sampled_from([TEXT, "a", "", None, "\0text"])
CALLS = some_of(
    index=st.integers(0, 1),
    id=FIXED,
    function=some_of(name=FIXED, arguments=FIXED),
    custom=some_of(input=FIXED),
)
SHAPES = some_of(
    delta=st.sampled_from([{"content": TEXT}, {"reasoning": TEXT, "content": None}])
    | some_of(role=FIXED, content=FIXED, reasoning=FIXED)
    | some_of(tool_calls=st.lists(CALLS, max_size=2)),
    logprobs=st.sampled_from(
        [None, {"content": ENTRIES}, {"content": ENTRIES, "refusal": ENTRIES}, {}, [1]]
    ),
    token_ids=st.sampled_from([IDS, None]),
    response_token_ids=st.sampled_from([None, None, IDS]),
)
ODD_TEXT = st.text('a "\\[]%\n\u2028é😀', max_size=4)
ENTRY = st.fixed_dictionaries(
    {"token": ODD_TEXT, "logprob": st.floats(), "bytes": st.lists(st.integers(0, 255), max_size=2)}
)
VALUES = st.fixed_dictionaries(
    {
        TEXT: ODD_TEXT | st.none(),
        IDS: st.lists(st.integers(-1, 9), max_size=2) | st.just("x"),
        ENTRIES: st.lists(ENTRY, max_size=2),
    }
)


def filled(shape, values):
    if isinstance(shape, dict):
        return {key: filled(value, values) for key, value in shape.items()}
    if isinstance(shape, list):
        return [filled(value, values) for value in shape]
    return values.get(shape, shape)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    st.sampled_from(["vllm", "sglang"]),
    st.sampled_from(list(REQUESTS)),
    st.lists(st.tuples(SHAPES, st.lists(VALUES, max_size=3)), min_size=1, max_size=2),
)
def test_on_odd_streams(engine, kind, runs):
    plain = {TEXT: "b", IDS: [1], ENTRIES: [{"token": "b", "logprob": -1}]}
    choices = [filled(shape, v) for shape, values in runs for v in [plain] * 4 + values]

    short, long, _ = both_ways(engine, kind, [event_of(choice) for choice in choices])

    assert short == long


@pytest.mark.parametrize("kind", ["chat", "messages"])
@pytest.mark.parametrize(("good", "bad"), [(b'"b"', b'"\xff"'), (b"[1]", b"[1,,]")])
def test_a_malformed_event_among_repeats_fails_the_exchange_and_not_the_call(kind, good, bad):
    event = event_of({"delta": {"content": "b"}, "token_ids": [1]})

    sent, _, error = relayed("vllm", kind, [event] * 3 + [event.replace(good, bad), event])

    assert all(sent)
    assert "malformed chunk" in error


def test_a_very_long_reply_is_merged_in_parts_and_whole():
    choices = [{"delta": {"content": f" {n}"}, "token_ids": [n]} for n in range(3000)]

    short, long, taken = both_ways("vllm", "chat", [event_of(choice) for choice in choices])

    assert short == long
    assert 2990 < taken < 2998
