import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response

from tests.support import recordings
from tests.support.responses import PATCH_TOOL, checked_events
from tests.support.toy import chunk, tool_call
from tokentape.protocols.chat import CHAT
from tokentape.protocols.responses import RESPONSES, reply_message

TOOLS = [
    PATCH_TOOL,
    {"type": "tool_search", "execution": "client"},
    {"type": "namespace", "name": "files", "description": "", "tools": [PATCH_TOOL]},
]
REQUEST = {"model": "policy", "input": "Hi", "tools": TOOLS}
CHAT_REPLIES = [
    recording
    for recording in recordings.all_for("/v1/chat/completions")
    if recording.status == 200 and "n" not in recording.request
]


def fragment(index, arguments, name=None):
    opening = {"id": f"call_{index}"} if name else {}
    function = {"name": name, "arguments": arguments}
    return chunk(tool_calls=[{"index": index, "function": function} | opening])


def assembled(wire, documents):
    assembler = wire.assembler({})
    for document in documents:
        assembler.add(document)
    return assembler


def streamed(chunks, error=None, request=REQUEST):
    translation = RESPONSES.translate(request, None)
    live = b"".join(map(translation.events, chunks))
    whole = assembled(CHAT, chunks).response()
    response = translation.response(whole, error)
    events = checked_events(live + translation.last_events(whole, error))
    assert events[-1]["response"] == response
    return events, response


def of_type(events, kind):
    return [event for event in events if event["type"] == f"response.{kind}"]


def deltas(events, kind):
    return "".join(event["delta"] for event in of_type(events, f"{kind}.delta"))


@pytest.mark.parametrize("recording", CHAT_REPLIES, ids=lambda recording: recording.name)
def test_a_real_chat_reply_becomes_a_valid_response_that_says_the_same(recording):
    request = REQUEST | {"include": ["message.output_text.logprobs"]}
    if recording.is_stream:
        source = assembled(CHAT, recording.documents)
        whole = source.response()
        _, response = streamed(recording.documents, source.error, request)
    else:
        (whole,) = recording.documents
        response = RESPONSES.translate(request, None).response(whole, None)

    Response.model_validate(response, strict=True)
    (choice,) = whole["choices"] or [{"message": {}, "finish_reason": None}]
    sent, kept = choice["message"], reply_message(response["output"])
    reasoning = sent.get("reasoning") or sent.get("reasoning_content")
    assert kept.get("reasoning_content") == (reasoning or None)
    assert kept["content"].strip() == (sent.get("content") or "").strip()
    calls = [item for item in response["output"] if item["type"] == "function_call"]
    expected = [
        [c["id"], c["function"]["name"], c["function"]["arguments"]]
        for c in sent.get("tool_calls") or []
    ]
    if expected and response["status"] != "completed":
        expected[-1][2] = expected[-1][2].removesuffix('"}')
    assert [[c["call_id"], c["name"], c["arguments"]] for c in calls] == expected
    statuses = {"stop": "completed", "tool_calls": "completed", "length": "incomplete"}
    assert response["status"] == statuses.get(choice["finish_reason"], "failed")


def test_each_delta_goes_out_with_its_chunk():
    translation = RESPONSES.translate(REQUEST, None)
    chunks = [chunk(reasoning="Hm"), chunk(content="Hi"), fragment(0, '{"a', "look")]

    sent = [recordings.chunks_of(translation.events(each))[-1] for each in chunks]

    assert [event["delta"] for event in sent] == ["Hm", "Hi", '{"a']


def test_keep_alives_are_events_before_and_between_chunks():
    translation = RESPONSES.translate(REQUEST, None)

    stream = translation.keep_alive() + translation.keep_alive()
    stream += translation.events(chunk(content="Hi")) + translation.keep_alive()

    events = checked_events(stream)
    assert (len(of_type(events, "created")), len(of_type(events, "in_progress"))) == (1, 3)


def test_interleaved_calls_keep_their_own_arguments():
    chunks = [fragment(0, '{"a"', "look"), fragment(1, '{"b"', "look"), chunk(content="And")]

    events, response = streamed([*chunks, fragment(0, ":1}"), fragment(1, ":2}"), chunk("stop")])

    assert [event["item"] for event in of_type(events, "output_item.done")] == response["output"]
    assert reply_message(response["output"])["tool_calls"] == [
        tool_call("call_0", '{"a":1}'),
        tool_call("call_1", '{"b":2}'),
    ]


@pytest.mark.parametrize(("finish", "error"), [("abort", None), (None, "Gone."), ("stop", "Gone.")])
def test_a_reply_that_broke_off_fails_and_none_of_its_calls_is_done(finish, error):
    chunks = [chunk(reasoning="Hm"), fragment(0, "{}", "look"), fragment(1, "{", "look")]

    events, response = streamed([*chunks, chunk(finish)], error)

    assert events[-1]["type"] == "response.failed"
    assert (error or "abort") in response["error"]["message"]
    assert [event["item"]["type"] for event in of_type(events, "output_item.done")] == ["reasoning"]
    assert [item["status"] for item in response["output"][1:]] == ["incomplete"] * 2


@pytest.mark.parametrize(
    ("status", "code"),
    [(400, "invalid_prompt"), (429, "rate_limit_exceeded"), (500, "server_error")],
)
def test_a_refusal_inside_a_stream_says_whether_to_try_again(status, code):
    _, response = streamed([{"error": {"message": "No.", "code": status}}], "No.")

    assert response["error"] == {"code": code, "message": "No."}


