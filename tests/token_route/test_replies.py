import json
from functools import partial

import anthropic
import pytest

from tests.support import token_engine, vocabularies
from tests.support.lab import WEATHER
from tests.support.recordings import chunks_of
from tests.support.replies import message_of, whole
from tests.support.sdk_agents import MODEL, Chat, Messages, Responses
from tests.support.servers import wait_until
from tests.support.token_engine import END, ids_of, text_of
from tests.support.toy import user

HI = [user("Hi")]
THOUGHT = "<think>\nLook.\n</think>\n\n"


def call(city):
    return (
        f'<tool_call>\n{{"name": "get_weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
    )


def generation_of(tape, reply):
    return tape.exchanges(reply)[-1]["generations"][0]


def test_a_reply_is_parsed_and_its_ids_are_recorded(engine, tape, stream):
    engine.say(THOUGHT, "Both 🦩 𓀀.\n", call("Paris"), "\n", call("Zürich"), END)

    reply = tape.chat(HI, tools=[WEATHER], stream=stream)

    assert message_of(whole(reply)) == {
        "reasoning": "\nLook.\n",
        "content": "\n\nBoth 🦩 𓀀.\n",
        "calls": [("get_weather", '{"city": "Paris"}'), ("get_weather", '{"city": "Zürich"}')],
        "finish": "tool_calls",
    }
    assert b"token_route" not in reply.content
    assert ("usage" in whole(reply)) is not stream
    rendered = vocabularies.tokenizer("qwen3").apply_chat_template(
        HI, [WEATHER], add_generation_prompt=True, return_dict=False
    )
    (record,) = tape.records(reply)
    assert record["token_ids"] == rendered + engine.ids == engine.prompt + engine.ids
    assert record["logprobs"][len(rendered) :] == [-token / 1e6 for token in engine.ids]
    assert record["content_attribution_complete"]
    assert generation_of(tape, reply)["stop_tokens"] == 1


def test_text_is_streamed_token_by_token_and_in_whole_characters(engine, tape):
    engine.say("One", " two", "𓀀", END)
    assert len(ids_of("𓀀")) > 1

    chunks = chunks_of(tape.chat(HI, stream=True).content)

    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert deltas == [{"role": "assistant"}, *({"content": t} for t in ("One", " two", "𓀀")), {}]


def test_a_long_call_does_not_leave_the_stream_silent(engine, tape):
    engine.say(call("a " * 600), END)

    chunks = chunks_of(tape.chat(HI, tools=[WEATHER], stream=True).content)

    deltas = [list(chunk["choices"][0]["delta"]) for chunk in chunks]
    assert deltas == [["role"], [], [], ["tool_calls"], []]


@pytest.mark.parametrize(
    ("text", "finish"), [(call("Paris")[:-20], "length"), (call('"Paris'), "stop")]
)
def test_a_cut_or_malformed_call_is_text(engine, tape, stream, text, finish):
    engine.say(text, END * (finish == "stop"), finish=finish)

    message = message_of(whole(tape.chat(HI, tools=[WEATHER], stream=stream)))

    assert message == {"reasoning": "", "content": text, "calls": [], "finish": finish}


@pytest.mark.parametrize("fields", [{}, {"tools": [WEATHER], "tool_choice": "none"}])
def test_a_call_is_text_where_no_tool_is_offered(engine, tape, fields):
    engine.say(call("Paris"), END)

    assert message_of(whole(tape.chat(HI, **fields)))["content"] == call("Paris")


def test_only_the_first_call_is_given_to_an_agent_that_takes_one(engine, tape):
    engine.say(call("Paris"), "\n", call("Rome"), END)

    message = message_of(whole(tape.chat(HI, tools=[WEATHER], parallel_tool_calls=False)))

    assert message["calls"] == [("get_weather", '{"city": "Paris"}')]


@pytest.mark.parametrize(
    ("fields", "content"),
    [({}, "a STOP b "), ({"include_stop_str_in_output": True}, "a STOP b STOP")],
)
def test_a_reply_ends_at_the_stop_string_that_the_engine_matched(
    engine, tape, stream, fields, content
):
    engine.say("a STOP b", " ST", "O", "Ped", stop="STOP")

    reply = tape.chat(HI, stop="STOP", min_tokens=4, stream=stream, **fields)

    assert message_of(whole(reply))["content"] == content
    assert engine.sampling["stop"] == ["STOP"]
    generation = generation_of(tape, reply)
    assert (generation["stop_reason"], generation["stop_tokens"]) == ("STOP", 3)


