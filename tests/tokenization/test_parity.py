import pytest

from tests.support.conversations import CONVERSATIONS
from tests.support.parity import ARGUMENTS, parity

# The tokens that docs/attribution.md accounts for, each with whether it is content to us.
EXPLAINED = {(piece, False) for piece in (b"", b"<think>", b"#", b"Instructions")}
EXPLAINED |= {(piece, True) for piece in (b"", b".get", b"_weather", b".search")}


@pytest.mark.parametrize("family", ARGUMENTS)
def test_ids_and_content_agree_with_the_renderers_package(family):
    found = parity(family)

    assert len(CONVERSATIONS) == 16
    assert len(found.other_ids) <= 2, found.other_ids
    assert found.agreement >= 0.99, found.other_labels
    assert {(piece.strip(), ours) for _, piece, ours in found.other_labels} <= EXPLAINED
