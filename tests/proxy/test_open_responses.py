"""Responses as the Open Responses specification has them, judged by its generated types."""

import json

import openai
import pytest

import tokentape
from tests.support import toy
from tests.support.needs import unavailable
from tests.support.responses import WEATHER_TOOL, checked_events, said
from tests.support.toy import user

IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AA=="}
ONLY_WEATHER = {"type": "allowed_tools", "tools": [{"type": "function", "name": "get_weather"}]}
REQUESTS = {
    "plain": {},
    "system": {"input": [{"type": "message", "role": "system", "content": "Be brief."}, user("A")]},
    "phases": {"input": [said("A") | {"phase": "commentary"}, said("B"), user("C")]},
    "image": {"input": [user([IMAGE])]},
    "tools": {"tools": [WEATHER_TOOL, {"type": "function", "name": "bare"}]},
    "allowed_tools": {"tools": [WEATHER_TOOL], "tool_choice": ONLY_WEATHER},
    "settings": {"reasoning": {"effort": "low"}, "text": {"verbosity": "low"}, "top_p": None},
    "logprobs": {"include": ["message.output_text.logprobs"], "top_logprobs": 1},
}
REPLY = {"reasoning": "Hm.", "content": "So.", "tool_calls": [toy.tool_call("a")]}


@pytest.fixture
def spec():
    try:
        from openresponses_types import types
    except ImportError:
        unavailable("openresponses-types is not installed.")
    return types


def answer_with(upstream, message, finish="stop"):
    def answer(seen, reply):
        whole = toy.completion({"messages": []}, message, finish)
        reply.stream(toy.chunks(whole)) if seen.json.get("stream") else reply.send(whole)

    upstream.answer = answer


def client_of(tape):
    return openai.OpenAI(base_url=f"{tape.url}/v1", api_key="k", max_retries=0).responses


def assert_valid_events(spec, stream):
    kinds = [kind for name, kind in vars(spec).items() if name.endswith("StreamingEvent")]
    by_type = {next(iter(kind.model_fields["type"].annotation)).value: kind for kind in kinds}
    for event in checked_events(stream):
        by_type[event["type"]].model_validate_json(json.dumps(event), strict=True)


@pytest.mark.parametrize("fields", REQUESTS.values(), ids=REQUESTS)
def test_responses_and_events_follow_the_schema(spec, tape, upstream, fields):
    answer_with(upstream, REPLY)
    asked = {"model": "policy", "input": "Hi"} | fields

    whole, stream = (tape.post("/v1/responses", json=asked | {"stream": s}) for s in (False, True))

    assert spec.ResponseResource.model_validate_json(whole.content, strict=True).completed_at
    assert_valid_events(spec, stream.content)


@pytest.mark.parametrize("finish", ["length", "abort"])
def test_a_reply_that_does_not_complete_follows_the_schema(spec, tape, upstream, finish):
    answer_with(upstream, REPLY, finish)

    stream = tape.post("/v1/responses", json={"model": "policy", "input": "Hi", "stream": True})

    assert_valid_events(spec, stream.content)
    assert checked_events(stream.content)[-1]["response"]["completed_at"] is None


def test_a_compaction_follows_the_schema_and_needs_a_model(spec, tape):
    asked = {"input": [user("Hi"), said("Hello")], "prompt_cache_key": "k"}

    served = tape.post("/v1/responses/compact", json=asked | {"model": "policy"})
    refused = tape.post("/v1/responses/compact", json=asked)

    (item,) = spec.CompactResource.model_validate_json(served.content, strict=True).output
    assert (item.type, refused.status_code) == ("compaction", 400)


def test_a_response_repeats_the_settings_that_were_given(tape):
    shape = {"type": "json_schema", "name": "a", "schema": {"type": "object"}}
    given = {"temperature": 0, "presence_penalty": 0.5, "safety_identifier": "s"}

    response = client_of(tape).create(
        model="policy", input="Hi", text={"format": shape}, extra_body=given
    )

    assert given.items() < response.to_dict().items()
    assert response.text.format.to_dict() == shape | {"description": None, "strict": False}


@pytest.mark.parametrize("is_named", [False, True])
def test_a_conversation_goes_on_from_its_compaction(tape, upstream, is_named):
    answer_with(upstream, {"reasoning": "Hm.", "content": "\nTides at noon."})
    compacted = client_of(tape).compact(model="policy", input=[user("Old"), said("Noon.")])

    earlier = {"previous_response_id": compacted.id} if is_named else {}
    items = [] if is_named else compacted.output
    client_of(tape).create(model="policy", input=[*items, user("More")], **earlier)

    summarized, continued = ([m["content"] for m in s.json["messages"]] for s in upstream.seen)
    assert (summarized[:2], summarized[2][:9]) == (["Old", "Noon."], "Summarize")
    assert [text.split("\n")[-1] for text in continued] == ["Tides at noon.", "More"]
    exchange = tape.api(f"/exchanges/{compacted.id}")
    assert (exchange["purpose"], exchange["status"]) == ("compaction", "complete")
    assert exchange["generations"][0]["evidence_problem"] is None


@pytest.mark.parametrize(
    ("message", "finish"),
    [({"content": "Half"}, "length"), ({"content": " "}, "stop"), (REPLY, "stop")],
)
def test_nothing_but_a_whole_summary_replaces_a_conversation(tape, upstream, message, finish):
    answer_with(upstream, message, finish)
    trigger = [user("Hi"), {"type": "compaction_trigger"}]

    with pytest.raises(openai.InternalServerError, match="summary"):
        client_of(tape).compact(model="policy", input="Hi")
    *_, last = client_of(tape).create(model="policy", input=trigger, stream=True)

    assert (last.type, last.response.output) == ("response.failed", [])


def test_the_library_does_not_pass_a_summary_off_as_a_reply_to_the_conversation(tape):
    tape.post("/t/a/v1/responses/compact", json={"model": "policy", "input": "Hi"})

    with tokentape.Client(tape.url) as client:
        (history,) = client.trajectory("a").histories()

    with pytest.raises(tokentape.HistoryError, match="compaction"):
        history.to_chat()
