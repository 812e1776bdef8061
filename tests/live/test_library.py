"""The library as a trainer uses it, on real engines and a real chat template."""

import json

import openai
import pytest

import tokentape
from tests.support.draws import trained_ids
from tests.support.lab import HOME, WEATHER, engine_url, lab
from tests.support.toy import user

pytestmark = pytest.mark.live

MODEL = "tiny-qwen3"
CALL = {"name": "get_weather", "arguments": {"city": "Zürich"}}
SCRIPT = [["<think>\nLook.\n</think>\n\n", CALL], "<think>\nSay.\n</think>\n\nSunny."]


def run_agent(base_url, **options):
    """A tool call, its answer, and a next question, before which the template drops reasoning."""
    chat = openai.OpenAI(base_url=base_url, api_key="unused").chat.completions
    messages = [user(f"Weather? {lab('say', json.dumps(SCRIPT))}")]
    for _ in range(3):
        with chat.stream(model=MODEL, messages=messages, tools=[WEATHER], **options) as stream:
            reply = stream.get_final_completion().choices[0].message
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": "21 C"}
            for call in reply.tool_calls or ()
        ]
        messages += [reply, *(results or [user("And tomorrow?")])]


def test_the_library_the_worker_and_capture_agree(tape, engine):
    switches = {
        "vllm": {"return_token_ids": True},
        "sglang": {"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True},
    }
    with tokentape.Client(tape.url) as client:
        rollout = client.rollout(group="task")
        run_agent(rollout.base_url)
        rollout.finish(reward=1)
        served = list(client.records(rollout.id))
        built = client.group("task").tokenize(multi_history=True)
    with tokentape.capture() as trajectory:
        run_agent(f"{engine_url(engine)}/v1", logprobs=True, extra_body=switches[engine])
    captured = trajectory.tokenize(multi_history=True, base_model=HOME / "models" / MODEL)

    assert served[-1].split_reason.kind == "reasoning_dropped"
    for theirs, ours, direct in zip(served, built, captured, strict=True):
        assert ours.to_json() == theirs.to_json()
        assert trained_ids(direct) == trained_ids(theirs)
        assert direct.content_mask().tolist() == theirs.content_mask().tolist()
