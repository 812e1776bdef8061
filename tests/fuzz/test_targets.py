"""The fuzzer's targets, on seeded mutations of its samples."""

import functools
import random

import pytest

from tests.fuzz.targets import SAMPLES, assemblers, journal_reader, mutate, sse_parser
from tests.support.toy import tool_call
from tokentape.protocols.replies import Reply


def test_a_recorded_stream_with_odd_values_in_it_is_passed_on_and_stored():
    rng = random.Random(0)
    for sample in SAMPLES[assemblers]:
        for _ in range(4):
            assemblers(functools.reduce(mutate, [rng] * 4, sample))


@pytest.mark.parametrize(("arguments", "text"), [({"a": 1}, '{"a":1}'), (0.5, "0.5")])
def test_tool_arguments_that_are_not_text_are_translated_as_their_json(arguments, text):
    message = {"tool_calls": [tool_call("call_1", arguments)]}

    reply = Reply()
    reply.end({"choices": [{"message": message, "finish_reason": "tool_calls"}]}, None)

    assert [part.text for part in reply.parts] == [text]


@pytest.mark.parametrize("target", [sse_parser, journal_reader])
def test_bytes_may_be_cut_out_repeated_or_changed(target):
    rng = random.Random(0)
    for _ in range(500):
        data = bytearray(rng.choice(SAMPLES[target]))
        for _ in range(3):
            at, source = rng.randint(0, len(data)), rng.randint(0, len(data))
            data[at : at + rng.randrange(4)] = rng.choice([rng.randbytes(1), data[source:][:20]])

        target(bytes(data))
