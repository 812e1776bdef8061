"""Messages through the whole proxy, translated."""

import threading

import anthropic
import pytest

from tests.support import recordings, toy
from tests.support.client_requests import sent_by
from tests.support.messages import (
    WEATHER_TOOL,
    checked_events,
    checked_message,
    client_of,
    request,
    text,
    tool_result,
    tool_use,
    turn,
)
from tokentape.engines import exchanges
from tokentape.proxy import downstream

HI = request(toy.user("Hi"))
WEB_SEARCH = {"type": "web_search_20250305", "name": "search"}
OPENING, WORDS, FINISH, USAGE = toy.chunks(toy.completion(HI, {"content": "OK."}))


def pausing(before, after):
    """Return an upstream's answer that waits between two runs of chunks, and what resumes it."""
    resume = threading.Event()

    def answer(_, reply):
        reply.begin()
        for chunk in before:
            reply.event(chunk)
        if resume.wait(60):
            for chunk in [*after, b"[DONE]"]:
                reply.event(chunk)
        reply.end()

    return answer, resume


def test_the_first_text_reaches_the_agent_while_the_upstream_is_paused(tape, upstream):
    upstream.answer, resume = pausing([OPENING, WORDS], [FINISH, USAGE])

    with client_of(tape).messages.stream(**HI) as events:
        assert next(events.text_stream) == "OK."
        resume.set()
        assert events.get_final_message().stop_reason == "end_turn"


def test_a_long_prefill_is_filled_with_pings(tape, upstream, monkeypatch):
    monkeypatch.setattr(downstream, "KEEP_ALIVE_SECONDS", 0.02)
    upstream.answer, resume = pausing([], [OPENING, WORDS, FINISH, USAGE])
    stream = b""

    with tape.stream("POST", "/v1/messages", json=HI | {"stream": True}) as response:
        for data in response.iter_bytes():
            stream += data
            if stream.count(b"event: ping") > 1:
                resume.set()

    assert checked_events(stream)[-1] == {"type": "message_stop"}


@pytest.mark.parametrize("stream", [False, True])
def test_the_exchange_is_stored_as_messages_with_exact_ids(tape, upstream, stream):
    asked = HI | {"stream": stream, "tools": [WEB_SEARCH, WEATHER_TOOL]}

    answer = tape.post("/v1/messages?beta=true", json=asked)

    seen = checked_events(answer.content)[0]["message"] if stream else answer.json()
    exchange = tape.api(f"/exchanges/{seen['id']}")
    assert (exchange["protocol"], exchange["request"]) == ("messages", asked)
    assert checked_message(exchange["response"])["content"] == [text("OK.")]
    assert exchange["notes"]["tools_left_out"] == ["web_search_20250305"]
    assert exchange["generations"][0]["prompt_token_ids"] == toy.prompt_ids(HI["messages"])
    assert [each.path.partition("?")[0] for each in upstream.seen] == ["/v1/chat/completions"]


def test_what_has_no_chat_form_never_reaches_the_engine(tape, upstream):
    asked = request(toy.user("Hi"), turn("assistant", {"type": "hologram"}))

    with pytest.raises(anthropic.BadRequestError, match="hologram") as refusal:
        client_of(tape).messages.create(**asked)

    assert refusal.value.body["error"]["type"] == "invalid_request_error"
    assert not upstream.seen


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "case", ["vllm/smol_chat_error_context", "sglang/qwen3_chat_error_context"]
)
def test_an_engines_refusal_keeps_its_words_in_the_shape_of_messages(tape, upstream, case, stream):
    recording = recordings.load(case)
    upstream.answer = lambda _, reply: reply.replay(recording)

    answer = tape.post("/v1/messages", json=HI | {"stream": stream})

    (body,) = recording.documents
    error = {"type": "invalid_request_error", "message": body.get("error", body)["message"]}
    assert (answer.status_code, answer.json()) == (400, {"type": "error", "error": error})


@pytest.mark.parametrize("stream", [False, True])
def test_an_abort_is_an_error_to_the_agent(tape, upstream, stream):
    whole = toy.completion(HI, {"content": "Half"}, "abort")
    upstream.answer = lambda _, r: r.stream(toy.chunks(whole)) if stream else r.send(whole)

    with pytest.raises(anthropic.APIStatusError, match="abort"):
        list(client_of(tape).messages.create(**HI, stream=stream))

    assert tape.only_exchange()["status"] == "aborted"


def test_an_upstream_that_hangs_up_ends_the_stream_in_an_error(tape, upstream):
    def answer(_, reply):
        reply.begin()
        reply.event(OPENING)
        reply.event(WORDS)
        reply.hang_up()

    upstream.answer = answer

    events = checked_events(tape.post("/v1/messages", json=HI | {"stream": True}).content)

    exchange = tape.only_exchange()
    assert events[-1]["type"] == exchange["status"] == "error"
    assert exchange["response"]["content"] == [text("OK.")]


