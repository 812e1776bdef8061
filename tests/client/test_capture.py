import asyncio
import gzip
import io
import json
import subprocess
import sys
import threading
import zlib

import aiohttp
import brotli
import httpx
import httpx2
import pytest
import requests
import zstandard

import tokentape
from tests.support import recordings, toy
from tests.support.callers import CALLERS, aiohttp_async, httpx_async
from tests.support.postgres import free_port
from tokentape.client.capturing import tap

each_library = pytest.mark.parametrize("call", CALLERS.values(), ids=CALLERS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

CASES = {
    "chat": "vllm/qwen3_chat_tool_turn1",
    "completions": "vllm/smol_completions_evidence",
    "messages": "vllm/qwen3_messages_tool_turn1",
    "responses": "vllm/qwen3_responses_tool_turn1",
}
STREAM = recordings.load("vllm/qwen3_chat_tool_turn1_stream")


def ask(text="Hi", **fields):
    return json.dumps({"model": "policy", "messages": [toy.user(text)]} | fields).encode()


def chat_url(upstream):
    return f"{upstream.url}/v1/chat/completions"


def replay(upstream, recording, size=97):
    body = recording.body
    pieces = [body[at : at + size] for at in range(0, len(body), size)]
    upstream.answer = lambda seen, reply: reply.replay(recording, pieces)
    return upstream.url + recording.path


def sampled_ids(trajectory):
    return [g.token_ids.tolist() for e in trajectory.exchanges for g in e.generations]


def recorded_ids(recording):
    choices = (choice for chunk in recording.documents for choice in chunk["choices"])
    return [token for choice in choices for token in choice.get("token_ids") or ()]


@each_library
def test_each_protocol_is_recorded_and_passes_unchanged(upstream, call):
    for protocol, name in CASES.items():
        for recording in map(recordings.load, (name, f"{name}_stream")):
            url = replay(upstream, recording, size=997)
            with tokentape.capture() as trajectory:
                seen = call(url, recording.request_bytes, recording.is_stream)

            assert seen == (200, recording.body)
            (exchange,) = trajectory.exchanges
            assert (exchange.protocol, exchange.status) == (protocol, "complete")
            assert exchange.request_body.raw == upstream.seen[-1].body == recording.request_bytes
            assert exchange.streamed == recording.is_stream
            (generation,) = exchange.generations
            if protocol == "completions":
                assert sampled_ids(trajectory) == [recorded_ids(recording)]
            else:
                assert generation.message["tool_calls"][0]["function"]["name"] == "get_weather"


def _raw_deflate(data):
    return zlib.compress(data, wbits=-15)


@each_library
@streamed_or_not
def test_a_compressed_reply_is_read_from_a_copy(upstream, call, stream):
    encodings = [("gzip", gzip.compress), ("deflate", zlib.compress), ("deflate", _raw_deflate)]
    for name, compress in [*encodings, ("br", brotli.compress)]:
        headers = {"content-encoding": name, "content-type": "text/event-stream"}
        packed = compress(STREAM.body)
        upstream.answer = lambda _, reply, b=packed, h=headers: reply.send(b, headers=h)
        with tokentape.capture() as trajectory:
            assert call(chat_url(upstream), STREAM.request_bytes, stream) == (200, STREAM.body)
        assert sampled_ids(trajectory) == [recorded_ids(STREAM)]


def test_a_caller_that_reads_raw_bytes_gets_them_still_compressed(upstream):
    packed = zstandard.compress(STREAM.body)
    headers = {"content-encoding": "zstd", "content-type": "text/event-stream"}
    upstream.answer = lambda _, reply: reply.send(packed, headers=headers)
    url, body = chat_url(upstream), STREAM.request

    async def with_aiohttp():
        async with aiohttp.ClientSession(auto_decompress=False) as session:
            return await (await session.post(url, json=body)).read()

    with tokentape.capture() as trajectory:
        assert requests.post(url, json=body, stream=True).raw.read() == packed
        with httpx.stream("POST", url, json=body) as response:
            assert b"".join(response.iter_raw()) == packed
        assert asyncio.run(with_aiohttp()) == packed

    assert sampled_ids(trajectory) == [recorded_ids(STREAM)] * 3


def test_events_may_split_at_any_byte_and_end_in_crlf(upstream):
    recording = recordings.load("vllm/qwen3_chat_emoji_stream")
    expected = recorded_ids(recording)
    recording.body = b": ping\r\n\r\n" + recording.body.replace(b"\n", b"\r\n")

    with tokentape.capture() as trajectory:
        CALLERS["requests"](replay(upstream, recording, size=1), recording.request_bytes, True)

    assert sampled_ids(trajectory) == [expected]


@each_library
@pytest.mark.parametrize(
    ("until", "status"), [(b'"assistant"', "disconnected"), (b"[DONE]", "complete")]
)
def test_nothing_is_read_ahead_of_a_caller_that_stops(upstream, call, until, status):
    has_left = threading.Event()

    def answer(seen, reply):
        reply.begin()
        for chunk in [*toy.chunks(toy.completion(seen.json, {"content": "OK."})), b"[DONE]"]:
            reply.event(chunk)
            if until in (chunk if isinstance(chunk, bytes) else json.dumps(chunk).encode()):
                has_left.wait(60)

    upstream.answer = answer
    with tokentape.capture() as trajectory:
        call(chat_url(upstream), ask(stream=True), True, until=until)
    has_left.set()

    assert [exchange.status for exchange in trajectory.exchanges] == [status]


@each_library
@streamed_or_not
def test_failures_reach_the_caller_as_they_would_and_are_kept(upstream, call, stream):
    def break_off(seen, reply):
        reply.begin()
        reply.write(STREAM.body[:2000])
        reply.hang_up()

    def failure(url):
        with pytest.raises(Exception) as raised:
            call(url, ask(), stream)
        return raised.type

    upstream.answer = break_off
    urls = [chat_url(upstream), f"http://127.0.0.1:{free_port()}/v1/chat/completions"]
    expected = list(map(failure, urls))
    with tokentape.capture() as trajectory:
        assert list(map(failure, urls)) == expected
        upstream.answer = lambda _, reply: reply.send({"error": {"message": "Busy"}}, 503)
        assert call(urls[0], ask(), stream)[0] == 503

    assert [exchange.status for exchange in trajectory.exchanges] == ["error"] * 3
    assert (trajectory.exchanges[-1].http_status, trajectory.exchanges[-1].error) == (503, "Busy")


@each_library
def test_a_fault_in_capture_marks_a_gap_and_spares_the_call(upstream, call, monkeypatch):
    monkeypatch.setattr(tap, "read_exchange", lambda *_, **__: 1 / 0)

    with tokentape.capture() as trajectory:
        assert call(replay(upstream, STREAM), STREAM.request_bytes, True) == (200, STREAM.body)

    assert (trajectory.exchanges, trajectory.has_gap) == ([], True)


@each_library
def test_only_model_calls_are_recorded(upstream, call):
    upstream.answer = lambda _, reply: reply.send({})

    with tokentape.capture() as trajectory:
        call(f"{upstream.url}/v1/messages/count_tokens", ask(), False)
        call(chat_url(upstream), b"[1]", False)
        call(f"{upstream.url}/messages/?session_id=1", b'{"jsonrpc": "2.0", "id": 1}', False)
        call(f"{upstream.url}/deployments/x/chat/completions?api-version=1", ask(), False)

    assert [exchange.protocol for exchange in trajectory.exchanges] == ["chat"]
    assert not trajectory.has_gap


def questions(trajectory):
    return [exchange.request["messages"][0]["content"] for exchange in trajectory.exchanges]


def test_the_innermost_scope_wins_and_no_capture_hides_all(upstream):
    def say(text):
        CALLERS["httpx"](chat_url(upstream), ask(text), False)

    with tokentape.capture() as outer:
        say("first")
        with tokentape.capture() as inner:
            say("inner")
            with tokentape.no_capture():
                say("judge")
        say("second")
    say("outside")
    with tokentape.capture(outer):
        say("resumed")

    assert (questions(outer), questions(inner)) == (["first", "second", "resumed"], ["inner"])


def test_concurrent_scopes_stay_apart_and_a_stream_equals_its_twin(upstream):
    both_are_in = threading.Barrier(2)

    def answer(seen, reply):
        both_are_in.wait(60)
        echo = toy.answering(lambda request: {"content": request["messages"][0]["content"]})
        reply.send({"error": "down"}, 500) if seen.json.get("fail") else echo(seen, reply)

    async def rollout(name, call):
        with tokentape.capture() as trajectory:
            await call(chat_url(upstream), ask(name, stream=True), True)
            await call(chat_url(upstream), ask(name, fail=True), False)
        with tokentape.capture() as twin:
            await call(chat_url(upstream), ask(name), False)
        return trajectory, twin

    async def both():
        with_httpx = rollout("one", lambda *arguments: httpx_async(httpx2, *arguments))
        return await asyncio.gather(with_httpx, rollout("two", aiohttp_async))

    upstream.answer = answer
    for name, (trajectory, twin) in zip(["one", "two"], asyncio.run(both()), strict=True):
        assert questions(trajectory) == [name, name]
        assert [exchange.status for exchange in trajectory.exchanges] == ["complete", "error"]
        streamed, whole = (side.to_json()["exchanges"][0] for side in (trajectory, twin))
        assert streamed["generations"] == whole["generations"]


def test_a_stream_that_outlives_its_scope_is_completed_as_it_is_read(upstream):
    with tokentape.capture() as trajectory:
        response = requests.post(replay(upstream, STREAM), json=STREAM.request, stream=True)
    assert [exchange.status for exchange in trajectory.exchanges] == ["disconnected"]

    assert response.content == STREAM.body
    assert [exchange.status for exchange in trajectory.exchanges] == ["complete"]
    assert sampled_ids(trajectory) == [recorded_ids(STREAM)]


def test_a_cancelled_call_is_kept_as_disconnected(upstream):
    async def cancel():
        with tokentape.capture() as trajectory:
            call = asyncio.create_task(httpx_async(httpx, chat_url(upstream), ask(), False))
            await asyncio.to_thread(has_arrived.wait, 60)
            call.cancel()
            await asyncio.wait([call])
            return [exchange.status for exchange in trajectory.exchanges], call.cancelled()

    has_arrived = threading.Event()
    upstream.answer = lambda _, reply: (has_arrived.set(), reply.sees_hang_up())

    assert asyncio.run(cancel()) == (["disconnected"], True)


def test_layered_clients_record_once(upstream):
    class OverRequests(httpx.BaseTransport):
        def handle_request(self, request):
            return httpx.Response(200, json=requests.post(request.url, request.content).json())

    with tokentape.capture() as trajectory, httpx.Client(transport=OverRequests()) as client:
        client.post(chat_url(upstream), content=ask())

    assert [exchange.status for exchange in trajectory.exchanges] == ["complete"]


def test_aiohttp_keeps_its_middlewares_and_every_way_to_read(upstream):
    async def sign(request, handler):
        request.headers["signed"] = "yes"
        return await handler(request)

    if hasattr(aiohttp, "ClientMiddlewareType"):
        base, path, signing = f"{upstream.url}/v1/", "chat/completions", {"middlewares": [sign]}
    else:  # Older releases have no middlewares, and the oldest no path in a base URL.
        base, path, signing = upstream.url, "/v1/chat/completions", {"headers": {"signed": "yes"}}

    async def read():
        async with aiohttp.ClientSession(base, **signing) as session:
            content = (await session.post(path, json=STREAM.request)).content
            assert isinstance(content, aiohttp.StreamReader)
            start = await content.readexactly(5) + await content.readline()
            return start + b"".join([line async for line in content])

    replay(upstream, STREAM)
    with tokentape.capture() as trajectory:
        assert asyncio.run(read()) == STREAM.body

    assert upstream.seen[0].headers["signed"] == "yes"
    assert sampled_ids(trajectory) == [recorded_ids(STREAM)]


def with_aiohttp(url, session=None, method="POST", **options):
    async def call():
        async with aiohttp.ClientSession(**session or {}) as opened:
            return await (await opened.request(method, url, **options)).read()

    return asyncio.run(call())


def test_aiohttp_may_send_its_body_in_any_form(upstream):
    url, body = replay(upstream, STREAM), STREAM.request_bytes

    with tokentape.capture() as trajectory:
        with_aiohttp(url, method="post", data=body.decode())
        with_aiohttp(url, data=aiohttp.BytesPayload(body))
        with_aiohttp(url, data=gzip.compress(body), headers=[("Content-Encoding", "gzip")])
        with_aiohttp(url, {"json_serialize": lambda _: body.decode()}, json={})
        with_aiohttp(url, data={"model": "a form is no model call"})
        with_aiohttp(url)

    assert not trajectory.has_gap
    assert [exchange.request_body.raw for exchange in trajectory.exchanges] == [body] * 4
    assert sampled_ids(trajectory) == [recorded_ids(STREAM)] * 4


def test_aiohttp_may_check_or_read_a_reply_before_its_caller_has_it(upstream):
    async def read_first(_session, _context, ended):
        await ended.response.read()

    tracing = aiohttp.TraceConfig()
    tracing.on_request_end.append(read_first)

    with tokentape.capture() as trajectory:
        url = replay(upstream, STREAM)
        assert with_aiohttp(url, {"trace_configs": [tracing]}, json=STREAM.request) == STREAM.body
        upstream.answer = lambda _, reply: reply.send({}, 503)
        with pytest.raises(aiohttp.ClientResponseError):
            with_aiohttp(url, json=STREAM.request, raise_for_status=True)

    ends = [(exchange.status, exchange.http_status) for exchange in trajectory.exchanges]
    assert ends == [("complete", 200), ("error", 503)]
    assert sampled_ids(trajectory) == [recorded_ids(STREAM)]


def test_urllib3_gets_every_argument_of_a_read(upstream):
    with tokentape.capture() as trajectory:
        raw = requests.post(replay(upstream, STREAM), json=STREAM.request, stream=True).raw
        assert raw.read(None, True, True) == raw.data == STREAM.body

    assert sampled_ids(trajectory) == [recorded_ids(STREAM)]


def test_a_reply_with_unknown_insides_marks_a_gap_and_spares_the_call():
    class Body(io.BytesIO):
        """It looks like urllib3's, but lacks the rest of its methods."""

        read_chunked = None

    class Adapter(requests.adapters.BaseAdapter):
        def send(self, request, **_):
            response = requests.Response()
            response.status_code, response.raw = 200, Body(b"{}")
            return response

    session = requests.Session()
    session.mount("fake://", Adapter())
    with tokentape.capture() as trajectory:
        assert session.post("fake://x/v1/completions", data=ask(), stream=True).content == b"{}"

    assert (trajectory.exchanges, trajectory.has_gap) == ([], True)


def test_a_library_that_cannot_be_hooked_is_named_and_spares_the_others(upstream, tmp_path):
    (tmp_path / "httpx2.py").write_text("raise ImportError('half installed')")
    (tmp_path / "aiohttp.py").write_text("")
    script = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
import requests, tokentape
with tokentape.capture() as trajectory:
    requests.post({chat_url(upstream)!r}, data={ask()!r})
print(*(exchange.status for exchange in trajectory.exchanges))
"""

    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert done.stdout == "complete\n"
    assert "Calls through httpx2 cannot be captured: ImportError('half installed')" in done.stderr
    assert "Calls through aiohttp cannot be captured" in done.stderr
