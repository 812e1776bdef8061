import base64
import io
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import toy
from tests.support.servers import wait_until
from tests.support.toy import user
from tests.support.upstream import Upstream
from tokentape.proxy import downstream

HELLO = [user("Hello")]


def versions(tape, response):
    return tape.records(response)[0]["generations"][0]["weight_versions"]


def test_a_pause_drains_every_replica_and_holds_new_calls(upstream, start_tape, db_url, tmp_path):
    one, other = (start_tape(upstream=upstream.url, db=db_url, data_dir=tmp_path / n) for n in "12")
    release = threading.Event()
    upstream.answer = toy.answering(lambda _: {"content": str(release.wait(60))})
    one.put("/api/v1/weight-version", json={"weight_version": "1"})

    with ThreadPoolExecutor() as threads:
        running = threads.submit(other.chat, HELLO)
        wait_until(lambda: upstream.seen)
        too_soon = one.post("/api/v1/pause", json={"timeout": 1})
        held = threads.submit(other.chat, HELLO)
        release.set()
        paused = one.post("/api/v1/pause")
        calls_while_paused = len(upstream.seen)
        one.post("/api/v1/resume", json={"weight_version": "2"})

    assert (too_soon.status_code, paused.json()["paused"], calls_while_paused) == (503, True, 1)
    assert [versions(one, call.result())[0]["version"] for call in (running, held)] == ["1", "2"]


def test_a_replica_that_starts_during_a_pause_is_paused(upstream, start_tape):
    first = start_tape(upstream=upstream.url)
    first.post("/api/v1/pause")
    late = start_tape(upstream=upstream.url)

    with pytest.raises(Exception, match="timed out"):
        late.post("/v1/chat/completions", json={"messages": HELLO}, timeout=0.3)

    assert upstream.seen == []


def test_a_read_sees_what_another_machine_has_just_answered(upstream, start_tape, db_url, tmp_path):
    one, other = (start_tape(upstream=upstream.url, db=db_url, data_dir=tmp_path / n) for n in "12")

    for count in range(1, 6):
        other.chat(HELLO, "/t/a")
        assert len(one.exchanges("a")) == count


def test_the_engines_own_weight_version_wins(tape, upstream):
    spans = [{"version": "7", "start": 0, "end": 2}]

    def answer(seen, reply):
        whole = toy.completion(seen.json, {"content": "a"})
        whole["choices"][0]["weight_versions"] = spans
        reply.send(whole)

    upstream.answer = answer
    tape.put("/api/v1/weight-version", json={"weight_version": "1"})

    assert versions(tape, tape.chat(HELLO)) == spans


def test_a_version_that_changes_during_a_call_is_stored_at_both_ends(tape, upstream):
    def decide(_):
        tape.put("/api/v1/weight-version", json={"weight_version": "2"})
        return {"content": "a"}

    upstream.answer = toy.answering(decide)
    tape.put("/api/v1/weight-version", json={"weight_version": "1"})

    assert [span["version"] for span in versions(tape, tape.chat(HELLO))] == ["1", "2"]


def test_pins_outrank_the_agent_and_the_narrowest_wins(upstream, start_tape):
    tape = start_tape(upstream=upstream.url, pin=["temperature=1", "top_p=1", "model=step-1"])
    tape.put("/api/v1/pins", json={"top_p": 0.9, "max_tokens": 100})
    tape.put("/api/v1/trajectories/a/pins", json={"temperature": 0.5})

    tape.chat(HELLO, "/t/a", temperature=0, max_completion_tokens=500)
    tape.chat(HELLO, "/t/b", max_tokens=20)
    tape.post("/t/c/v1/messages", json={"model": "claude", "max_tokens": 32000, "messages": HELLO})

    stored = [tape.records(name)[0] for name in "abc"]
    assert [record["generations"][0]["sampling"] for record in stored] == [
        {"temperature": 0.5, "top_p": 0.9, "max_tokens": 100, "max_completion_tokens": 100},
        {"temperature": 1, "top_p": 0.9, "max_tokens": 20},
        {"temperature": 1, "top_p": 0.9, "max_tokens": 100},
    ]
    for record, seen in zip(stored, upstream.seen, strict=True):
        assert (
            record["generations"][0]["sampling"] | {"model": "step-1"}
        ).items() <= seen.json.items()
        assert record["model"] == "step-1"


