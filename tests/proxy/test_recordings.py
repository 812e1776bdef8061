"""Real engines' traffic, replayed through the whole proxy over sockets."""

import json
import math
import random
from collections import defaultdict

import pytest

from tests.support import recordings
from tests.support.recordings import chunks_of, coalesced
from tests.support.servers import in_thread
from tests.support.upstream import Upstream
from tokentape.engines.registry import ENGINES
from tokentape.protocols.registry import WIRES
from tokentape.proxy.admission.routes import Identity
from tokentape.proxy.attempt import Attempt
from tokentape.proxy.call import Call
from tokentape.proxy.stream import Stream

CASES = recordings.all_for("/v1/chat/completions", "/v1/completions")
VARYING = ("id", "created")

# Each pair is one question, asked without and with the evidence switches.
PLAIN_AND_EVIDENCE = [
    ("vllm/smol_chat_plain", "vllm/smol_chat_evidence"),
    ("vllm/smol_chat_plain_stream", "vllm/smol_chat_evidence_usage_stream"),
    ("vllm/smol_completions_plain", "vllm/smol_completions_evidence"),
    ("vllm/smol_completions_plain_stream", "vllm/smol_completions_evidence_usage_stream"),
    ("vllm/smol_completions_echo_no_ids", "vllm/smol_completions_echo"),
    ("vllm/smol_completions_echo_no_ids_stream", "vllm/smol_completions_echo_stream"),
    ("vllm/qwen3_chat_tool_plain", "vllm/qwen3_chat_tool_turn1"),
    ("vllm/qwen3_chat_tool_plain_stream", "vllm/qwen3_chat_tool_turn1_stream"),
    ("sglang/qwen3_chat_plain", "sglang/qwen3_chat_sglext"),
    ("sglang/qwen3_chat_plain_stream", "sglang/qwen3_chat_sglext_usage_stream"),
    ("sglang/qwen3_completions_plain", "sglang/qwen3_completions_evidence"),
    ("sglang/qwen3_completions_plain_stream", "sglang/qwen3_completions_evidence_stream"),
]


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    """Sends a request through the proxy, to an upstream that answers with a recording."""
    with (
        Upstream("vllm") as vllm,
        Upstream("sglang") as sglang,
        in_thread(
            inline=True, upstream=vllm.url, data_dir=tmp_path_factory.mktemp("vllm")
        ) as on_vllm,
        in_thread(
            inline=True, upstream=sglang.url, data_dir=tmp_path_factory.mktemp("sglang")
        ) as on_sglang,
    ):

        def send(asked, answered):
            upstream, tape = (vllm, on_vllm) if asked.engine == "vllm" else (sglang, on_sglang)
            pieces = split(answered.body, random.Random(answered.name))
            upstream.answer = lambda _, reply: reply.replay(answered, pieces)
            response = tape.post(asked.path, content=asked.request_bytes)
            return response, tape.exchanges(response)[-1], upstream.seen[-1]

        yield send


