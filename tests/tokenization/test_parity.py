from collections import Counter

import pytest

from tests.support.conversations import CONVERSATIONS
from tests.support.parity import ARGUMENTS, parity

# Every token that docs/attribution.md accounts for: whether it is content to us, and how often.
PREFILLED = {(b"<think>", False): 21, (b"\n", False): 13}
DIFFERENCES = {
    "qwen3": {(b"\n\n", True): 1},
    "qwen3.5": PREFILLED,
    "qwen3.6": PREFILLED,
    "gpt-oss": {(b"#", False): 2, (b" Instructions", False): 2, (b"\n\n", False): 2}
    | {(b".get", True): 6, (b"_weather", True): 6, (b".search", True): 1},
}
MISSED = pytest.mark.xfail(strict=True, reason="98.86%: a prefilled <think> is scaffold to us")


@pytest.mark.parametrize("family", ARGUMENTS)
def test_ids_and_content_differ_from_the_renderers_package_only_as_documented(family):
    found = parity(family)

    assert len(CONVERSATIONS) == 16
    assert found.other_ids == (["old reasoning", "empty bodies"] if family == "gpt-oss" else [])
    assert Counter((piece, ours) for _, piece, ours in found.other_labels) == DIFFERENCES[family]


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=[MISSED] * (DIFFERENCES[f] is PREFILLED)) for f in ARGUMENTS]
)
def test_content_agrees_on_99_tokens_in_100(family):
    assert parity(family).agreement >= 0.99