@pytest.mark.parametrize(
    ("refusal", "caps"),
    [("Requested token count exceeds the model's", [100, None]), ("min_tokens", [100, 100])],
)
def test_a_cap_is_left_out_only_where_the_context_ends_first(start_tape, refusal, caps):
    def answer(seen, reply):
        if "max_tokens" in seen.json:
            return reply.send({"object": "error", "message": refusal}, 400)
        return reply.send(toy.completion(seen.json, {"content": "a"}))

    with Upstream("sglang", answer) as upstream:
        start_tape(upstream=upstream.url, pin=["max_tokens=100"]).chat(HELLO)

    assert [seen.json.get("max_tokens") for seen in upstream.seen] == caps


def test_a_client_that_never_reads_does_not_hold_a_pause_for_ever(tape, upstream, monkeypatch):
    def answer(_, reply):
        reply.begin()
        for _ in range(2000):
            reply.event({"choices": [{"index": 0, "delta": {"content": "x" * 50_000}}]})

    monkeypatch.setattr(downstream, "KEEP_ALIVE_SECONDS", 0.05)
    monkeypatch.setattr(downstream, "STALL_SECONDS", 0.2)
    upstream.answer = answer
    body = b'{"stream": true}'
    with socket.create_connection(("127.0.0.1", tape.base_url.port)) as client:
        client.sendall(b"POST /t/a/v1/chat/completions HTTP/1.1\r\nhost: localhost\r\n")
        client.sendall(b"content-length: %d\r\n\r\n%b" % (len(body), body))
        wait_until(lambda: upstream.seen)

        assert tape.post("/api/v1/pause").status_code == 200
        assert tape.exchanges("a")[0]["status"] == "disconnected"


def one_routed_token(experts):
    meta = {"completion_tokens": 1, "finish_reason": {"type": "length"}}
    meta["routed_experts"] = base64.b64encode(experts.astype("<i4")).decode()
    return {"output_ids": [0], "meta_info": meta}


def experts_for(token_ids):
    """Routing that depends on the token alone, over 24 layers with 4 experts each."""
    table = np.random.default_rng(0).integers(0, 256, (300, 24, 4))
    return table[np.array(token_ids[:-1])]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_routed_experts_are_kept_in_linear_space(start_tape, tmp_path, engine):
    def answer(seen, reply):
        if seen.path == "/generate":
            reply.send(one_routed_token(experts_for([0, 0])))
            return
        whole = toy.completion(seen.json, {"content": "OK."})
        experts = experts_for(whole["prompt_token_ids"] + whole["choices"][0]["token_ids"])
        if engine == "vllm":
            np.save(file := io.BytesIO(), experts.astype(np.uint8))
            whole["choices"][0]["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        elif seen.json["return_routed_experts"]:
            whole["sglext"] = {"routed_experts": base64.b64encode(experts.astype("<i4")).decode()}
        reply.send(whole)

    with Upstream(engine, answer) as upstream:
        tape, messages = start_tape(upstream=upstream.url, routed_experts=4), []
        for turn in range(30):
            messages.append(user(np.random.default_rng(turn).bytes(50).hex()))
            response = tape.chat(messages, "/t/a").json()
            messages.append(response["choices"][0]["message"])
        (record,) = tape.records("a")

    assert "sglext" not in response
    assert record["routed_experts"] == experts_for(record["token_ids"]).tolist()
    on_disk = sum(path.stat().st_size for path in (tmp_path / "data").glob("tokentape.db*"))
    assert on_disk < 1_200_000  # Every turn's own copy would be 4.8 million bytes.
