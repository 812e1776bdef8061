import itertools

import httpx
import numpy as np
import openai
import pytest

from tests.live.test_capture import said
from tests.support.lab import engine_url, forward_pass
from tests.support.sdk_agents import MODEL, Chat, Messages, Responses
from tests.support.servers import in_thread
from tests.support.toy import user

pytestmark = [pytest.mark.live, pytest.mark.usefixtures("patient_preserving")]

QUESTIONS = ["Weather? SAY[drift]", "Thanks", "And both? SAY[parallel]", "Hi SAY[emoji]"]


def converse(servers, **settings):
    """Have each protocol take 20 turns, through so many servers one after another.

    Return each trajectory's exchanges and records, and the stats.
    """
    agents = {
        agent(): map(user, itertools.cycle(QUESTIONS)) for agent in (Chat, Messages, Responses)
    }
    histories = {agent: [next(questions)] for agent, questions in agents.items()}
    for left in reversed(range(servers)):
        with in_thread(**settings) as tape:
            for turn, agent in itertools.product(range(20 // servers), agents):
                replies, results = agent.ask(tape.url, histories[agent], stream=turn % 3 > 0)
                histories[agent] += [*replies, *(results or [next(agents[agent])])]
            if not left:
                stored = [(tape.exchanges(t), tape.records(t)) for t in tape.trajectories()]
                stats = tape.api("/stats")
    assert [len(exchanges) for exchanges, _ in stored] == [20] * 3
    return stored, stats


def test_twenty_turns_are_one_record_across_a_restart(engine, tmp_path):
    stored, stats = converse(
        2, upstream=engine_url(engine), data_dir=tmp_path, preserve_history=True
    )

    for exchanges, (record,) in stored:
        outcomes = [exchange["notes"]["preserve_history"]["outcome"] for exchange in exchanges]
        assert outcomes == ["as_sent"] + ["preserved"] * 19
        replies = [exchange["generations"][0]["message"] for exchange in exchanges]
        assert all(reply.get("reasoning") or reply.get("reasoning_content") for reply in replies)
        assert {len(reply.get("tool_calls") or []) for reply in replies} == {0, 1, 2}
        assert [generation["trained"] for generation in record["generations"]] == [True] * 20
        assert record["content_attribution_complete"]
    print(f"{stats['records']} records, {stats['tokens']} tokens")
    assert (stats["records_per_trajectory"], stats["splits"]) == (1, {})
    if engine == "vllm":
        assert logprob_errors([record for _, (record,) in stored]).max() < 1e-3


def logprob_errors(records):
    """Return how far a forward pass is from each trained logprob. A changed token must show."""
    changed = [*records[0]["token_ids"]]
    changed[records[0]["loss_mask"].index(1) - 5] += 1
    scores = forward_pass(MODEL, [*(record["token_ids"] for record in records), changed])
    *exact, tampered = (
        np.abs(np.array(own, float) - np.array(r["logprobs"], float))[np.array(r["loss_mask"]) == 1]
        for r, own in zip([*records, records[0]], scores, strict=True)
    )
    errors = np.concatenate(exact)
    print(f"{len(errors)} logprobs: at most {errors.max():.1e}; changed, {tampered.max():.1e}")
    assert tampered.max() > 1e-3
    return errors


def test_the_same_turns_split_without_the_flag(engine, tmp_path):
    stored, stats = converse(1, upstream=engine_url(engine), data_dir=tmp_path)

    counts = [len(records) for _, records in stored]
    print(f"{counts} records, {stats['tokens']} tokens")
    assert min(counts) > 10
    assert sum(stats["splits"].values()) == sum(counts) - 3
    assert sum(stats["split_tokens"].values()) > 0


def notes_of(tape):
    (trajectory,) = tape.trajectories()
    return [exchange["notes"]["preserve_history"] for exchange in tape.exchanges(trajectory)]


def test_chained_responses_without_thinking_are_one_record(engine, start_tape):
    tape = start_tape(upstream=engine_url(engine), preserve_history=True)
    client, previous = openai.OpenAI(base_url=f"{tape.url}/v1", api_key="k").responses, None

    for question in ("Hi SAY[hello]", "Again", "Bye"):
        settings = {"model": MODEL, "reasoning": {"effort": "none"}}
        previous = client.create(input=question, previous_response_id=previous, **settings).id

    assert [note["reason"] for note in notes_of(tape)] == ["first_turn", None, None]
    (record,) = tape.records(tape.trajectories()[0])
    assert record["content_attribution_complete"]


@pytest.mark.parametrize("stream", [False, True])
def test_the_agent_sees_no_trace_of_the_ids(engine, start_tape, stream):
    tape = start_tape(upstream=engine_url(engine), preserve_history=True)
    request = {"model": MODEL, "messages": [user("Hi SAY[hello]")], "stream": stream}
    tape.post("/v1/chat/completions", json=request)
    request["messages"] += [{"role": "assistant", "content": "Hello there!"}, user("Again")]

    proxied = tape.post("/v1/chat/completions", json=request)

    direct = httpx.post(f"{engine_url(engine)}/v1/chat/completions", json=request, timeout=300)
    assert notes_of(tape)[1]["outcome"] == "preserved"
    (status, texts, fields), (_, expected_texts, expected_fields) = said(proxied), said(direct)
    assert (status, texts, set(fields)) == (200, expected_texts, set(expected_fields))


def test_a_prompt_that_fits_only_as_sent_is_served_as_sent(engine, start_tape):
    tape = start_tape(upstream=engine_url(engine), preserve_history=True)
    messages = [user("Hi SAY[hello]")]
    tape.chat(messages, model=MODEL)
    messages += [{"role": "assistant", "content": "Hello there!"}, user("Again")]
    body = {"model": MODEL, "messages": messages}
    direct = httpx.post(f"{engine_url(engine)}/v1/chat/completions", json=body, timeout=300).json()
    size = direct["usage"]["prompt_tokens"]

    reply = tape.chat(messages, model=MODEL, max_tokens=131072 - size - 2)

    assert reply.json()["usage"]["prompt_tokens"] == size
    assert notes_of(tape)[1]["reason"] == "context_full"
