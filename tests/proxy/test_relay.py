import gzip
import json
import math
import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import zstandard

from tests.support import recordings, toy
from tests.support.postgres import free_port
from tests.support.toy import user
from tests.support.upstream import Upstream
from tokentape.proxy import relay

HELLO = [user("Hello")]
REQUEST = {"model": "policy", "messages": HELLO}
CHUNKS = toy.chunks(toy.completion(REQUEST, {"content": "Hi"}))
CHAT = "/t/x/v1/chat/completions"


def read_until(lines, text):
    assert any(text in line for line in lines)


def test_headers_status_and_query_cross_in_both_directions(tape, upstream):
    upstream.answer = lambda _, reply: reply.send({"error": "Slow down"}, 429, {"retry-after": "7"})

    response = tape.post(f"{CHAT}?a=%2F", json=REQUEST, headers={"x-mine": "1"})

    assert (response.status_code, response.headers["retry-after"]) == (429, "7")
    assert response.content == b'{"error": "Slow down"}'
    (seen,) = upstream.seen
    assert (seen.path, seen.headers["x-mine"]) == ("/v1/chat/completions?a=%2F", "1")
    assert (tape.only_exchange()["status"], tape.only_exchange()["error"]) == ("error", "Slow down")


def test_each_chunk_reaches_the_agent_before_the_upstream_goes_on(tape, upstream):
    arrived, waited = threading.Event(), queue.Queue()

    def answer(_, reply):
        reply.begin()
        reply.event(CHUNKS[1])
        waited.put(arrived.wait(20))
        reply.end()

    upstream.answer = answer
    with tape.stream("POST", CHAT, json=REQUEST | {"stream": True}) as response:
        read_until(response.iter_lines(), "Hi")
        arrived.set()

    assert waited.get()


def test_an_agent_that_stops_at_the_finish_chunk_still_leaves_sglangs_ids(start_tape):
    case = recordings.load("sglang/qwen3_chat_sglext_usage_stream")
    cut = case.body.rindex(b"data: ", 0, case.body.index(b'"sglext"'))

    def answer(_, reply):
        reply.begin()
        reply.write(case.body[:cut])
        threading.Event().wait(0.3)
        reply.write(case.body[cut:])
        reply.sees_hang_up()

    with Upstream("sglang", answer) as upstream:
        tape = start_tape(upstream=upstream.url)
        with tape.stream("POST", CHAT, json=REQUEST | {"stream": True}) as response:
            read_until(response.iter_lines(), '"finish_reason":"stop"')

        (exchange,) = tape.exchanges("x")

    assert exchange["status"] == "complete"
    assert exchange["generations"][0]["token_ids"][-1] == 151645


def test_a_finished_reply_is_not_held_for_ever(tape, upstream, monkeypatch):
    def answer(_, reply):
        reply.begin()
        for chunk in CHUNKS[:3]:
            reply.event(chunk)
        reply.sees_hang_up()

    monkeypatch.setattr(relay, "HOLD_SECONDS", 0.05)
    upstream.answer = answer
    with tape.stream("POST", CHAT, json=REQUEST | {"stream": True}) as response:
        read_until(response.iter_lines(), '"finish_reason":"stop"')

    assert tape.only_exchange()["status"] == "complete"


