import json
from collections import defaultdict

import httpx
import numpy as np
import openai
import pyarrow.parquet as pq
import pytest

from tests.support.lab import WEATHER, engine_url, forward_pass
from tests.support.recordings import chunks_of
from tests.support.servers import run
from tests.support.toy import user

pytestmark = pytest.mark.live

MODEL = "tiny-qwen3"
VARYING = {"id", "created", "prompt_tokens_details"}
ARRIVING = {"content", "reasoning", "reasoning_content", "text", "arguments", "token", "token_ids"}


def ask(client, stream, **request):
    if not stream:
        return client.chat.completions.create(**request).choices[0].message
    with client.chat.completions.stream(**request) as events:
        return events.until_done().current_completion_snapshot.choices[0].message


def asked_directly(engine, request):
    body = request | {"stream": False, "return_token_ids": True}
    whole = httpx.post(f"{engine_url(engine)}/v1/chat/completions", json=body, timeout=300).json()
    (choice,) = whole["choices"]
    if engine == "vllm":
        return whole["prompt_token_ids"], choice["token_ids"]
    return choice["prompt_token_ids"], choice["response_token_ids"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_conversation_is_one_trajectory_with_the_engines_own_ids(tape, engine, stream):
    client = openai.OpenAI(base_url=f"{tape.url}/v1", api_key="k")
    tools = [{"type": "function", "function": WEATHER["function"] | {"strict": False}}]
    messages = [user("Weather? SAY[tool]")]
    for _ in range(3):
        reply = ask(client, stream, model=MODEL, messages=messages, tools=tools, temperature=0)
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": "21 C"}
            for call in reply.tool_calls or []
        ]
        messages += [reply.model_dump(exclude_none=True), *(results or [user("Thanks")])]

    (trajectory,) = tape.trajectories()
    exchanges = tape.exchanges(trajectory)
    assert [m["role"] for m in messages[:5]] == ["user", "assistant", "tool", "assistant", "user"]
    assert len(exchanges) == 3
    for exchange in exchanges:
        (generation,) = exchange["generations"]
        stored = generation["prompt_token_ids"], generation["token_ids"]
        assert stored == asked_directly(engine, exchange["request"])
        assert generation["evidence_problem"] is None
    assert tape.records(trajectory)[-1]["split_reason"]["kind"] == "reasoning_dropped"


def said(response):
    """Gather each field's values by path, so that the engine's batching of tokens cannot matter."""
    is_stream = "event-stream" in response.headers["content-type"]
    joined, seen = defaultdict(str), defaultdict(set)

    def walk(value, path):
        if isinstance(value, dict):
            for key, item in value.items():
                walk(item, (*path, value.get("index"), key))
        elif isinstance(value, list):
            for item in value:
                walk(item, path)
        elif path[-1] in ARRIVING:
            joined[path] += "" if value is None else str(value)
        elif value is not None:
            seen[path].add(type(value) if VARYING & set(path) or type(value) is float else value)

    for document in chunks_of(response.content) if is_stream else [response.json()]:
        walk(document, ())
    return response.status_code, {path: text for path, text in joined.items() if text}, seen


CHAT = {"messages": [user("Weather? SAY[parallel]")], "tools": [WEATHER]}
TEXT = {"prompt": "Hi SAY[nothink]"}
IDS = {"prompt": [13048, 84629, 58, 2152, 26865, 60]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        CHAT,
        CHAT | {"n": 2},
        CHAT | {"echo": True},
        CHAT | {"include_reasoning": False},
        CHAT | {"logprobs": True, "top_logprobs": 2},
        CHAT | {"logprobs": False, "top_logprobs": None},
        CHAT | {"top_logprobs": 2},
        CHAT | {"return_token_ids": True},
        CHAT | {"stream_options": {"include_usage": True}},
        CHAT | {"temperature": "hot"},
        {"messages": [user("SAY[emoji]")]},
        {"messages": [user("SAY[hello]")], "stop": ["lo th"]},
        TEXT,
        TEXT | {"logprobs": 1},
        TEXT | {"echo": True},
        TEXT | {"echo": True, "logprobs": 0},
        IDS,
        IDS | {"echo": True},
        {"prompt": ["Hi SAY[nothink]", "Yo SAY[nothink]"], "n": 2, "echo": True},
    ],
    ids=lambda fields: json.dumps({k: v for k, v in fields.items() if k != "tools"})[-60:],
)
def test_the_agent_gets_what_the_engine_alone_gives(tape, engine, fields, stream):
    path = "/v1/completions" if "prompt" in fields else "/v1/chat/completions"
    # Greedy sampling refuses several choices, and a script says the same at any temperature.
    body = {"model": MODEL, "max_tokens": 80, "temperature": 1, "stream": stream} | fields

    # A busy SGLang sends several tokens at once, and its tool parser then drops some text.
    for _ in range(5):
        direct = httpx.post(engine_url(engine) + path, json=body, timeout=300)
        proxied = tape.post(path, json=body)
        if engine != "sglang" or said(proxied) == said(direct):
            break

    assert said(proxied) == said(direct)
    problems = {g["evidence_problem"] for g in tape.exchanges(proxied)[0]["generations"]}
    if engine == "vllm" and "include_reasoning" in fields:
        assert problems == {"token_ids_missing"}
    elif direct.is_success:
        assert problems == {None}


def test_a_forward_pass_reproduces_every_trained_logprob(start_tape, tmp_path):
    tape = start_tape(upstream=engine_url("smollm2"))
    client = openai.OpenAI(base_url=f"{tape.url}/v1", api_key="k")
    for seed in range(3):
        messages = []
        for turn, question in enumerate(["Name a river.", "Where is it?", "Name another."]):
            messages.append(user(question))
            settings = {"model": "smollm2", "temperature": 1.0, "seed": seed, "max_tokens": 20}
            reply = ask(client, turn % 2, messages=messages, **settings)
            messages.append({"role": "assistant", "content": reply.content})
    tape.post("/v1/completions", json=settings | {"prompt": ["One, two,", "A river"], "n": 2})
    assert run("export", tmp_path / "out", "--data-dir", tmp_path / "data").returncode == 0
    records = pq.read_table(next((tmp_path / "out").rglob("*.parquet"))).to_pylist()

    def changed(record):
        ids = list(record["token_ids"])
        ids[record["loss_mask"].index(1) // 2] += 1
        return ids

    def worst_error(record, scores):
        errors = np.abs(np.array(scores, float) - np.array(record["logprobs"], float))
        return errors[np.array(record["loss_mask"]) == 1].max()

    scores = forward_pass(
        "smollm2", [r["token_ids"] for r in records] + list(map(changed, records))
    )
    errors = [worst_error(record, own) for record, own in zip(records * 2, scores, strict=True)]

    exact, tampered = errors[: len(records)], errors[len(records) :]
    print(
        f"{len(records)} records: at most {max(exact):.1e}; changed, at least {min(tampered):.1e}"
    )
    assert sum(g["trained"] for record in records for g in record["generations"]) == 13
    assert all(error < 1e-3 for error in exact)
    assert all(error > 1e-3 for error in tampered)
