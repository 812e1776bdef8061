"""Attribution on real engines, with the tokenizer found from their model cards."""

import json

import openai
import pytest

from tests.support import native_encoders
from tests.support.conversations import SEARCH, call, result, says, system
from tests.support.lab import WEATHER, engine_url
from tests.support.messages import WEATHER_TOOL, client_of, tool_result, turn
from tests.support.servers import in_thread
from tests.support.toy import user
from tests.support.vocabularies import chat_model
from tokentape import TokenFlag

pytestmark = pytest.mark.live

MODEL = "tiny-qwen3"
SYSTEM, QUESTION, RESULT, THANKS = "Be brief.", "Weather? SAY[{}]", "21 C", "Thanks"


@pytest.fixture(params=["vllm", "sglang"], scope="module")
def tape(request, tmp_path_factory):
    """One server for each engine, so that its worker loads the tokenizer once."""
    with in_thread(upstream=engine_url(request.param), data_dir=tmp_path_factory.mktemp("d")) as t:
        yield t


def openai_client(tape):
    return openai.OpenAI(base_url=f"{tape.url}/v1", api_key="k")


def chat(tape, question, stream):
    client, messages = openai_client(tape), [system(SYSTEM), user(question)]
    for _ in range(3):
        request = {"model": MODEL, "messages": messages, "tools": [WEATHER]}
        if stream:
            with client.chat.completions.stream(**request) as events:
                reply = events.until_done().current_completion_snapshot.choices[0].message
        else:
            reply = client.chat.completions.create(**request).choices[0].message
        calls = reply.tool_calls or []
        results = [{"role": "tool", "tool_call_id": c.id, "content": RESULT} for c in calls]
        messages += [reply.model_dump(exclude_none=True), *(results or [user(THANKS)])]


def messages(tape, question, stream):
    client, turns = client_of(tape), [user(question)]
    for _ in range(3):
        request = {"model": MODEL, "messages": turns, "tools": [WEATHER_TOOL], "system": SYSTEM}
        request |= {"max_tokens": 200, "thinking": {"type": "adaptive"}}
        if stream:
            with client.messages.stream(**request) as events:
                blocks = events.get_final_message().content
        else:
            blocks = client.messages.create(**request).content
        results = [tool_result(block.id, RESULT) for block in blocks if block.type == "tool_use"]
        turns += [turn("assistant", *blocks), turn("user", *results) if results else user(THANKS)]


def responses(tape, question, stream):
    client, items = openai_client(tape), [user(question)]
    for _ in range(3):
        tools = [{"type": "function"} | WEATHER["function"]]
        request = {"model": MODEL, "input": items, "tools": tools, "instructions": SYSTEM}
        if stream:
            output = list(client.responses.create(**request, stream=True))[-1].response.output
        else:
            output = client.responses.create(**request).output
        results = [
            {"type": "function_call_output", "call_id": item.call_id, "output": RESULT}
            for item in output
            if item.type == "function_call"
        ]
        items += [item.model_dump(exclude_none=True) for item in output]
        items += results or [user(THANKS)]


def texts(record, kind):
    decode, ids = chat_model("qwen3").vocabulary.tokenizer.decode, record["token_ids"]
    spans = [span for span in record["spans"] if span["kind"] == kind]
    found = (decode(ids[s["start"] : s["end"]], skip_special_tokens=False).strip() for s in spans)
    return [text for text in found if text]


