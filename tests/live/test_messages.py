"""The official Anthropic SDK, through the proxy, on real engines."""

import json
import math

import anthropic
import pytest

from tests.support.client_requests import sent_by
from tests.support.messages import (
    WEATHER_TOOL,
    checked_events,
    checked_message,
    client_of,
    tool_result,
    turn,
)
from tests.support.toy import user

pytestmark = pytest.mark.live

BASE = {"model": "tiny-qwen3", "max_tokens": 200}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, tape):
    client = client_of(tape)

    def ask(*messages, **fields):
        fields = BASE | {"messages": messages} | fields
        if request.param == "whole":
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as events:
            return events.get_final_message()

    return ask


def kinds(message):
    return [block.type for block in message.content]


def results_for(reply):
    calls = [block for block in reply.content if block.type == "tool_use"]
    return turn("user", *(tool_result(call.id, "21 C") for call in reversed(calls)))


def test_reasoning_and_parallel_tools_leave_full_evidence(tape, ask):
    settings = {"tools": [WEATHER_TOOL], "system": "Be brief.", "thinking": {"type": "adaptive"}}
    messages = [user("Weather? SAY[parallel]")]
    calling = ask(*messages, **settings)
    messages += [{"role": "assistant", "content": calling.content}, results_for(calling)]
    answering = ask(*messages, **settings)
    last = ask(*messages, turn("assistant", *answering.content), user("Thanks"), **settings)

    assert kinds(calling) == ["thinking", "text", "tool_use", "tool_use"]
    assert [block.input["city"] for block in calling.content[2:]] == ["Paris", "Zürich"]
    assert (calling.stop_reason, answering.stop_reason) == ("tool_use", "end_turn")
    assert answering.content[1].text.strip() == "Both are sunny."
    (trajectory,) = tape.trajectories()
    for reply, exchange in zip([calling, answering, last], tape.exchanges(trajectory), strict=True):
        (generation,) = exchange["generations"]
        usage = reply.usage
        assert checked_message(exchange["response"])["id"] == reply.id
        assert generation["evidence_problem"] is None
        assert len(generation["token_ids"]) == len(generation["logprobs"]) == usage.output_tokens
        assert all(map(math.isfinite, generation["logprobs"]))
        prompt_length = usage.input_tokens + usage.cache_read_input_tokens
        assert len(generation["prompt_token_ids"]) == prompt_length


def test_system_text_after_a_tool_result_keeps_the_rollout_in_one_record(tape, ask):
    messages = [user("Weather? SAY[tool]"), turn("system", "It is Monday.")]
    calling = ask(*messages, tools=[WEATHER_TOOL])
    messages += [
        turn("assistant", *calling.content),
        results_for(calling),
        turn("system", "Hurry."),
    ]
    ask(*messages, tools=[WEATHER_TOOL])

    (trajectory,) = tape.trajectories()
    (record,) = tape.records(trajectory)
    assert len(record["generations"]) == 2


@pytest.mark.parametrize("script", ["parallel", "emoji", "empty", "badjson", "drift"])
def test_every_event_is_valid(tape, script):
    asked = BASE | {"messages": [user(f"SAY[{script}]")], "tools": [WEATHER_TOOL], "stream": True}

    events = checked_events(tape.post("/v1/messages", json=asked).content)

    assert events[-1] == {"type": "message_stop"}


def test_limits_stops_and_the_thinking_switch_reach_the_engine(ask):
    hello = user("SAY[hello]")

    short, stopped = ask(hello, max_tokens=3), ask(hello, stop_sequences=[" there"])
    plain = ask(hello, thinking={"type": "disabled"})

    assert (short.stop_reason, short.usage.output_tokens) == ("max_tokens", 3)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " there")
    assert stopped.content[-1].text.strip() == "Hello"
    assert [block.text for block in plain.content] == ["Hello there!"]


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "get_weather"}])
def test_a_tool_can_be_forced(ask, choice):
    """The script has no call. The engine's grammar forces one, and the model fills it at random."""
    reply = ask(user("SAY[hello]"), tools=[WEATHER_TOOL], tool_choice=choice)

    call = next(block for block in reply.content if block.type == "tool_use")
    assert (call.name, type(call.input)) == ("get_weather", dict)