def test_text_that_only_began_like_a_stop_string_is_given_out(engine, tape):
    engine.say("a ST", END)

    assert message_of(whole(tape.chat(HI, stop=["STOP"], stream=True)))["content"] == "a ST"


def test_an_agents_stop_token_is_not_text(engine, tape, stream):
    (token,) = ids_of("!")
    engine.say("Hi", "!", stop=token)

    reply = tape.chat(HI, stop_token_ids=[token], stream=stream)

    assert message_of(whole(reply))["content"] == "Hi"
    assert generation_of(tape, reply)["stop_tokens"] == 1


@pytest.mark.parametrize(("skips", "content"), [(True, "ab"), (False, "a<|im_start|>b")])
def test_special_tokens_are_text_only_on_request(engine, tape, skips, content):
    engine.say("a<|im_start|>b", END)

    assert message_of(whole(tape.chat(HI, skip_special_tokens=skips)))["content"] == content


def test_each_of_several_choices_is_a_record(engine, tape, stream):
    engine.say(THOUGHT, "Hello.", END)

    reply = tape.chat(HI, n=3, stream=stream, stream_options={"include_usage": True})

    response = whole(reply)
    assert [message_of(response, index)["content"] for index in range(3)] == ["\n\nHello."] * 3
    usage = response["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]) == (
        *(len(engine.prompt), 3 * len(engine.ids)),
        len(engine.prompt) + 3 * len(engine.ids),
    )
    assert usage["completion_tokens_details"] == {"reasoning_tokens": 3 * len(ids_of("\nLook.\n"))}
    assert [sum(record["loss_mask"]) for record in tape.records(reply)] == [len(engine.ids)] * 3


@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
@pytest.mark.parametrize(
    ("prefill", "sampled", "reasoning", "content"),
    [
        ("The answer is <", " 4", "", " 4"),
        ("<think>\nFirst", ", look.</think>Done", ", look.", "Done"),
    ],
)
def test_only_what_follows_a_prefill_is_the_reply(
    engine, tape, stream, prefill, sampled, reasoning, content
):
    engine.say(sampled, END)
    messages = [*HI, {"role": "assistant", "content": prefill}]

    reply = tape.chat(
        messages, continue_final_message=True, add_generation_prompt=False, stream=stream
    )

    assert text_of(engine.prompt).endswith(f"assistant\n{prefill}")
    message = message_of(whole(reply))
    assert (message["reasoning"], message["content"]) == (reasoning, content)


def test_an_agent_gets_the_logprobs_and_ids_that_it_asks_for(engine, tape, stream):
    engine.say(THOUGHT, "é𓀀", END)

    response = whole(tape.chat(HI, logprobs=True, return_token_ids=True, stream=stream))

    (choice,) = response["choices"]
    entries = choice["logprobs"]["content"]
    assert [entry["logprob"] for entry in entries] == [-token / 1e6 for token in engine.ids]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == text_of(
        engine.ids
    )
    assert (response["prompt_token_ids"], choice["token_ids"]) == (engine.prompt, engine.ids)


def test_reasoning_that_the_agent_does_not_want_is_still_trained_on(engine, tape):
    engine.say(THOUGHT, "Hello.", END)

    reply = tape.chat(HI, include_reasoning=False)

    assert message_of(whole(reply))["reasoning"] == ""
    assert sum(tape.records(reply)[0]["loss_mask"]) == len(engine.ids)


def test_an_aborted_reply_gives_no_record(engine, tape, stream):
    engine.say("Half", finish="abort")

    reply = tape.chat(HI, stream=stream)

    assert (tape.exchanges(reply)[0]["status"], tape.records(reply)) == ("aborted", [])


def test_another_models_tokenizer_is_found_out(engine, start_route, stream):
    engine.say("Hello there, and welcome.", END)
    tape = start_route(tokenizer=[str(vocabularies.folder("qwen3.5"))])

    reply = tape.chat(HI, stream=stream)

    assert "Pass the engine's with --tokenizer" in whole(reply)["error"]["message"]
    assert tape.records(reply) == []


def test_an_id_that_the_tokenizer_lacks_has_no_text_and_is_recorded(engine, tape, stream):
    engine.ids = [*ids_of("One"), len(vocabularies.tokenizer("qwen3")), *ids_of(" two", END)]

    reply = tape.chat(HI, stream=stream)

    assert message_of(whole(reply))["content"] == "One two"
    assert tape.records(reply)[0]["token_ids"] == engine.prompt + engine.ids


