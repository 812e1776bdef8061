"""The official SDK on Responses, through both real engines."""

import json

import httpx
import openai
import pydantic
import pytest
from openai.types.responses import Response

from tests.support.client_requests import sent_by, served
from tests.support.lab import WEATHER, engine_url, lab
from tests.support.responses import (
    PATCH_TOOL,
    WEATHER_TOOL,
    call,
    checked_events,
    result,
    results_for,
    said,
    thought,
)
from tests.support.toy import tool_call, user

pytestmark = pytest.mark.live

MODEL = "tiny-qwen3"


@pytest.fixture
def client(tape):
    return openai.OpenAI(base_url=f"{tape.url}/v1", api_key="k", max_retries=0)


def ask(client, stream, **request):
    if not stream:
        return client.responses.create(model=MODEL, **request)
    with client.responses.stream(model=MODEL, **request) as events:
        return events.get_final_response()


def checked(tape, stream, **request):
    answer = tape.post("/v1/responses", json={"model": MODEL, "stream": stream} | request)
    assert answer.status_code == 200, answer.text
    response = checked_events(answer.content)[-1]["response"] if stream else answer.json()
    Response.model_validate(response, strict=True)
    return response


def generations(tape):
    (trajectory,) = tape.trajectories()
    return [g for exchange in tape.exchanges(trajectory) for g in exchange["generations"]]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("names_previous", [False, True])
def test_reasoning_and_parallel_tools_leave_full_evidence(tape, client, stream, names_previous):
    items, responses = [user("Weather? SAY[parallel]")], []
    for _ in range(3):
        link = {"previous_response_id": responses[-1].id} if responses and names_previous else {}
        responses.append(ask(client, stream, input=items, tools=[WEATHER_TOOL], **link))
        output = responses[-1].output
        new = [result(i.call_id) for i in output if i.type == "function_call"] or [user("Thanks")]
        items = new if names_previous else [*items, *output, *new]

    reasoning, _, *calls = responses[0].output
    assert reasoning.summary[0].text.strip() == "Two cities."
    assert [json.loads(each.arguments)["city"] for each in calls] == ["Paris", "Zürich"]
    texts = [response.output_text.strip() for response in responses]
    assert texts == ["Checking both.", "Both are sunny.", "OK."]
    for generation, response in zip(generations(tape), responses, strict=True):
        assert generation["evidence_problem"] is None
        assert len(generation["prompt_token_ids"]) == response.usage.input_tokens
        assert len(generation["token_ids"]) == response.usage.output_tokens
        assert len(generation["logprobs"]) == response.usage.output_tokens
    assert client.responses.retrieve(responses[0].id).output_text == responses[0].output_text


@pytest.mark.parametrize("stream", [False, True])
def test_calls_of_each_kind_come_back_so_that_the_rollout_is_one_record(tape, stream):
    tools = [
        PATCH_TOOL,
        {"type": "namespace", "name": "sky", "description": "", "tools": [WEATHER_TOOL]},
    ]
    think = "<think>\nNext.\n</think>\n\n"
    patch = {"name": "patch", "arguments": {"input": '+ "é"\n'}}
    look = {"name": "sky__get_weather", "arguments": {"city": "Paris"}}
    script = [[think, patch, "\n", look], [think, look], [think, "Done."]]
    items = [user(lab("say", json.dumps(script)))]
    for _ in script:
        output = checked(tape, stream, input=items, tools=tools)["output"]
        items += output + results_for(output)

    custom, function = items[2:4]
    assert (custom["type"], custom["input"]) == ("custom_tool_call", '+ "é"\n')
    assert (function["namespace"], function["name"]) == ("sky", "get_weather")
    (record,) = tape.records(tape.trajectories()[0])
    assert sum(record["loss_mask"]) == sum(len(g["token_ids"]) for g in generations(tape))


@pytest.mark.parametrize("stream", [False, True])
def test_limits_stops_and_tool_choice_reach_the_engine(tape, stream):
    cut = checked(tape, stream, input="SAY[hello]", max_output_tokens=3)
    stopped = checked(tape, stream, input="SAY[hello]", stop=[" there"])
    forced = checked(
        tape, stream, input="SAY[hello]", tools=[WEATHER_TOOL], tool_choice=WEATHER_TOOL
    )

    assert (cut["status"], cut["usage"]["output_tokens"]) == ("incomplete", 3)
    assert stopped["output"][-1]["content"][0]["text"].strip() == "Hello"
    assert (forced["status"], forced["output"][-1]["name"]) == ("completed", "get_weather")


