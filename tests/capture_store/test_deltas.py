import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokentape.capture_store.encoding.deltas import (
    BLOCK_BYTES,
    WrongBaseError,
    apply_delta,
    make_delta,
    signature,
)

OLD = random.Random(0).randbytes(400_000)
NEW = random.Random(1).randbytes(1000)


@pytest.mark.parametrize(
    ("new", "blocks_sent_again"),
    [
        pytest.param(OLD + NEW, 0, id="appended"),
        pytest.param(OLD[:350_000] + NEW + OLD[350_000:], 1, id="tools after the messages"),
        pytest.param(OLD[:50] + b"12:31" + OLD[54:] + NEW, 1, id="the time in the system prompt"),
        pytest.param(OLD[:5000] + OLD[11_000:] + NEW, 3, id="a sliding window"),
        pytest.param(OLD[:100_000] + NEW, 1, id="a branch"),
    ],
)
def test_a_delta_holds_little_more_than_what_is_new(new, blocks_sent_again):
    delta, _ = make_delta(signature(OLD), new)

    assert apply_delta(OLD, delta) == new
    assert len(delta) <= len(NEW) + blocks_sent_again * BLOCK_BYTES + 100


EDIT = st.tuples(st.floats(0, 1), st.integers(0, 9000), st.integers(0, 9000), st.booleans())


@given(st.lists(EDIT, max_size=12))
def test_any_run_of_edits_is_read_back(edits):
    old, rng = OLD[:30_000], random.Random(2)
    blocks = signature(old)
    for where, removed, added, repeats in edits:
        at = int(where * len(old))
        new = old[:at] + (b"\0" * added if repeats else rng.randbytes(added)) + old[at + removed :]

        delta, blocks = make_delta(blocks, new)

        assert apply_delta(old, delta) == new
        assert len(make_delta(blocks, new)[0]) < 100
        old = new


def test_another_base_is_noticed():
    delta, _ = make_delta(signature(OLD), OLD + NEW)

    with pytest.raises(WrongBaseError):
        apply_delta(NEW + OLD[len(NEW) :], delta)