@pytest.mark.parametrize("finish", ["length", "repetition"])
def test_a_limit_makes_the_last_item_incomplete(finish):
    events, response = streamed([chunk(reasoning="Hm"), chunk(finish, content="Hi")])

    assert events[-1]["type"] == "response.incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]


def test_an_empty_reply_is_an_empty_message():
    _, response = streamed([chunk("stop")])

    assert [item["content"][0]["text"] for item in response["output"]] == [""]


def test_usage_counts_cached_and_reasoning_tokens():
    usage = {"prompt_tokens": 9, "completion_tokens": 4, "reasoning_tokens": 3}
    usage["prompt_tokens_details"] = {"cached_tokens": 8}

    _, response = streamed([chunk("stop", content="Hi"), {"choices": [], "usage": usage}])

    assert response["usage"] == {
        "input_tokens": 9,
        "input_tokens_details": {"cached_tokens": 8, "cache_write_tokens": 0},
        "output_tokens": 4,
        "output_tokens_details": {"reasoning_tokens": 3},
        "total_tokens": 13,
    }


@pytest.mark.parametrize("include", [[], ["message.output_text.logprobs"]])
def test_logprobs_reach_only_an_agent_that_asked(include):
    entry = {"token": "Hi", "logprob": -0.5, "bytes": [72, 105], "top_logprobs": []}
    scored = chunk("stop", content="Hi")
    scored["choices"][0]["logprobs"] = {"content": [entry]}

    _, response = streamed([scored], request=REQUEST | {"include": include})

    assert response["output"][0]["content"][0]["logprobs"] == [entry] * len(include)


@pytest.mark.parametrize("stream", [False, True])
def test_a_texts_logprobs_are_those_of_its_own_tokens(stream):
    tokens = [("<think>", {}), ("Hi", {"reasoning": "Hi"}), ("</think>", {})]
    tokens += [("\n", {"content": "\n"}), ("Hi", {"content": "Hi"}), ("<eos>", {})]
    chunks = [chunk("stop" if token == "<eos>" else None, **delta) for token, delta in tokens]
    for n, (token, _) in enumerate(tokens):
        entry = {"token": token, "logprob": -float(n), "bytes": list(token.encode())}
        chunks[n]["choices"][0]["logprobs"] = {"content": [entry]}
    request = REQUEST | {"include": ["message.output_text.logprobs"]}

    whole = RESPONSES.translate(request, None).response(assembled(CHAT, chunks).response(), None)
    response = streamed(chunks, request=request)[1] if stream else whole

    assert [entry["logprob"] for entry in response["output"][1]["content"][0]["logprobs"]] == [
        -3,
        -4,
    ]


def test_a_call_comes_back_as_the_kind_of_tool_that_was_declared():
    chunks = [
        fragment(0, '{"input": "x"}', "files__patch"),
        fragment(1, '{"query": "y"}', "tool_search"),
        fragment(2, "{}", "made__up"),
    ]

    _, response = streamed([*chunks, chunk("tool_calls")])

    custom, search, unknown = response["output"]
    assert (custom["type"], custom["namespace"], custom["name"], custom["input"]) == (
        ("custom_tool_call", "files", "patch", "x")
    )
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "y"})
    assert (unknown["type"], unknown["name"]) == ("function_call", "made__up")


@given(st.text('a"\\\n/é🦩u'), st.booleans(), st.integers(1, 9))
def test_a_custom_tools_input_streams_decoded_however_it_is_cut(text, is_ascii, size):
    arguments = json.dumps({"input": text}, ensure_ascii=is_ascii)
    pieces = [fragment(0, arguments[at : at + size]) for at in range(0, len(arguments), size)]
    translation = RESPONSES.translate(REQUEST, None)

    live = b"".join(map(translation.events, [fragment(0, "", "patch"), *pieces]))

    assert deltas(checked_events(live), "custom_tool_call_input") == text


@pytest.mark.parametrize(
    ("arguments", "text"),
    [('{"input": "a\\nb', "a\nb"), ('{"x": 1, "input": "a"}', "a"), ("*** Begin", "*** Begin")],
)
def test_a_custom_tool_gets_what_there_is_of_odd_arguments(arguments, text):
    events, response = streamed([fragment(0, arguments, "patch"), chunk("tool_calls")])

    assert deltas(events, "custom_tool_call_input") == response["output"][0]["input"] == text


def test_a_native_stream_that_breaks_off_is_rebuilt_as_far_as_it_went():
    events = recordings.load("vllm/qwen3_responses_parallel_turn1_stream").documents
    last_delta = of_type(events, "function_call_arguments.delta")[-1]

    cut = assembled(
        RESPONSES, [e for e in events[: events.index(last_delta) + 1] if "done" not in e["type"]]
    )

    assert not cut.finished
    assert reply_message(cut.response()["output"]) == reply_message(
        events[-1]["response"]["output"]
    )


def test_a_native_stream_whose_last_event_has_only_an_id_keeps_its_items():
    *events, last = recordings.load("vllm/qwen3_responses_hello_stream").documents

    bare = assembled(RESPONSES, [*events, {"type": last["type"], "response": {"id": "resp_1"}}])

    assert (bare.finished, bare.response()["status"]) == (True, "completed")
    assert bare.response()["output"] == last["response"]["output"]


@pytest.mark.parametrize(
    "event",
    [
        {"type": "error", "message": "Gone."},
        {"error": {"message": "Gone."}},
        {"type": "response.failed", "response": {"error": {"message": "Gone."}}},
    ],
)
def test_a_native_stream_reports_each_shape_of_error(event):
    assert assembled(RESPONSES, [event]).error == "Gone."
