"""Messages with `--native`: real engines' traffic, and the evidence that other servers add."""

import json

import pytest

from tests.support import recordings
from tests.support.messages import read_by_sdk, request, text, turn, without_nulls
from tests.support.servers import in_thread
from tests.support.toy import user
from tests.support.upstream import Upstream

CASES = recordings.all_for("/v1/messages")


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    """Sends a request to an upstream that gives a certain answer."""
    folder = tmp_path_factory.mktemp("native")
    with (
        Upstream() as upstream,
        in_thread(inline=True, upstream=upstream.url, native=True, data_dir=folder) as tape,
    ):

        def send(body, answer, path="/v1/messages"):
            upstream.answer = lambda _, reply: answer(reply)
            response = tape.post(path, content=body)
            assert upstream.seen[-1].body == body
            return response

        send.tape = tape
        yield send


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_real_traffic_is_relayed_untouched_and_stored_whole(native, case):
    response = native(case.request_bytes, lambda reply: reply.replay(case))

    exchange = native.tape.exchanges(response)[-1]
    assert (response.status_code, response.content) == (case.status, case.body)
    assert exchange["request"] == case.request
    if any(document.get("error") for document in case.documents):
        assert exchange["status"] == "error"
        return
    assert exchange["status"] == "complete"
    assert exchange["generations"][0]["evidence_problem"] == "token_ids_missing"
    if not case.is_stream:
        assert exchange["response"] == case.documents[0]
    elif "badjson" in case.name or "cut_in_call" in case.name:
        assert exchange["response"]["content"][-1]["input"]["INVALID_JSON"].startswith('{"city"')
    else:
        assert without_nulls(exchange["response"]) == read_by_sdk(case.body)


def test_a_token_count_is_the_engines_own(native):
    case = recordings.load("vllm/smol_messages_count_tokens")

    response = native(case.request_bytes, lambda reply: reply.replay(case), case.path)

    assert response.content == case.body


def reply_with(stream, prompt, ids, **changes):
    """Answer "OK." with evidence. In a stream, the ids come in two parts."""
    usage = {"input_tokens": 1, "cache_read_input_tokens": len(prompt) - 1, "output_tokens": 0}
    start = {"id": "msg_1", "type": "message", "content": [], "usage": usage}
    start["prompt_token_ids"] = prompt
    ending = {"stop_reason": "end_turn", "token_ids": ids, "logprobs": [-0.5] * len(ids)} | changes
    counted = {"output_tokens": len(ids)}
    if not stream:
        whole = start | ending | {"content": [text("OK.")], "usage": usage | counted}
        return lambda reply: reply.send({k: v for k, v in whole.items() if v is not None})
    lists = ("token_ids", "logprobs")
    last = {"delta": {"stop_reason": ending["stop_reason"]}, "usage": counted}
    events = [
        {"type": "message_start", "message": start},
        {"type": "content_block_start", "index": 0, "content_block": text("OK.")},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {}} | {key: ending[key][:1] for key in lists},
        {"type": "message_delta"} | last | {key: ending[key][1:] for key in lists},
        {"type": "message_stop"},
    ]
    return lambda reply: reply.stream(events)


def body(*messages):
    return json.dumps(request(*messages)).encode()


@pytest.mark.parametrize("stream", [False, True])
def test_ids_carried_on_messages_become_one_record(native, stream):
    first = user(f"Hi {stream}")
    native(body(first), reply_with(stream, [1, 10, 3], [20, 2]))
    later = body(first, turn("assistant", "OK."), user("More"))
    response = native(later, reply_with(stream, [1, 10, 3, 20, 2, 11, 3], [21, 2]))

    (record,) = native.tape.records(response)
    assert record["token_ids"] == [1, 10, 3, 20, 2, 11, 3, 21, 2]
    assert record["logprobs"] == [None] * 3 + [-0.5] * 2 + [None] * 2 + [-0.5] * 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("changes", "status", "finish", "problem"),
    [
        ({"stop_reason": "tool_use"}, "complete", "tool_calls", None),
        ({"stop_reason": "max_tokens"}, "complete", "length", None),
        ({"stop_reason": None}, "aborted", "abort", None),
        ({"token_ids": [20, 21, 2]}, "complete", "stop", "token_count_mismatch"),
        ({"token_ids": [20, True]}, "complete", "stop", "ids_malformed"),
        ({"logprobs": [-0.5]}, "complete", "stop", "logprob_count_mismatch"),
    ],
)
def test_the_ending_and_the_evidence_are_judged(native, stream, changes, status, finish, problem):
    response = native(body(user("Judge")), reply_with(stream, [1, 10, 3], [20, 2], **changes))

    (exchange,) = native.tape.exchanges(response)
    (generation,) = exchange["generations"]
    found = exchange["status"], generation["finish_reason"], generation["evidence_problem"]
    assert found == (status, finish, problem)


def test_a_stream_that_was_cut_is_an_error_that_keeps_its_text(native):
    case = recordings.load("vllm/smol_messages_stop_stream")
    part = case.body[: case.body.index(b"event: content_block_stop")]

    response = native(case.request_bytes, lambda reply: reply.replay(case, [part]))

    (exchange,) = native.tape.exchanges(response)
    assert exchange["status"] == "error"
    assert exchange["response"]["content"] == [text("The capital of Fr")]


def test_a_conversation_with_blocks_that_chat_cannot_hold_is_still_one_trajectory(native):
    paper = {"type": "document", "source": {"type": "base64", "data": "JVBERg=="}}
    first = turn("user", paper, text("Sum it up."))
    reply = turn("assistant", {"type": "redacted_thinking", "data": "x"}, text("OK."))

    opening = native(body(first), reply_with(False, [1, 10, 3], [20, 2]))
    native(body(first, reply, user("More")), reply_with(False, [1, 10, 3, 20, 2, 11, 3], [21, 2]))

    (record,) = native.tape.records(opening)
    assert len(record["generations"]) == 2