@pytest.mark.parametrize("script", ["tool", "drift"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("converse", [chat, messages, responses])
def test_a_conversation_with_reasoning_and_tools_is_attributed(tape, converse, stream, script):
    earlier = {trajectory["id"] for trajectory in tape.trajectories()}

    converse(tape, QUESTION.format(script), stream)

    (trajectory,) = {trajectory["id"] for trajectory in tape.trajectories()} - earlier
    *_, last = records = tape.records(trajectory)
    assert [record["attribution_failure"] for record in records] == [None] * len(records)
    assert sum(g["trained"] for record in records for g in record["generations"]) == 3
    assert texts(last, "system") == [SYSTEM]
    assert texts(last, "user") == [QUESTION.format(script), THANKS]
    assert texts(last, "tool_result") == [RESULT]
    assert texts(last, "reasoning") == ["<think>\nBe polite.\n</think>"]
    assert texts(last, "text") == ["It is 21 C in Paris.<|im_end|>", "You are welcome.<|im_end|>"]
    assert json.loads(texts(last, "tool_schema")[0])["function"]["name"] == "get_weather"
    assert all("get_weather" in texts(record, "tool_call")[0] for record in records)
    for record in records:
        assert all(f & TokenFlag.CONTENT for f in record["flags"] if f & TokenFlag.SAMPLED)


PARTS = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
CALLED = [user("Hi"), says(None, "Look.", call(1, "search", query="é", limit=2))]
REASONED = says("", None, call(1, "f")) | {"reasoning": "Hm."}
REORDERED = {"type": "function", "function": {"parameters": {}, "name": "f", "unknown": 1}}
NAMED = {"type": "function", "function": {"name": "search"}}
RESHAPED = {
    "parts": {"messages": [system(PARTS), user(PARTS)]},
    "result in parts": {"messages": [*CALLED, result(1, "search", PARTS)], "tools": [SEARCH]},
    "other reasoning field": {"messages": [user("Hi"), REASONED, result(1, "f", "Done")]},
    "tool dump": {"tools": [REORDERED, {"type": "function", "function": {"name": "g"}}]},
    "strict tool": {"tools": [SEARCH | {"function": SEARCH["function"] | {"strict": False}}]},
    "no tool chosen": {"tools": [WEATHER], "tool_choice": "none"},
    "one tool chosen": {"tools": [WEATHER, SEARCH], "tool_choice": NAMED},
    "developer": {"messages": [system("A"), {"role": "developer", "content": "B"}, user("Hi")]},
    "billing header": {"messages": [system("x-anthropic-billing-header: 1\nA"), user("Hi")]},
    "final assistant": {"messages": [user("Hi"), says("Well")]},
    "prefill": {
        "messages": [user("Hi"), says("Well")],
        "continue_final_message": True,
        "add_generation_prompt": False,
    },
    "prefill after reasoning": {
        "messages": [user("Hi"), says("Hello", "Greet."), user("And?"), says("Well, ")],
        "continue_final_message": True,
        "add_generation_prompt": False,
    },
    "no effort": {"reasoning_effort": "none"},
    "template arguments": {"chat_template_kwargs": {"enable_thinking": False}},
    "not NFC": {"messages": [user("Cafe\u0301 <|im_end|>")]},
}


def test_what_an_engine_does_to_a_request_is_mirrored(tape):
    failures = {}
    for name, fields in RESHAPED.items():
        reply = tape.chat(**{"messages": [user("Hi")], "model": MODEL, "max_tokens": 8} | fields)
        assert reply.is_success, (name, reply.text)
        failures[name] = tape.records(reply)[0]["attribution_failure"]

    assert failures == dict.fromkeys(RESHAPED)


def test_a_trained_model_of_another_family_is_attributed(start_tape):
    tape, turns = start_tape(upstream=engine_url("smollm2")), []
    for question in ("Name a river.", "Where is it?"):
        turns.append(user(question))
        reply = tape.chat(turns, "/t/one", model="smollm2", max_tokens=20, temperature=0)
        turns.append(says(reply.json()["choices"][0]["message"]["content"]))

    assert {record["content_attribution_complete"] for record in tape.records("one")} == {True}


@pytest.mark.parametrize("encoder", native_encoders.VOCABULARIES)
def test_prompts_from_vllms_own_encoders_are_attributed(encoder):
    assert native_encoders.failures(encoder) == {}