def test_structured_output_is_enforced(ask):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    wanted = {"format": {"type": "json_schema", "schema": schema}}

    reply = ask(user("SAY[hello]"), output_config=wanted)

    assert isinstance(json.loads(reply.content[-1].text)["n"], int)


def test_a_prefill_is_continued(tape, ask):
    def prompt(*messages):
        reply = ask(*messages, thinking={"type": "disabled"}, max_tokens=2)
        return tape.api(f"/exchanges/{reply.id}")["generations"][0]["prompt_token_ids"]

    shorter, longer = (prompt(user("Count"), turn("assistant", t)) for t in ("One", "One two"))

    assert longer[:-1] == shorter


@pytest.mark.parametrize(
    "fields",
    [
        {"system": "Be brief.", "tools": [WEATHER_TOOL]},
        {"thinking": {"type": "disabled"}},
        {"tools": [WEATHER_TOOL], "tool_choice": {"type": "none"}},
        {"messages": [user("Count"), turn("assistant", "One")]},
    ],
    ids=["tools", "no thinking", "no call", "prefill"],
)
def test_a_token_count_is_the_length_of_the_real_prompt(tape, fields):
    client = client_of(tape)
    asked = {"model": BASE["model"], "messages": [user("Hi")]} | fields

    counted = client.messages.count_tokens(**asked).input_tokens
    reply = client.messages.create(**asked, max_tokens=1)

    (generation,) = tape.api(f"/exchanges/{reply.id}")["generations"]
    assert counted == len(generation["prompt_token_ids"])
    assert len(tape.trajectories()) == 1


def test_a_request_that_is_too_long_is_refused_in_the_engines_words(ask):
    with pytest.raises(anthropic.APIStatusError, match="131072") as refusal:
        ask(user("Hi"), max_tokens=10**6, timeout=60)

    assert refusal.value.body["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    ("client", "number"), [("claude-code", 28), ("claude-code", 32), ("opencode", 14)]
)
def test_the_engines_take_what_real_agents_send(tape, client, number):
    answer = tape.post("/v1/messages", json=sent_by(client, number)["body"] | BASE)

    assert checked_events(answer.content)[-1] == {"type": "message_stop"}
    assert tape.exchanges(answer)[0]["generations"][0]["evidence_problem"] is None


@pytest.mark.parametrize("limit", [{"stop_sequences": ["ris"]}, {}], ids=["stop", "max_tokens"])
def test_a_streamed_call_that_is_cut_has_broken_json(tape, limit):
    asked = BASE | {"messages": [user("SAY[tool]")], "tools": [WEATHER_TOOL]}
    length = tape.post("/v1/messages", json=asked).json()["usage"]["output_tokens"]
    asked |= {"stream": True} | (limit or {"max_tokens": length - 3})

    events = checked_events(tape.post("/v1/messages", json=asked).content)

    arguments = "".join(event.get("delta", {}).get("partial_json", "") for event in events)
    assert arguments.startswith('{"city"')
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)


def test_a_prefills_continuation_is_text_for_the_agent_and_in_the_store(tape, ask):
    script = "SAY[WyIgbm9vbi4iLCAiIG5vb24uIl0]"

    reply = ask(user(f"When is high tide? {script}"), turn("assistant", "High tide is at"))

    assert [(block.type, block.text) for block in reply.content] == [("text", " noon.")]
    assert tape.only_exchange()["generations"][0]["message"]["content"] == " noon."


def test_a_rollout_with_stand_ins_is_one_attributed_record(tape, ask):
    source = {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}
    messages = [user("Weather? SAY[tool]")]
    calling = ask(*messages, tools=[WEATHER_TOOL])
    read = tool_result(calling.content[-1].id, [{"type": "document", "source": source}])

    ask(*messages, turn("assistant", *calling.content), turn("user", read), tools=[WEATHER_TOOL])

    (trajectory,) = tape.trajectories()
    (record,) = tape.records(trajectory)
    assert (len(record["generations"]), record["content_attribution_complete"]) == (2, True)
