"""`tokentape doctor` against an engine that is sound, and against each way to be unsound."""

import json

import pytest

from tests.support import toy, toy_tokenizer
from tests.support.postgres import free_port
from tests.support.servers import run
from tests.support.toy_model import ToyModel
from tokentape.app.doctor import examine


def engine(*, drops=(), reads_ids=True, takes_tools=True):
    """Return an `answer` that runs the toy tokenizer, and leaves the fields `drops` out."""

    scoring = ToyModel()

    def without(value):
        if isinstance(value, dict):
            return {key: without(item) for key, item in value.items() if key not in drops}
        return list(map(without, value)) if isinstance(value, list) else value

    def answer(seen, reply):
        request = seen.json
        if request.get("ignore_eos") or "prompt_logprobs" in request:
            return scoring.answer(seen, reply)
        if "tools" in request and not takes_tools:
            return reply.send({"error": {"message": "no tool parser"}}, 400)
        for call in (c for m in request.get("messages", []) for c in m.get("tool_calls", [])):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        sent = request.get("kv_transfer_params", {}).get("prompt_token_ids") or request.get(
            "prompt"
        )
        ids = sent if isinstance(sent, list) and reads_ids else toy_tokenizer.prompt_ids(request)
        whole = toy.completion(request, {"content": "x"}, ids=(ids, [20, 2]))
        for at, entry in enumerate(whole["choices"][0]["logprobs"]["content"]):
            entry["logprob"] = scoring.logprobs([*ids, 20][: len(ids) + at])[[20, 2][at]]
        chunks = toy.chunks(whole)
        if "prompt" in request:
            choice = {"index": 0, "text": "x", "finish_reason": "stop", "token_ids": [20, 2]}
            choice |= {"prompt_token_ids": ids, "logprobs": {"token_logprobs": [-1.0, -2.0]}}
            chunks = [whole := whole | {"object": "text_completion", "choices": [choice]}]
        return (
            reply.stream(without(chunks)) if request.get("stream") else reply.send(without(whole))
        )

    return answer


def complaints(url, model=None, **options):
    findings = examine({"upstream": [url]} | options, model)
    return {found.check: found for found in findings if found.verdict != "ok"}


def test_a_sound_engine_passes_and_the_users_store_is_left_alone(upstream, tmp_path):
    upstream.answer = engine()
    upstream.base_model = str(toy_tokenizer.save(tmp_path / "tokenizer"))

    result = run("doctor", f"--upstream={upstream.url}", cwd=tmp_path)

    assert [line.split()[0] for line in result.stdout.splitlines()[1:]] == ["ok"] * 10, (
        result.stdout
    )
    assert "pass --logprobs-mode raw" in result.stdout
    assert (result.returncode, [path.name for path in tmp_path.iterdir()]) == (0, ["tokenizer"])


def test_an_engine_that_is_not_there_fails_the_command():
    result = run("doctor", f"--upstream=http://127.0.0.1:{free_port()}")

    assert (result.returncode, "Fix: Check --upstream" in result.stdout) == (1, True)


def test_an_unknown_model_is_answered_with_the_known_ones(upstream):
    assert complaints(upstream.url, "other")["Engine"].fix.endswith("--model: policy.")


@pytest.mark.parametrize(
    ("field", "effect"),
    [("token_ids", "cannot be trained on"), ("logprobs", "fit for SFT only")],
)
def test_missing_evidence_fails_every_kind_of_call(upstream, field, effect):
    upstream.answer = engine(drops=[field])

    failed = [found for found in complaints(upstream.url).values() if found.verdict == "FAILED"]

    assert [effect in found.detail and "gateway" in found.fix for found in failed] == [True] * 5


def test_what_leaves_records_fit_for_training_is_a_warning(upstream, tmp_path):
    upstream.answer = engine(reads_ids=False, takes_tools=False)
    folder = toy_tokenizer.save(tmp_path, "s" + toy_tokenizer.TEMPLATE)

    found = complaints(upstream.url, tokenizer=[str(folder)])

    assert {check: finding.verdict for check, finding in found.items()} == dict.fromkeys(
        ["Chat with tools, streamed", "Token-in, Completions", "Token-in, Chat", "Template"],
        "warning",
    )
    assert "--chat-template" in found["Template"].fix
    assert "prompt_mismatch" in found["Template"].detail