@pytest.mark.parametrize("chunks_first", [0, 2])
def test_a_client_that_hangs_up_cancels_the_generation(tape, upstream, chunks_first):
    began, cancelled = threading.Event(), queue.Queue()

    def answer(_, reply):
        if chunks_first:
            reply.begin()
        for chunk in CHUNKS[:chunks_first]:
            reply.event(chunk)
        began.set()
        cancelled.put(reply.sees_hang_up())

    upstream.answer = answer
    body = json.dumps(REQUEST | {"stream": True})
    with socket.create_connection(("127.0.0.1", tape.base_url.port)) as client:
        head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        assert began.wait(20)
        if chunks_first:
            with client.makefile(encoding="utf-8") as lines:
                read_until(lines, "Hi")

    assert cancelled.get()
    exchange = tape.only_exchange()
    assert (exchange["status"], len(exchange["generations"])) == ("disconnected", chunks_first // 2)
    assert tape.records("x") == []


def test_an_engine_that_dies_in_mid_stream_breaks_the_agents_stream_too(tape, upstream):
    def answer(_, reply):
        reply.begin()
        reply.event(CHUNKS[1])
        reply.hang_up()

    upstream.answer = answer
    with pytest.raises(Exception, match="incomplete chunked read"):
        tape.chat(HELLO, stream=True)

    exchange = tape.only_exchange()
    assert exchange["status"] == "error"
    assert exchange["response"]["choices"][0]["message"]["content"] == "Hi"


def test_an_abort_is_not_a_normal_end(tape, upstream):
    upstream.answer = lambda seen, reply: reply.send(toy.completion(seen.json, {}, "abort"))

    response = tape.chat(HELLO)

    assert (tape.only_exchange()["status"], tape.records(response)) == ("aborted", [])


@pytest.mark.parametrize("in_stream", [False, True])
@pytest.mark.parametrize(
    ("refused", "tries", "note", "problem"),
    [
        ("top_logprobs", 2, "extras_refused", None),
        ("logprobs", 3, "switches_refused", "token_ids_missing"),
        ("messages", 3, None, None),
    ],
)
def test_refused_switches_are_given_up_step_by_step(
    start_tape, upstream, caplog, in_stream, refused, tries, note, problem
):
    def answer(seen, reply):
        if refused not in seen.json:
            whole = toy.completion(seen.json, {"content": "Hi"})
            if "return_token_ids" not in seen.json:
                whole["choices"][0]["token_ids"] = None
            return reply.stream(toy.chunks(whole))
        error = {"error": {"message": "Not here", "code": 400}}
        if not in_stream:
            return reply.send(error, 400)
        reply.begin()
        for byte in b"data: %b\n\ndata: [DONE]\n\n" % json.dumps(error).encode():
            reply.write(bytes([byte]))
        return reply.end()

    upstream.answer = answer
    tape = start_tape(upstream=upstream.url, top_logprobs=2)
    response = tape.chat(HELLO, stream=True)

    assert len(upstream.seen) == tries
    assert (upstream.seen[-1].json == REQUEST | {"stream": True}) == (tries == 3)
    assert response.text.count("Not here") == (note is None)
    assert ("Not here" in caplog.text) == (note is not None)
    exchange = tape.only_exchange()
    assert exchange["notes"] == ({note: True} if note else {})
    assert [g["evidence_problem"] for g in exchange["generations"]] == ([problem] if note else [])


def test_nan_and_lone_surrogates_pass_and_are_stored(tape, upstream):
    def answer(seen, reply):
        whole = toy.completion(seen.json, {"content": "\ud83d"})
        whole["choices"][0]["logprobs"]["content"][0]["logprob"] = math.nan
        reply.stream(toy.chunks(whole))

    upstream.answer = answer
    response = tape.chat([user("half \udc00, nul \x00")], stream=True, logprobs=True)

    assert b'"logprob":NaN' in response.content
    assert b"\\ud83d" in response.content
    exchange = tape.only_exchange()
    assert exchange["request"]["messages"] == upstream.seen[0].json["messages"]
    assert exchange["generations"][0]["evidence_problem"] == "logprobs_not_finite"
    assert tape.records(response)[0]["logprobs"][-4] is None


def test_a_huge_integer_survives_the_rewriting_of_a_request(tape, upstream):
    tape.chat(HELLO, seed=2**70 + 1, logprobs=False)

    assert (upstream.seen[0].json["seed"], upstream.seen[0].json["logprobs"]) == (2**70 + 1, True)


def test_another_upstream_gets_and_gives_the_very_same_bytes(start_tape):
    stream = b': hi\r\n\r\ndata:{"choices": [{"delta": {}, "finish_reason": "stop"}]}\r\n\r\n'
    body = b'{ "model": "m", "stream": true, "messages": [] }'

    def answer(_, reply):
        reply.begin()
        reply.write(stream)
        reply.end()

    with Upstream("llamacpp", answer) as upstream:
        tape = start_tape(upstream=f"{upstream.url}/v1/")

        assert tape.post(CHAT, content=body).content == stream
    assert upstream.seen[0].body == body
    assert tape.only_exchange()["status"] == "complete"


def test_a_malformed_chunk_does_not_fail_the_call(tape, upstream):
    upstream.answer = lambda _, reply: reply.stream([{"choices": [{"delta": 7}]}, b"oops", *CHUNKS])

    response = tape.chat(HELLO, stream=True)

    assert b"oops" in response.content
    assert response.content.endswith(b"data: [DONE]\n\n")
    assert "malformed" in tape.only_exchange()["error"]


def test_the_upstream_may_come_up_later(start_tape):
    port = free_port()
    tape = start_tape(upstream=f"http://127.0.0.1:{port}")

    refused = tape.chat(HELLO)
    with Upstream(answer=toy.answering(), port=port) as upstream:
        served = tape.chat(HELLO)

    assert (refused.status_code, served.status_code) == (502, 200)
    assert str(port) in refused.json()["error"]["message"]
    assert upstream.seen[0].json["return_token_ids"]


def test_only_listed_routes_pass_through(tape, upstream):
    upstream.answer = lambda _, reply: reply.send({"data": []})
    closed = ["/v1/load_lora_adapter", "/sleep", "/t/x/flush_cache", "/generate"]
    closed += ["/v1/chat/completions/batch", "/v1/models/%2e%2e/%2e%2e/server_info"]

    statuses = {tape.request(verb, path).status_code for path in closed for verb in ("GET", "POST")}

    assert statuses == {404}
    assert tape.get("/t/x/v1/models").json()["data"][0]["id"] == "policy"
    assert tape.post("/v1/embeddings", json={"input": "a"}).json() == {"data": []}
    assert [seen.path for seen in upstream.seen] == ["/v1/embeddings"]
    assert tape.trajectories() == []


def test_a_wrong_address_shows_the_way(tape):
    without_v1 = tape.post("/chat/completions", json=REQUEST)

    assert without_v1.status_code == 404
    assert "The base URL is" in without_v1.json()["error"]["message"]
    assert tape.get("/", follow_redirects=True).url.path == "/ui/"


def test_credentials_are_neither_stored_nor_logged(tape, upstream, caplog):
    secret = "sk-secret-0123456789"
    upstream.answer = lambda _, reply: reply.send({"error": {"message": f"Bad {secret}"}}, 401)

    tape.post(f"{CHAT}?key={secret}", json=REQUEST, headers={"authorization": f"Bearer {secret}"})

    assert upstream.seen[0].headers["authorization"] == f"Bearer {secret}"
    assert secret not in json.dumps(tape.only_exchange()) + caplog.text


@pytest.mark.parametrize(
    ("encoding", "pack"), [("gzip", gzip.compress), ("zstd", zstandard.compress)]
)
def test_a_compressed_body_is_read_within_the_limit(tape, monkeypatch, encoding, pack):
    def status(body, name=encoding):
        return tape.post(CHAT, content=body, headers={"content-encoding": name}).status_code

    monkeypatch.setattr("tokentape.proxy.admission.limits.MAX_BODY_BYTES", 1000)
    good = pack(json.dumps(REQUEST).encode())

    statuses = [status(good), status(good[:-9]), status(pack(b" " * 2000)), status(good, "br")]

    assert statuses == [200, 400, 413, 415]


def test_hundreds_of_calls_are_open_upstream_at_once(tape, upstream):
    count = 250
    together = threading.Barrier(count, timeout=60)
    upstream.answer = toy.answering(lambda _: {"content": str(together.wait())})

    def call(_):
        with socket.create_connection(("127.0.0.1", tape.base_url.port)) as client:
            body = json.dumps(REQUEST)
            head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n"
            client.sendall((head + body).encode())
            return client.recv(12)

    with ThreadPoolExecutor(count) as pool:
        assert set(pool.map(call, range(count))) == {b"HTTP/1.1 200"}
