import httpx
import pytest

from tests.support.lab import engine_url
from tests.support.toy import user

pytestmark = pytest.mark.live

CHAT = {"model": "tiny-qwen3", "messages": [user("SAY[hello]")]}


@pytest.mark.parametrize("stream", [False, True])
def test_top_logprobs_are_captured_unseen_where_the_engine_gives_ids(engine, start_tape, stream):
    tape = start_tape(upstream=engine_url(engine), top_logprobs=3)

    response = tape.post("/v1/chat/completions", json=CHAT | {"stream": stream})

    assert 'logprob":' not in response.text
    assert "meta_info" not in response.text
    (record,) = tape.records(response)
    if engine == "sglang" and stream:
        assert record["top_token_ids"] is None
        return
    asked = CHAT | {"logprobs": True, "top_logprobs": 3}
    direct = httpx.post(f"{engine_url(engine)}/v1/chat/completions", json=asked, timeout=300).json()
    rows = [entry["top_logprobs"] for entry in direct["choices"][0]["logprobs"]["content"]]
    assert len(record["top_token_ids"]) == len(rows) == sum(record["loss_mask"])
    for stored, row in zip(record["top_logprobs"], rows, strict=True):
        assert stored[0] == pytest.approx(max(top["logprob"] for top in row), abs=1e-3)


@pytest.mark.parametrize("stream", [False, True])
def test_more_top_logprobs_than_vllm_allows_cost_neither_call_nor_ids(start_tape, stream):
    tape = start_tape(upstream=engine_url("vllm"), top_logprobs=30)

    (exchange,) = tape.exchanges(tape.post("/v1/chat/completions", json=CHAT | {"stream": stream}))

    assert exchange["notes"] == {"extras_refused": True}
    assert exchange["generations"][0]["evidence_problem"] is None


@pytest.mark.parametrize("stream", [False, True])
def test_a_cap_that_reaches_past_the_context_breaks_no_call(tape, stream):
    tape.put("/api/v1/pins", json={"max_tokens": 131_070})

    (exchange,) = tape.exchanges(tape.post("/v1/chat/completions", json=CHAT | {"stream": stream}))

    assert (exchange["status"], exchange["notes"]) == ("complete", {})
    assert exchange["generations"][0]["evidence_problem"] is None


def test_pins_and_the_weight_version_reach_a_record(tape):
    tape.put("/api/v1/pins", json={"model": "tiny-qwen3", "max_tokens": 4})
    tape.post("/api/v1/pause")
    tape.post("/api/v1/resume", json={"weight_version": "step-2"})

    response = tape.post("/v1/chat/completions", json=CHAT | {"model": "gpt-9", "max_tokens": 99})

    (generation,) = tape.records(response)[0]["generations"]
    assert generation["finish_reason"] == "length"
    assert generation["weight_versions"] == [{"version": "step-2", "start": 0, "end": 4}]


def test_one_proxy_routes_by_model_across_real_engines(start_tape):
    tape = start_tape(upstream=[engine_url("sglang"), engine_url("smollm2")])

    for model in ("tiny-qwen3", "smollm2"):
        tape.post("/t/a/v1/chat/completions", json=CHAT | {"model": model, "max_tokens": 2})

    found = [(e["engine"], e["generations"][0]["evidence_problem"]) for e in tape.exchanges("a")]
    assert found == [("sglang", None), ("vllm", None)]
