"""In-process capture under the official SDKs, on traffic recorded from real engines."""

import asyncio
import inspect

import anthropic
import openai
import pytest

import tokentape
from tests.support import recordings

ROUTES = {
    "/v1/chat/completions": lambda sdk: sdk.chat.completions,
    "/v1/completions": lambda sdk: sdk.completions,
    "/v1/messages": lambda sdk: sdk.messages,
    "/v1/responses": lambda sdk: sdk.responses,
}
CASES = [
    "vllm/qwen3_chat_tool_turn1",
    "sglang/qwen3_chat_tool_turn1",
    "vllm/smol_completions_evidence",
    "vllm/qwen3_messages_tool_turn1",
    "vllm/qwen3_responses_tool_turn1",
]


def sdk_for(recording, url, is_async):
    if recording.path == "/v1/messages":
        kind = anthropic.AsyncAnthropic if is_async else anthropic.Anthropic
        return kind(base_url=url, api_key="key")
    return (openai.AsyncOpenAI if is_async else openai.OpenAI)(base_url=f"{url}/v1", api_key="key")


async def call(sdk, recording):
    """Return all that the SDK hands its caller."""
    named = ("model", "messages", "prompt", "input", "max_tokens", "stream")
    arguments = {key: value for key, value in recording.request.items() if key in named}
    result = ROUTES[recording.path](sdk).create(**arguments, extra_body=recording.request)
    result = await result if inspect.isawaitable(result) else result
    if hasattr(result, "__aiter__"):
        return [event async for event in result]
    return list(result) if recording.is_stream else [result]


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("name", CASES)
def test_an_sdk_sees_the_same_and_its_stream_equals_its_twin(upstream, name, is_async):
    async def run():
        twins = [recordings.load(name), recordings.load(f"{name}_stream")]
        sdk = sdk_for(twins[0], upstream.url, is_async)
        trajectory = tokentape.Trajectory()
        for recording in twins:
            upstream.answer = lambda _, reply, recording=recording: reply.replay(recording)
            unwatched = await call(sdk, recording)
            with tokentape.capture(trajectory):
                assert await call(sdk, recording) == unwatched
        await sdk.close() if is_async else sdk.close()
        return trajectory.exchanges

    whole, streamed = asyncio.run(run())

    assert (whole.status, streamed.status, streamed.streamed) == ("complete", "complete", True)
    (one,), (other,) = whole.generations, streamed.generations
    assert one.finish_reason == other.finish_reason
    if whole.protocol in ("chat", "completions"):
        assert one.has_exact_ids and other.has_exact_ids
        assert one.token_ids.tolist() == other.token_ids.tolist()
    if whole.protocol != "completions":
        calls = [generation.message["tool_calls"][0]["function"] for generation in (one, other)]
        assert calls[0] == calls[1]


def test_an_sdks_own_retry_is_an_exchange_of_its_own(upstream):
    recording = recordings.load(CASES[0])
    replies = iter(
        [lambda r: r.send({}, 429, {"retry-after-ms": "1"}), lambda r: r.replay(recording)]
    )
    upstream.answer = lambda _, reply: next(replies)(reply)

    with tokentape.capture() as trajectory:
        asyncio.run(call(sdk_for(recording, upstream.url, False), recording))

    assert [exchange.http_status for exchange in trajectory.exchanges] == [429, 200]
    assert (
        trajectory.tokenize().loss_mask.sum()
        == recording.documents[0]["usage"]["completion_tokens"]
    )
