"""The fake engine gives no more evidence than the real vLLM gave to the same request."""

import pytest

from tests.support import recordings, toy
from tests.support.servers import Tape

CASES = [
    *(f"smol_chat_{case}" for case in ("plain", "ids", "evidence")),
    *(f"qwen3_chat_tool_{case}" for case in ("plain", "ids_only", "logprobs_only")),
]


def evidence_in(documents):
    parts = [part for document in documents for part in (document, *document["choices"])]
    fields = ("prompt_token_ids", "token_ids", "logprobs", "usage")
    return {field for field in fields if any(part.get(field) for part in parts)}


@pytest.mark.parametrize(
    "case", [*CASES, *(f"{case}_stream" for case in CASES), "smol_chat_evidence_usage_stream"]
)
def test_it_gives_the_evidence_that_vllm_gave(upstream, case):
    real = recordings.load(f"vllm/{case}")

    with Tape(upstream.url) as client:
        reply = client.chat(**real.request | {"messages": [toy.user("Hello")]})

    documents = recordings.chunks_of(reply.content) if real.is_stream else [reply.json()]
    assert evidence_in(documents) == evidence_in(real.documents)