def split(data, rng):
    cuts = sorted(rng.sample(range(1, len(data)), min(rng.choice([1, 8, 200]), len(data) - 1)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def reported(recording):
    """Collect what the recording says of each choice, in the plainest way."""
    found = defaultdict(
        lambda: {"ids": [], "logprobs": [], "prompt": None, "text": "", "calls": ""}
    )
    for document in recording.documents:
        for choice in document.get("choices", []):
            own, logprobs = found[choice["index"]], choice.get("logprobs") or {}
            own["ids"] += choice.get("token_ids") or choice.get("response_token_ids") or []
            own["logprobs"] += [entry["logprob"] for entry in logprobs.get("content") or []]
            own["logprobs"] += logprobs.get("token_logprobs") or []
            own["prompt"] = own["prompt"] or choice.get("prompt_token_ids")
            own["prompt"] = own["prompt"] or document.get("prompt_token_ids")
            own["finish"] = choice["finish_reason"] or own.get("finish")
            said = choice.get("delta") or choice.get("message") or {}
            own["text"] += said.get("content") or choice.get("text") or ""
            for call in said.get("tool_calls") or []:
                own["calls"] += call["function"].get("arguments") or ""
        for index, ids in enumerate(document.get("sglext", {}).get("output_ids", [])):
            found[index] |= {"ids": ids, "prompt": document["sglext"]["input_ids"]}
    return [found[index] for index in sorted(found)]


def without(value, names):
    if isinstance(value, dict):
        return {key: without(item, names) for key, item in value.items() if key not in names}
    return [without(item, names) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_recording_is_stored_as_the_engine_reported_it(replay, case):
    response, exchange, _ = replay(case, case)

    assert response.status_code == exchange["http_status"] == case.status
    assert exchange["request"] == case.request
    if case.status != 200 or "error" in case.documents[-1]:
        assert exchange["status"] == "error"
        assert response.content.endswith(case.body[-100:])
        return
    assert exchange["status"] == "complete"
    choices = exchange["response"]["choices"]
    for generation, choice, own in zip(
        exchange["generations"], choices, reported(case), strict=True
    ):
        message = choice.get("message", {})
        calls = message.get("tool_calls") or []
        assert (message.get("content") or choice.get("text") or "") == own["text"]
        assert "".join(call["function"]["arguments"] for call in calls) == own["calls"]
        assert generation["finish_reason"] == own["finish"]
        if not own["ids"]:
            assert generation["evidence_problem"] or case.request.get("return_tokens_as_token_ids")
            continue
        assert (generation["token_ids"], generation["prompt_token_ids"]) == (
            own["ids"],
            own["prompt"],
        )
        if case.request.get("max_tokens") == 0:
            assert generation["evidence_problem"] == "not_a_sample"
        elif own["logprobs"]:
            assert generation["logprobs"] == own["logprobs"][-len(own["ids"]) :]
            assert generation["evidence_problem"] is None
        else:
            assert generation["evidence_problem"] == "logprobs_missing"


@pytest.mark.parametrize("case", [c for c in CASES if c.is_stream], ids=lambda case: case.name)
def test_a_stream_gives_the_same_however_its_bytes_are_split(case):
    def relay(pieces):
        (wire,) = (wire for wire in WIRES if case.path == f"/v1{wire.path}")
        call = Call(wire, Identity(), b"", case.request)
        evidence = ENGINES[case.engine]().request_evidence(wire.protocol, case.request)
        stream = Stream(Attempt(call, evidence=evidence), 200)
        passed = b"".join(stream.feed(piece) for piece in [*pieces, b""])
        return passed + stream.ending(stream.outcome()), stream.outcome()

    rng = random.Random(case.name)
    splits = [split(case.body, rng) for _ in range(20)] + [[bytes([b]) for b in case.body]]

    assert [relay(pieces) for pieces in splits] == [relay([case.body])] * len(splits)


def test_every_plain_case_has_a_twin():
    plain = {case.name for case in CASES if "_plain" in case.name}

    assert plain <= {name for name, _ in PLAIN_AND_EVIDENCE}


@pytest.mark.parametrize(("plain_name", "evidence_name"), PLAIN_AND_EVIDENCE)
def test_the_agent_sees_what_the_engine_alone_would_send(replay, plain_name, evidence_name):
    plain, evidence = recordings.load(plain_name), recordings.load(evidence_name)

    response, exchange, sent = replay(plain, evidence)

    assert evidence.request.items() <= sent.json.items()
    assert response.headers["content-type"] == plain.headers["content-type"]
    seen = chunks_of(response.content) if plain.is_stream else [json.loads(response.content)]
    assert coalesced(without(seen, VARYING)) == coalesced(without(plain.documents, VARYING))
    assert response.content.endswith(b"data: [DONE]\n\n") == plain.is_stream
    (generation,) = exchange["generations"]
    assert generation["evidence_problem"] is None
    assert all(map(math.isfinite, generation["logprobs"]))
