"""Images over the token route, and `--preserve-history` across them, on the real engines."""

import json

import anthropic
import pytest

from tests.support.lab import engine_url, lab, stop
from tests.support.messages import text
from tests.support.pictures import encoded, image_part, png
from tests.support.replies import message_of, whole
from tests.support.screenshots import AGENTS, assert_reproduced
from tests.support.servers import in_thread
from tests.support.toy import user

pytestmark = [pytest.mark.live, pytest.mark.usefixtures("patient_preserving")]

MODEL = "tiny-qwen3-vl"
# The first two have one size, so only their pixels tell them apart.
PICTURES = [png(1), png(2), png(3, 96, 160), png(4, 64, 64)]
each_engine = pytest.mark.parametrize("engine", ["vllm-vl", "sglang-vl"])


def teardown_module():
    stop("smolvlm", "vllm-vl", "sglang-vl")


def outcomes_of(exchanges):
    return [exchange["notes"]["preserve_history"]["outcome"] for exchange in exchanges]


@each_engine
def test_a_picture_on_each_turn_is_one_record_across_a_restart(engine, tmp_path):
    agents = [agent(MODEL, tools=True, limit=200) for agent in AGENTS.values()]
    # The script spells its call with other ids than the tokenizer would.
    turns = list(zip(PICTURES, ["Look. SAY[drift]", "21 C", "SAY[hello]", "And?"], strict=True))
    settings = {"token_route": True, "preserve_history": True, "data_dir": tmp_path}
    for part in (turns[:2], turns[2:]):
        with in_thread(upstream=engine_url(engine), **settings) as tape:
            for agent in agents:
                for stream, (picture, words) in enumerate(part):
                    agent.show(tape.url, picture, words, bool(stream))
            stored = [(tape.exchanges(t), tape.records(t)) for t in tape.trajectories()]

    assert [outcomes_of(calls) for calls, _ in stored] == [["as_sent"] + ["preserved"] * 3] * 3
    records = [record for _, (record,) in stored]
    for (exchanges, _), record in zip(stored, records, strict=True):
        assert exchanges[0]["generations"][0]["message"]["tool_calls"]
        assert [generation["trained"] for generation in record["generations"]] == [True] * 4
        assert record["content_attribution_complete"]
        assert [image["end"] - image["start"] for image in record["images"]] == [8, 8, 15, 4]
    assert_reproduced(MODEL, records, PICTURES)


@pytest.mark.timeout(900)
def test_smolvlms_tiles_are_preserved(start_tape):
    tape = start_tape(upstream=engine_url("smolvlm"), token_route=True, preserve_history=True)
    # It takes no processor settings on this route, and a strip has the fewest tiles: five.
    pictures, messages = [png(1, 256, 16), png(2, 256, 16)], []

    for picture in pictures:
        messages.append(
            user([image_part(picture), text("What is the main colour? Answer in one word.")])
        )
        reply = tape.chat(messages, "/t/tiles", model="smolvlm", temperature=0, max_tokens=20)
        messages.append(reply.json()["choices"][0]["message"])

    assert outcomes_of(tape.exchanges("tiles")) == ["as_sent", "preserved"]
    (record,) = tape.records("tiles")
    assert record["content_attribution_complete"]
    assert [image["end"] - image["start"] > 5 * 64 for image in record["images"]] == [True] * 2
    assert_reproduced("smolvlm", [record], pictures)


@each_engine
@pytest.mark.parametrize("stream", [False, True])
def test_both_routes_give_the_same_ids_and_logprobs(engine, start_tape, tmp_path, stream):
    messages = [user([text("SAY[hello]"), *map(image_part, PICTURES[1:3]), text("Both?")])]
    chat, route = (
        start_tape(upstream=engine_url(engine), token_route=flag, data_dir=tmp_path / str(flag))
        for flag in (False, True)
    )

    replies = [tape.chat(messages, model=MODEL, stream=stream, n=2) for tape in (chat, route)]

    assert "Hello there!" in message_of(whole(replies[1]))["content"]
    theirs, ours = (tape.only_exchange()["generations"] for tape in (chat, route))
    for by_chat, by_tokens in zip(theirs, ours, strict=True):
        assert by_tokens["evidence_problem"] is None
        assert by_tokens["prompt_token_ids"] == by_chat["prompt_token_ids"]
        assert by_tokens["logprobs"] == pytest.approx(by_chat["logprobs"], abs=1e-4)


@each_engine
def test_a_reply_without_a_limit_fills_what_the_pictures_leave(engine, start_tape):
    tape = start_tape(upstream=engine_url(engine), token_route=True)
    content = [text("SAY[free]" + " a" * 32650), image_part(png(1, 256, 256))]

    reply = tape.chat([user(content)], model=MODEL, ignore_eos=True).json()

    assert reply["choices"][0]["finish_reason"] == "length"
    assert 32768 - 4 <= reply["usage"]["total_tokens"] <= 32768


@each_engine
def test_a_broken_picture_gets_the_engines_own_answer(engine, start_tape):
    tape = start_tape(upstream=engine_url(engine), token_route=True, preserve_history=True)
    messages = [user([image_part(png(1)[:60])])]

    reply = tape.chat(messages, model=MODEL)

    assert reply.status_code == 400
    assert "image" in json.dumps(reply.json()["error"]).lower()
    assert tape.chat([user([image_part(png(1))])], model=MODEL).status_code == 200


def test_vllm_counts_a_pictures_tokens(start_tape):
    """SGLang counts one for each, by either route."""
    tape = start_tape(upstream=engine_url("vllm-vl"), token_route=True)
    source = {"type": "base64", "media_type": "image/png", "data": encoded(png(1))}
    request = {"model": MODEL, "messages": [user([{"type": "image", "source": source}])]}
    client = anthropic.Anthropic(base_url=tape.url, api_key="k").messages

    counted = client.count_tokens(**request).input_tokens

    assert counted == client.create(**request, max_tokens=50).usage.input_tokens


@pytest.mark.parametrize(
    ("router", "worker", "problem"),
    [("vllm-router", "vllm", None), ("sglang-router", "sglang", "prompt_ids_missing")],
)
def test_behind_a_router(start_tape, router, worker, problem):
    port = engine_url(f"{worker}-vl").rpartition(":")[2]
    behind = ["--model", MODEL, "--worker", worker, "--worker-port", port]
    try:
        url = lab.__wrapped__("up", router, "--port", "18129", *behind)
        tape = start_tape(upstream=url, token_route=True)
        reply = tape.chat([user([image_part(png(1)), text("SAY[hello]")])], model=MODEL)
    finally:
        lab.__wrapped__("down", router, "--port", "18129")

    assert "Hello there!" in message_of(whole(reply))["content"]
    assert reply.json()["usage"]["prompt_tokens"] == 23
    assert tape.only_exchange()["generations"][0]["evidence_problem"] == problem
