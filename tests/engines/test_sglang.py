import pytest

from tokentape.engines.sglang import Sglang
from tokentape.model.exchange import Protocol


@pytest.mark.parametrize(
    ("others", "left"),
    [
        ({"spec_tokens_details": []}, {}),
        (
            {"cached_tokens_details": {"host": 0}},
            {"sglext": {"cached_tokens_details": {"host": 0}}},
        ),
    ],
)
def test_the_extension_stays_only_if_it_would_have_come_without_the_ids(others, left):
    body = {"choices": [{"index": 0}], "sglext": {"input_ids": [1], "output_ids": [[2]]} | others}

    Sglang().request_evidence(Protocol.CHAT, {"n": 2}).hide(body)

    assert body == {"choices": [{"index": 0}]} | left