@pytest.mark.parametrize("body", [b"<html>", b"{}", b'{"choices": [{"index": 0, "text": "Hi"}]}'])
def test_an_answer_without_ids_is_an_error(engine, tape, stream, body):
    engine.answer = lambda _, reply: reply.stream([body]) if stream else reply.send(body)

    reply = tape.chat(HI, stream=stream)

    assert whole(reply)["error"]["code"] == "upstream_error"
    assert reply.status_code == (200 if stream else 502)
    assert tape.exchanges(reply)[0]["status"] == "error"


def test_a_refusal_in_the_first_event_has_its_status(engine, tape):
    engine.answer = lambda _, reply: reply.stream([b'{"error": {"message": "No.", "code": 400}}'])

    reply = tape.chat(HI, stream=True)

    assert (reply.status_code, reply.json()["error"]["message"]) == (400, "No.")


def test_an_agent_that_hangs_up_ends_the_engines_call(engine, tape):
    answer, saw = engine.answer, []

    def hold(seen, reply):
        def first_only(events):
            reply.begin()
            reply.event(events[0])
            saw.append(reply.sees_hang_up())

        reply.stream = first_only
        answer(seen, reply)

    engine.answer = hold
    request = {"model": "policy", "messages": HI, "stream": True}
    with tape.stream("POST", "/v1/chat/completions", json=request) as response:
        next(response.iter_bytes())

    assert tape.only_exchange()["status"] == "disconnected"
    assert wait_until(lambda: saw) == [True]


def test_the_sdks_hold_a_conversation_that_is_one_record(engine, start_route, stream):
    engine.model = MODEL
    tape = start_route(preserve_history=True)
    for agent in (Chat(), Messages(), Responses()):
        history = [user(f"Weather, {agent}?")]
        for pieces in ([call("Paris").replace(": ", ":")], ["Sun", "ny."], ["Bye."]):
            engine.say(THOUGHT, *pieces, END)
            replies, results = agent.ask(tape.url, history, stream)
            history += [*replies, *(results or [user("Thanks")])]

    records = [tape.records(trajectory) for trajectory in tape.trajectories()]
    assert [[len(record["generations"]) for record in own] for own in records] == [[3]] * 3
    assert all(record["content_attribution_complete"] for (record,) in records)


def test_tokens_are_counted_without_the_engine(engine, tape):
    client = anthropic.Anthropic(base_url=tape.url, api_key="k").messages

    counted = client.count_tokens(model="policy", messages=HI).input_tokens

    assert engine.seen == []
    assert counted == client.create(model="policy", messages=HI, max_tokens=9).usage.input_tokens


def test_a_stream_of_messages_begins_with_the_length_of_the_prompt(engine, tape):
    client = anthropic.Anthropic(base_url=tape.url, api_key="k").messages

    start, *_ = client.create(model="policy", messages=HI, max_tokens=9, stream=True)

    assert start.message.usage.input_tokens == len(engine.prompt)


def test_a_prefill_of_messages_goes_on_as_text(engine, tape):
    engine.say(" noon.", END)
    client = anthropic.Anthropic(base_url=tape.url, api_key="k").messages
    asked = [*HI, {"role": "assistant", "content": "High tide is at"}]

    reply = client.create(model="policy", messages=asked, max_tokens=9)

    assert [block.text for block in reply.content] == [" noon."]


@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_an_abort_with_a_status_is_an_error(engine, tape, stream):
    finish = {"type": "abort", "status_code": 503, "message": "The request queue is full."}
    body = json.dumps(
        {"output_ids": [], "meta_info": {"completion_tokens": 0, "finish_reason": finish}}
    )
    engine.answer = lambda _, r: r.stream([body.encode()]) if stream else r.send(body.encode())

    assert whole(tape.chat(HI, stream=stream))["error"]["message"] == "The request queue is full."


def test_a_hidden_token_inside_what_looks_like_a_tag_is_no_other_tokenizer(
    engine, tape, monkeypatch
):
    monkeypatch.setattr(token_engine, "text_of", partial(text_of, skip_special_tokens=True))
    engine.say("a<b", "<|im_start|>", "c> more text", END)

    assert message_of(whole(tape.chat(HI)))["content"] == "a<bc> more text"
