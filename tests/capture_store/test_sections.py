import random

from hypothesis import given
from hypothesis import strategies as st

from tokentape.capture_store.encoding.sections import apply_patch, make_patch

BLOCKS = [random.Random(n).randbytes(size) for n, size in enumerate((1, 31, 33, 3000, 9000))]
texts = st.lists(st.sampled_from(BLOCKS), max_size=6).map(b"".join)


@given(texts, texts)
def test_a_patch_turns_any_version_into_any_other(old, new):
    buffer = bytearray(old)

    apply_patch(buffer, make_patch(old, new))

    assert buffer == new


def test_changes_at_both_ends_of_a_long_text_cost_little():
    body = random.Random(0).randbytes(2_000_000)

    assert len(make_patch(b"10:00" + body, b"10:01" + body[1000:] + b"more")) < 20_000
