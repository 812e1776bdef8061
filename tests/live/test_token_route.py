import json
from itertools import pairwise

import httpx
import numpy as np
import pytest

from tests.live import stacks
from tests.live.stacks import FORMAT, STACKS, ask
from tests.live.test_capture import said
from tests.support import vocabularies
from tests.support.lab import WEATHER, engine_url, lab
from tests.support.replies import message_of, whole
from tests.support.sdk_agents import MODEL
from tests.support.toy import user

pytestmark = [pytest.mark.live, pytest.mark.usefixtures("patient_preserving")]

SCRIPTS = [
    "ok",
    "hello",
    "emoji",
    "empty",
    "tool",
    "parallel",
    "drift",
    "badjson",
    "nothink",
    "free",
]
every_stack = pytest.mark.parametrize("engine", STACKS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def route(engine, start_tape, tmp_path):
    return start_tape(upstream=engine_url(engine), token_route=True, data_dir=tmp_path / "route")


@every_stack
@pytest.mark.parametrize("token_route", [False, True])
def test_the_table_of_stacks_is_true(engine, token_route):
    cells, error = stacks.row(engine, token_route=token_route)

    assert f"| {' | '.join(cells)} |" in stacks.PAGE.read_text()
    assert not token_route or error < 1e-3


def known_differences(engine, script, stream):
    """Those that docs/token-route.md lists."""
    if script in ("nothink", "free"):
        return {"filed as reasoning"}
    if script == "badjson":
        return {"malformed call"} if stream or engine == "sglang" else set()
    if (engine, script, stream) == ("sglang", "parallel", False):
        return {"blank text"}
    if not stream or script not in ("tool", "drift"):
        return set()
    return {"blank text"} | ({"spelling"} if (engine, script) == ("vllm", "drift") else set())


def differences(chat, ours):
    def parsed(message):
        return [(name, json.loads(arguments)) for name, arguments in message["calls"]]

    if chat == ours:
        return set()
    if "<tool_call>" in ours["content"] and not ours["calls"]:
        return {"malformed call"}
    if chat == ours | {"reasoning": ours["content"], "content": ""}:
        return {"filed as reasoning"}
    assert (chat["reasoning"], chat["finish"]) == (ours["reasoning"], ours["finish"])
    assert (chat["content"].strip(), parsed(chat)) == (ours["content"].strip(), parsed(ours))
    names = {"content": "blank text", "calls": "spelling"}
    return {name for field, name in names.items() if chat[field] != ours[field]}


@streamed_or_not
@pytest.mark.parametrize("script", SCRIPTS)
def test_both_routes_give_the_same_prompts_and_messages(engine, tape, route, script, stream):
    messages, found = [user(f"Hi SAY[{script}]")], set()
    fields = {"tools": [WEATHER], "stream": stream, "temperature": 0, "max_tokens": 80}
    # An engine refuses its own malformed call when that comes back.
    for _ in range(1 if script == "badjson" else 2):
        (chat, by_chat), (ours, by_tokens) = (
            ask(server, script, messages=messages, **fields) for server in (tape, route)
        )
        for name in ("prompt_token_ids", "token_ids"):
            assert by_chat["generations"][0][name] == by_tokens["generations"][0][name]
        found |= differences(message_of(chat), message_of(ours))
        reply = chat["choices"][0]["message"]
        calls = reply.get("tool_calls") or []
        results = [{"role": "tool", "tool_call_id": c["id"], "content": "21 C"} for c in calls]
        messages = [*messages, reply, *(results or [user("And?")])]

    assert found == known_differences(engine, script, stream)


@every_stack
@streamed_or_not
def test_the_settings_of_a_call_hold(route, stream):
    def said_with(script="hello", **fields):
        response, exchange = ask(route, script, stream=stream, **fields)
        problems = [generation["evidence_problem"] for generation in exchange["generations"]]
        assert problems == [None] * fields.get("n", 1)
        return message_of(response, -1)

    prefill = [user("Hi SAY[free]"), {"role": "assistant", "content": "Well,"}]
    continued = {"continue_final_message": True, "add_generation_prompt": False, "max_tokens": 4}
    long = lab("say", json.dumps(["<think>\nCount.\n</think>\n\n" + "1 " * 80]))

    assert said_with(n=2)["content"] == "\n\nHello there!"
    assert said_with(stop=["o th"])["content"] == "\n\nHell"
    assert said_with("emoji", logprobs=True, top_logprobs=2)["content"] == "\n\nHi 🦩 𓀀 你好 é!"
    assert said_with(messages=[user(long)], max_tokens=None)["content"].count("1") == 80
    assert not said_with(messages=prefill, **continued)["content"].startswith("Well,")
    cut = said_with("tool", tools=[WEATHER], max_tokens=22)
    assert (cut["finish"], cut["calls"], "get_weather" in cut["content"]) == ("length", [], True)
    assert "temperature" in ask(route, "ok", temperature=-1, stream=stream)[0]["error"]["message"]


# The lab's vLLM ignores `logit_bias`, and so cannot be made to sample one.
@pytest.mark.parametrize("engine", ["sglang"])
def test_ids_that_the_tokenizer_lacks_are_sampled_and_have_no_text(route):
    tokenizer = vocabularies.tokenizer("qwen3")
    (known,), unknown = tokenizer.encode("One"), len(tokenizer)
    in_turns = {"logit_bias": {known: 100, unknown: 100}, "frequency_penalty": 2, "temperature": 0}

    response, exchange = ask(route, "free", max_tokens=12, **in_turns)

    ids = exchange["generations"][0]["token_ids"]
    assert (unknown, known) in pairwise(ids)
    assert message_of(response)["content"] == "One" * ids.count(known)


CALLS = {
    "qwen3_thinking_2507": '<tool_call>\n{"name": "get_weather", "arguments": {"city": "%s"}}\n'
    "</tool_call>",
    "qwen3_6": "<tool_call>\n<function=get_weather>\n<parameter=city>\n%s\n</parameter>\n"
    "</function>\n</tool_call>",
    "glm4_7": "<tool_call>get_weather<arg_key>city</arg_key><arg_value>%s</arg_value></tool_call>",
}


@pytest.mark.parametrize("engine", ["vllm", "vllm-0.24", "sglang", "sglang-0.5.12"])
@pytest.mark.parametrize("template", CALLS)
def test_a_grammar_holds_where_the_prompt_opens_the_reasoning(engine, start_tape, template):
    tape = start_tape(
        upstream=engine_url(engine), token_route=True, chat_template=vocabularies.template(template)
    )
    city = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    forced = {"tools": [WEATHER | {"function": {"name": "get_weather", "parameters": city}}]}
    forced["tool_choice"] = "required"

    def reply_to(*pieces, **fields):
        script = lab("say", json.dumps([["Hm.</think>", *pieces]]))
        return message_of(
            ask(tape, "", messages=[user(f"Hi {script}")], max_tokens=90, **fields)[0]
        )

    call, between = CALLS[template], "" if template == "glm4_7" else "\n"
    allowed = reply_to(call % "Oslo", between, call % "Oslo", **forced)
    assert (allowed["reasoning"], allowed["content"]) == ("Hm.", "")
    assert allowed["calls"] == [("get_weather", '{"city": "Oslo"}')] * 2
    assert "Rome" not in str(reply_to(call % "Rome", **forced))
    assert list(json.loads(reply_to("No.", response_format=FORMAT)["content"])) == ["a"]


def test_a_pattern_or_a_choice_is_all_of_the_content(route):
    messages = [user("Hi " + lab("say", json.dumps(["<think>\nHm.\n</think>\n\n42"])))]

    for constraint in ({"regex": "0|42"}, {"choice": ["0", "42"]}):
        response, _ = ask(route, "", messages=messages, structured_outputs=constraint)

        assert message_of(response)["content"] in ("0", "42")


@pytest.mark.parametrize("engine", ["sglang-0.5.15"])
def test_an_older_sglang_gives_ids_for_whole_replies_without_the_flag(engine, tape):
    request = {"model": MODEL, "messages": [user("Hi SAY[hello]")]}

    proxied = tape.post("/v1/chat/completions", json=request)

    direct = httpx.post(f"{engine_url(engine)}/v1/chat/completions", json=request, timeout=300)
    assert said(proxied) == said(direct)
    assert tape.records(proxied)[0]["content_attribution_complete"]


def three_turns(tape, model, **fields):
    messages = [user("Hi SAY[hello]")]
    for turn in range(3):
        reply = tape.chat(messages, "/t/one", model=model, stream=turn == 1, **fields)
        messages += [whole(reply)["choices"][0]["message"], user("Again")]
    (record,) = tape.records("one")
    return record


def test_routed_experts_of_new_tokens_add_up_to_the_whole(engine, special, start_tape):
    flags = ["--enable-return-routed-experts", *["--enable-scale-out"] * (engine == "vllm")]
    url = special(engine, "--model", "tiny-qwen3-moe", "--", *flags)
    tape = start_tape(upstream=url, token_route=True, preserve_history=True, routed_experts=2)

    record = three_turns(tape, "tiny-qwen3-moe")

    rows = [len(e["generations"][0]["routed_experts"]) for e in tape.exchanges("one")]
    assert sum(rows) == len(record["token_ids"]) - 1
    ids = {"input_ids": record["token_ids"], "max_tokens": 1, "model": "tiny-qwen3-moe"}
    (at_once,) = tape.records(tape.chat([user("Hi")], "/t/at-once", **ids))
    expected = np.sort(at_once["routed_experts"][:-1])
    assert np.array_equal(np.sort(record["routed_experts"]), expected)
    assert expected.shape[1:] == (3, 2)


def test_sampling_masks_hold_their_tokens(engine, special, start_tape):
    flags = ["--enable-scale-out", "--return-sampling-mask", "--logprobs-mode=processed_logprobs"]
    url = special(engine, "--", *flags) if engine == "vllm" else engine_url(engine)
    tape = start_tape(upstream=url, token_route=True, preserve_history=True, sampling_masks=True)

    record = three_turns(tape, MODEL, top_k=5, temperature=1)

    sampled = np.array(record["token_ids"])[np.array(record["loss_mask"]) == 1]
    assert all(token in row for token, row in zip(sampled, record["sampling_mask"], strict=True))
    assert {len(row) for row in record["sampling_mask"]} == {5}
