"""Responses through the whole proxy, over sockets."""

import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import recordings, toy
from tests.support.responses import WEATHER_TOOL, checked_events, result
from tests.support.servers import in_thread
from tests.support.upstream import Upstream


def client_of(tape):
    return openai.OpenAI(base_url=f"{tape.url}/v1", api_key="k", max_retries=0)


def respond(tape, **fields):
    return tape.post("/v1/responses", json={"model": "policy", "input": "Hi"} | fields)


def test_the_first_text_reaches_the_agent_while_the_upstream_is_paused(tape, upstream):
    may_go_on, waits = threading.Event(), []

    def answer(seen, reply):
        chunks = toy.chunks(toy.completion(seen.json, {"content": "First."}))
        reply.begin()
        for chunk in chunks[:2]:
            reply.event(chunk)
        waits.append(may_go_on.wait(20))
        for chunk in [*chunks[2:], b"[DONE]"]:
            reply.event(chunk)
        reply.end()

    upstream.answer = answer
    with client_of(tape).responses.stream(model="policy", input="Hi") as stream:
        first = next(event for event in stream if event.type == "response.output_text.delta")
        may_go_on.set()
        response = stream.get_final_response()

    assert (first.delta, response.output_text, waits) == ("First.", "First.", [True])


@pytest.mark.parametrize("stream", [False, True])
def test_the_exchange_is_stored_as_responses_with_what_was_left_out(tape, upstream, stream):
    answer = respond(tape, stream=stream, tools=[{"type": "web_search"}, WEATHER_TOOL])

    response = checked_events(answer.content)[-1]["response"] if stream else answer.json()
    (exchange,) = tape.exchanges(answer)
    assert (exchange["protocol"], exchange["request"]["input"]) == ("responses", "Hi")
    assert exchange["response"] == response
    assert "web_search" in str(exchange["notes"])
    assert exchange["generations"][0]["prompt_token_ids"] == toy.prompt_ids([toy.user("Hi")])
    assert upstream.seen[0].path == "/v1/chat/completions"


def test_a_response_is_continued_before_a_restarted_proxy_knows_its_engine(
    upstream, tmp_path, monkeypatch
):
    with in_thread(inline=True, upstream=upstream.url, data_dir=tmp_path) as tape:
        first = respond(tape).json()
    # A call that is taken for a native one would give up on the store at once.
    monkeypatch.setattr("tokentape.proxy.call._NATIVE_LOOKUP_SECONDS", 0)
    upstream.models_ready.clear()

    with (
        in_thread(inline=True, upstream=upstream.url, data_dir=tmp_path) as tape,
        ThreadPoolExecutor() as pool,
    ):
        call = pool.submit(respond, tape, input="More", previous_response_id=first["id"])
        with pytest.raises(TimeoutError):
            call.result(0.2)
        upstream.models_ready.set()
        assert call.result().status_code == 200

    assert [message["content"] for message in upstream.seen[-1].json["messages"]] == [
        "Hi",
        "OK.",
        "More",
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_is_continued_and_fetched_after_a_restart(upstream, tmp_path, stream):
    replies = [{"reasoning": "Hm.", "tool_calls": [toy.tool_call("a")]}, {"content": "Done."}, {}]
    upstream.answer = toy.answering(lambda _: replies.pop(0))
    responses = []
    for new in ("Hi", [result("a")], "Thanks"):
        with in_thread(inline=True, upstream=upstream.url, data_dir=tmp_path) as tape:
            earlier = responses[-1]["id"] if responses else None
            answer = respond(tape, input=new, previous_response_id=earlier, stream=stream)
            responses.append(
                checked_events(answer.content)[-1]["response"] if stream else answer.json()
            )
            assert [tape.get(f"/v1/responses/{r['id']}").json() for r in responses] == responses
            (trajectory,) = tape.trajectories()
            assert len(tape.exchanges(trajectory)) == len(responses)

    assert upstream.seen[-1].json["messages"] == [
        toy.user("Hi"),
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "Hm.",
            "tool_calls": [toy.tool_call("a")],
        },
        {"role": "tool", "tool_call_id": "a", "content": "21 C"},
        {"role": "assistant", "content": "Done."},
        toy.user("Thanks"),
    ]


def test_items_are_found_by_reference_after_a_restart_and_only_by_their_caller(upstream, tmp_path):
    reply = {"reasoning": "Hm.", "content": "Looking.", "tool_calls": [toy.tool_call("a")]}
    upstream.answer = toy.answering(lambda _: reply)
    with in_thread(inline=True, upstream=upstream.url, data_dir=tmp_path) as tape:
        output = respond(tape).json()["output"]
    named = [{"type": "item_reference", "id": item["id"]} for item in output]

    with in_thread(inline=True, upstream=upstream.url, data_dir=tmp_path) as tape:
        for items in (named, output):
            respond(tape, input=[toy.user("Hi"), *items, result("a")]).raise_for_status()
        assert len(tape.trajectories()) == 1
        tape.headers["authorization"] = "Bearer another"
        refused = respond(tape, input=named)

    assert upstream.seen[1].json == upstream.seen[2].json
    assert (refused.status_code, len(upstream.seen)) == (400, 3)


STORE_ROUTES = [
    ("GET", "resp_1?stream=true"),
    ("GET", "resp_1/input_items"),
    ("DELETE", "resp_1"),
    ("POST", "resp_1/cancel"),
]