def test_structured_output_is_enforced(client):
    class Verdict(pydantic.BaseModel):
        sunny: bool

    response = client.responses.parse(model=MODEL, input="SAY[hello]", text_format=Verdict)

    assert isinstance(response.output_parsed, Verdict)


def test_a_conversation_goes_on_after_broken_arguments(tape):
    items = [user("SAY[badjson]")]
    output = checked(tape, True, input=items, tools=[WEATHER_TOOL])["output"]
    output[-1]["arguments"] = '{"city": Paris}'

    response = checked(tape, True, input=items + output + results_for(output), tools=[WEATHER_TOOL])

    assert response["status"] == "completed"


@pytest.mark.parametrize("number", [3, 14, 23, 29])
def test_the_engines_take_each_dialect_of_codex(tape, number):
    request = sent_by("codex", number)
    request["body"]["model"] = MODEL

    served(tape, request)

    assert [generation["evidence_problem"] for generation in generations(tape)] == [None]


def test_chat_messages_and_responses_give_one_conversation_the_same_prompt_ids(tape, engine):
    cities = {"a": {"city": "Paris"}, "b": {"city": "Zürich"}}
    spelled = {key: json.dumps(arguments, ensure_ascii=False) for key, arguments in cities.items()}
    name, description, schema = WEATHER["function"].values()
    chat = {
        "tools": [WEATHER],
        "messages": [
            {"role": "system", "content": "Be brief."},
            user("Hi"),
            {"role": "assistant", "content": "Hello."},
            user("Weather?"),
            {
                "role": "assistant",
                "reasoning_content": "Two cities.",
                "content": "Checking.",
                "tool_calls": [tool_call(key, spelled[key], name) for key in cities],
            },
            *({"role": "tool", "tool_call_id": key, "content": f"Sun {key}"} for key in cities),
        ],
    }
    uses = [{"type": "tool_use", "id": key, "name": name, "input": cities[key]} for key in cities]
    thinking = {"type": "thinking", "thinking": "Two cities.", "signature": "x"}
    messages = {
        "max_tokens": 50,
        "system": "Be brief.",
        "tools": [{"name": name, "description": description, "input_schema": schema}],
        "messages": [
            *chat["messages"][1:4],
            {
                "role": "assistant",
                "content": [thinking, {"type": "text", "text": "Checking."}, *uses],
            },
            user(
                [{"type": "tool_result", "tool_use_id": k, "content": f"Sun {k}"} for k in cities]
            ),
        ],
    }
    responses = {
        "instructions": "Be brief.",
        "tools": [WEATHER_TOOL],
        "input": [
            *chat["messages"][1:4],
            thought("Two cities."),
            said("Checking."),
            *(call(key, spelled[key], name) for key in cities),
            *(result(key, f"Sun {key}") for key in cities),
        ],
    }

    for path, body in ("chat/completions", chat), ("messages", messages), ("responses", responses):
        tape.post(f"/t/same/v1/{path}", json=body | {"model": MODEL}).raise_for_status()

    url = f"{engine_url(engine)}/v1/chat/completions"
    direct = httpx.post(url, json=chat | {"model": MODEL, "return_token_ids": True}, timeout=120)
    ids = (direct.json() if engine == "vllm" else direct.json()["choices"][0])["prompt_token_ids"]
    assert [generation["prompt_token_ids"] for generation in generations(tape)] == [ids] * 3


def test_input_tokens_counts_the_prompt_that_the_call_gets(client):
    items = [user("Hi"), thought("Look it up."), call("a", name="get_weather"), result("a")]
    request = {"model": MODEL, "input": items, "tools": [WEATHER_TOOL]}

    counted = client.responses.input_tokens.count(**request)

    assert counted.input_tokens == client.responses.create(**request).usage.input_tokens


def test_a_compaction_is_an_attributed_record(tape, client):
    compacted = client.responses.compact(model=MODEL, input=[user("SAY[hello]")])

    (trajectory,) = tape.trajectories()
    (record,) = tape.records(trajectory)
    assert compacted.output[0].encrypted_content == "tokentape:Hello there!"
    assert (record["purpose"], record["content_attribution_complete"]) == ("compaction", True)
