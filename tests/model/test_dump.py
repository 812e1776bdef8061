import json
import math

import numpy as np
import pytest

from tests.support.draws import A, draw
from tokentape.model import jsonio
from tokentape.model.dump import dump_exchange, load_exchange
from tokentape.model.jsonio import Document


@pytest.mark.parametrize("body", [b'{"a":"\\ud83d"}', b'{"a":NaN}', b"\xff not JSON", b""])
def test_an_exchange_survives_strict_json_whole(body):
    odd = {
        "logprobs": np.array([math.nan, -math.inf, -0.1]),
        "top_logprobs": np.array([[-1.0, -math.inf]] * 3),
        "routed_experts": np.arange(10, dtype=np.int16).reshape(5, 1, 2),
    }
    exchange = draw(*A, generation=odd, request_body=Document(body), chat_body=Document(b"{}"))

    loaded = load_exchange(json.loads(json.dumps(dump_exchange(exchange), allow_nan=False)))

    assert jsonio.dumps(loaded.to_json()) == jsonio.dumps(exchange.to_json())
    assert loaded.request_body.raw == body
    np.testing.assert_array_equal(loaded.generations[0].logprobs, odd["logprobs"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"protocol": "smoke"}, "smoke"),
        ({"started_at": "noon"}, "ISO 8601"),
        ({"id": 7}, "id has the wrong type"),
        ({"generations": [{"token_ids": [1.5]}]}, "token_ids"),
        ({"generations": [{"token_ids": [-1]}]}, "token_ids"),
    ],
)
def test_a_malformed_dump_is_refused_with_the_cause(change, cause):
    with pytest.raises(ValueError, match=cause):
        load_exchange(dump_exchange(draw(*A)) | change)