def send(tape, client, number):
    """Send a recorded request without the trajectory that its URL named."""
    sent = sent_by(client, number)
    headers = {k: v for k, v in sent["headers"].items() if k not in ("host", "content-length")}
    answer = tape.post(sent["path"].removeprefix("/t/run-1"), headers=headers, json=sent["body"])
    assert answer.status_code == 200, answer.text
    return answer


def served(tape, client, number):
    answer = send(tape, client, number)
    if "event-stream" not in answer.headers["content-type"]:
        return checked_message(answer.json())["id"]
    events = checked_events(answer.content)
    assert events[-1] == {"type": "message_stop"}
    return events[0]["message"]["id"]


def span(first, last):
    return list(range(first, last + 1))


CLAUDE_CODE_SESSIONS = [
    *(span(1, 8), span(9, 12) + span(15, 17), span(18, 21), span(22, 25), span(26, 28)),
    *([29, 30], [31, 32], [33], [34, 35], [36, 37], span(38, 40)),
]


@pytest.mark.parametrize(
    ("client", "sessions", "sub_agents", "purposes"),
    [
        ("claude-code", CLAUDE_CODE_SESSIONS, [6, 7, 10, 11], {15: "compaction", 16: "compaction"}),
        ("opencode", [span(10, 14)], [], {10: "title"}),
    ],
)
def test_each_session_of_a_real_agent_is_one_trajectory(
    tape, client, sessions, sub_agents, purposes
):
    ids = {number: served(tape, client, number) for session in sessions for number in session}

    exchanges = {number: tape.api(f"/exchanges/{ids[number]}") for number in ids}
    groups = {}
    for number, exchange in exchanges.items():
        assert exchange["generations"][0]["evidence_problem"] is None
        groups.setdefault(exchange["trajectory_id"], []).append(number)
    assert list(groups.values()) == sessions
    assert [n for n, exchange in exchanges.items() if exchange["thread"]] == sub_agents
    assert {n: e["purpose"] for n, e in exchanges.items() if e["purpose"]} == purposes


@pytest.mark.parametrize("number", [13, 14])
def test_claude_codes_token_counts_come_from_the_engine_and_are_no_turns(tape, upstream, number):
    upstream.answer = lambda _, reply: reply.send({"count": 3, "tokens": [7, 8, 9]})

    assert send(tape, "claude-code", number).json() == {"input_tokens": 3}
    assert [seen.path for seen in upstream.seen] == ["/tokenize"]
    assert tape.trajectories() == []


@pytest.mark.parametrize("stream", [False, True])
def test_an_unknown_finish_reason_is_an_error_to_the_agent(tape, upstream, stream):
    whole = toy.completion(HI, {"tool_calls": [toy.tool_call("a")]}, "preempted")
    whole["choices"][0]["token_ids"][-1] = 99
    upstream.answer = lambda _, r: r.stream(toy.chunks(whole)) if stream else r.send(whole)

    with pytest.raises(anthropic.APIStatusError, match="preempted"):
        list(client_of(tape).messages.create(**HI, stream=stream))


def test_message_start_has_the_length_of_the_prompt(tape):
    with client_of(tape).messages.create(**HI, stream=True) as events:
        usage = next(events).message.usage

    assert (usage.input_tokens, usage.output_tokens) == (len(toy.prompt_ids(HI["messages"])), 0)


def test_a_pdf_in_a_tool_result_is_named_to_the_model_and_in_the_exchange(tape, upstream):
    source = {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}
    read = tool_result("a", [text("Read."), {"type": "document", "source": source}])
    asked = request(toy.user("Hi"), turn("assistant", tool_use("a")), turn("user", read))

    reply = client_of(tape).messages.create(**asked)

    exchange, sent = tape.only_exchange(), upstream.seen[0].json["messages"]
    assert reply.content[0].text == "OK."
    assert sent[-1]["content"] == "Read.\n[A PDF cannot be shown to you here.]"
    assert exchange["chat_request"]["messages"] == sent
    assert exchange["notes"]["content_left_out"] == ["document"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_offers_only_a_hosted_search_is_refused(tape, upstream, stream):
    with pytest.raises(anthropic.BadRequestError, match="no search was run"):
        client_of(tape).messages.create(**HI, tools=[WEB_SEARCH], stream=stream)

    assert not upstream.seen


@pytest.mark.parametrize("stream", [False, True])
def test_the_agent_is_told_the_stored_end_and_not_the_engines_word(
    tape, upstream, monkeypatch, stream
):
    def judged_as_cut(*arguments, read=exchanges.read_generations):
        (generation,) = read(*arguments)
        generation.finish_reason = "length"
        return [generation]

    monkeypatch.setattr(exchanges, "read_generations", judged_as_cut)
    whole = toy.completion(HI, {"tool_calls": [toy.tool_call("a", '{"a": 1}')]}, "tool_calls")
    upstream.answer = lambda _, r: r.stream(toy.chunks(whole)) if stream else r.send(whole)

    answer = tape.post("/v1/messages", json=HI | {"stream": stream})

    ending = checked_events(answer.content)[-2]["delta"] if stream else answer.json()
    assert ending["stop_reason"] == "max_tokens"
    assert tape.only_exchange()["response"]["content"][0]["input"] == {"INVALID_JSON": '{"a": 1'}
