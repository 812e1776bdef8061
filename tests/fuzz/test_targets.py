"""The fuzzer's targets, on seeded mutations of its samples."""

import random

import pytest

from tests.fuzz.targets import SAMPLES, assemblers, journal_reader, mutate, sse_parser


def test_a_recorded_stream_with_odd_values_in_it_is_passed_on_and_stored():
    rng = random.Random(0)
    for sample in SAMPLES[assemblers]:
        for _ in range(4):
            assemblers(mutate(mutate(sample, rng), rng))


@pytest.mark.parametrize("target", [sse_parser, journal_reader])
def test_bytes_may_be_cut_out_repeated_or_changed(target):
    rng = random.Random(0)
    for _ in range(500):
        data = bytearray(rng.choice(SAMPLES[target]))
        for _ in range(3):
            at, source = rng.randint(0, len(data)), rng.randint(0, len(data))
            data[at : at + rng.randrange(4)] = rng.choice([rng.randbytes(1), data[source:][:20]])

        target(bytes(data))