def test_what_needs_the_upstreams_own_store_is_refused_unless_native(tape, native):
    upstream, native_tape = native
    upstream.answer = lambda seen, reply: reply.send({"path": seen.path})

    assert native_tape.post("/v1/responses/compact").json() == {"path": "/v1/responses/compact"}
    for method, rest in STORE_ROUTES:
        path = f"/v1/responses/{rest}"
        assert tape.request(method, path).json()["error"]["code"] == "untranslatable"
        assert native_tape.request(method, path).json() == {"path": path}


def test_a_native_background_response_is_polled_from_the_upstream(native):
    upstream, tape = native
    statuses = ["queued", "completed"]
    upstream.answer = lambda _, reply: reply.send(
        {"id": "resp_later", "status": statuses.pop(0), "output": []}
    )

    respond(tape, background=True)

    assert tape.get("/v1/responses/resp_later").json()["status"] == "completed"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input": [{"type": "item_reference", "id": "msg_abc_0"}]}, "no stored item"),
        ({"previous_response_id": "resp_unknown"}, "resp_unknown"),
        ({"input": [{"type": "hologram"}]}, "hologram"),
    ],
)
def test_what_cannot_be_served_whole_never_reaches_the_engine(tape, upstream, fields, named):
    with pytest.raises((openai.BadRequestError, openai.NotFoundError)) as refusal:
        client_of(tape).responses.create(**{"model": "policy", "input": "Hi"} | fields)

    assert named in refusal.value.body["message"]
    assert not upstream.seen


def test_sglangs_flat_error_reaches_the_agent_nested(tape, upstream):
    recording = recordings.load("sglang/qwen3_chat_error_context")
    upstream.answer = lambda _, reply: reply.replay(recording)

    answer = respond(tape)

    assert answer.status_code == 400
    assert answer.json()["error"]["message"] == recording.documents[0]["message"]


@pytest.mark.parametrize(("finish", "status"), [("abort", "aborted"), (None, "error")])
def test_a_stream_that_is_aborted_or_cut_ends_as_failed(tape, upstream, finish, status):
    upstream.answer = lambda seen, reply: reply.stream(
        toy.chunks(toy.completion(seen.json, {"content": "Half"}, finish))
    )

    answer = respond(tape, stream=True)

    assert checked_events(answer.content)[-1]["type"] == "response.failed"
    assert [exchange["status"] for exchange in tape.exchanges(answer)] == [status]


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    with (
        Upstream() as upstream,
        in_thread(
            inline=True, upstream=upstream.url, native=True, data_dir=tmp_path_factory.mktemp("n")
        ) as tape,
    ):
        yield upstream, tape


@pytest.mark.parametrize("recording", recordings.all_for("/v1/responses"), ids=lambda r: r.name)
def test_native_traffic_is_relayed_untouched_and_its_evidence_is_read(native, recording):
    upstream, tape = native
    upstream.answer = lambda _, reply: reply.replay(recording)
    name = recording.name.replace("/", "-")

    answer = tape.post(f"/t/{name}/v1/responses", content=recording.request_bytes)

    assert (answer.status_code, answer.content) == (recording.status, recording.body)
    assert upstream.seen[-1].body == recording.request_bytes
    (exchange,) = tape.exchanges(name)
    last = recording.documents[-1]
    response = last.get("response", last)
    assert exchange["response"] == response
    if response.get("error") or recording.status != 200:
        assert exchange["status"] == "error"
        return
    (generation,) = exchange["generations"]
    prompt, ids = (
        (response.get(key) or [{}])[0].get("tokens")
        for key in ("input_messages", "output_messages")
    )
    parts = [part for item in response["output"] for part in item.get("content") or []]
    logprobs = [entry["logprob"] for part in parts for entry in part.get("logprobs") or []]
    assert exchange["status"] == "complete"
    assert (generation["prompt_token_ids"], generation["token_ids"]) == (prompt, ids)
    assert generation["logprobs"] == (logprobs or None)
    assert (generation["evidence_problem"] is None) == bool(ids and len(ids) == len(logprobs))


def test_an_unknown_finish_reason_is_an_error_to_the_agent(tape, upstream):
    whole = toy.completion({"messages": []}, {"tool_calls": [toy.tool_call("a")]}, "preempted")
    whole["choices"][0]["token_ids"][-1] = 99
    upstream.answer = lambda _, reply: reply.send(whole)

    with pytest.raises(openai.InternalServerError, match="preempted"):
        client_of(tape).responses.create(model="policy", input="Hi")


def test_a_request_that_offers_only_a_hosted_search_is_refused_unless_native(tape, native):
    upstream, native_tape = native
    upstream.answer = lambda _, reply: reply.send({"id": "r", "status": "completed", "output": []})

    refused, relayed = (respond(t, tools=[{"type": "web_search"}]) for t in (tape, native_tape))

    assert (refused.status_code, relayed.status_code) == (400, 200)
    assert "no search was run" in refused.json()["error"]["message"]
    assert native_tape.exchanges(relayed)[-1]["chat_request"]["messages"] == [toy.user("Hi")]


def test_a_native_call_is_never_stored_as_if_its_model_had_read_a_stand_in(tape, native):
    upstream, native_tape = native
    upstream.answer = lambda _, reply: reply.send({"id": "r", "status": "completed", "output": []})

    asked = [toy.user([{"type": "input_file", "file_id": "f"}])]

    translated, relayed = (t.exchanges(respond(t, input=asked))[-1] for t in (tape, native_tape))

    assert "cannot be shown" in str(translated["chat_request"])
    assert "cannot be shown" not in str(relayed)
