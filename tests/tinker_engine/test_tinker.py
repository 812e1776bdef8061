"""`--engine tinker`, with the real SDK before a stand-in for the service."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import httpx
import pytest
import tinker

from tests.support.exports import command
from tests.support.lab import WEATHER
from tests.support.postgres import free_port
from tests.support.replies import message_of, whole
from tests.support.sdk_agents import Chat, Messages, Responses
from tests.support.servers import as_process, run, wait_until
from tests.support.tinker_service import CHECKPOINT, KEY, TinkerService
from tests.support.token_engine import END, ids_of, text_of
from tests.support.toy import user
from tokentape.app.doctor import examine
from tokentape.app.settings import ServerSettings
from tokentape.engines.tinker import tokenizer_of

HI = [user("Hi")]
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city":"Paris"}}\n</tool_call>'
TRANSPORT = "tokentape.proxy.upstreams.tinker_upstream"
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(autouse=True)
def service(monkeypatch):
    with TinkerService() as server:
        # Without this, a server that is given no address would call the real service.
        monkeypatch.setenv("TINKER_BASE_URL", server.url)
        monkeypatch.setenv("TINKER_API_KEY", KEY)
        monkeypatch.setenv("TINKER_TELEMETRY", "")  # So that it is restored.
        monkeypatch.delenv("TINKER_TELEMETRY")
        yield server


@pytest.fixture
def start(service, start_tape, patient_preserving):
    default = {"engine": "tinker", "pin": [f"model={service.model}"]}
    return lambda **settings: start_tape(**default | settings)


@pytest.fixture
def tape(start):
    return start()


def refusal(reply):
    return reply.status_code, reply.json()["error"]["message"]


def generation_of(tape, reply):
    return tape.exchanges(reply)[-1]["generations"][0]


@pytest.mark.parametrize("agent", [Chat, Messages, Responses])
def test_a_tool_conversation_on_a_checkpoint_is_one_attributed_record(service, start, agent):
    tape = start(preserve_history=True, pin=[f"model={CHECKPOINT}"])
    history, sampled = [user("Weather?")], []

    for turn, said in enumerate([CALL, "Sunny.", CALL, "Rain."]):
        service.say("<think>\nHm.\n</think>\n\n", said, END)
        replies, results = agent().ask(tape.url, history, stream=turn in (1, 2))
        history += [*replies, *(results or [user("And now?")])]
        sampled += service.ids
        assert bool(results) == (said == CALL)

    (trajectory,) = tape.trajectories()
    (record,) = tape.records(trajectory)
    trained = [at for at, bit in enumerate(record["loss_mask"]) if bit]
    assert [record["token_ids"][at] for at in trained] == sampled
    assert [record["logprobs"][at] for at in trained] == [-token / 2**20 for token in sampled]
    assert record["token_ids"] == service.prompt + service.ids
    assert record["content_attribution_complete"]
    for exchange in tape.exchanges(trajectory):
        (generation,) = exchange["generations"]
        span = {"version": CHECKPOINT, "start": 0, "end": len(generation["token_ids"])}
        assert generation["weight_versions"] == [span]
        assert (exchange["engine"], exchange["base_model"]) == ("tinker", service.model)


def test_a_trainer_moves_the_pin_and_all_calls_share_each_sampler(service, tape):
    first = tape.chat(HI)
    tape.put("/api/v1/pins", json={"model": CHECKPOINT})

    with ThreadPoolExecutor(8) as pool:
        later = list(pool.map(lambda n: tape.chat(HI, f"/t/{n}"), range(8)))

    assert list(service.samplers.values()) == [service.model, CHECKPOINT]
    assert generation_of(tape, first)["weight_versions"] is None
    assert {generation_of(tape, r)["weight_versions"][0]["version"] for r in later} == {CHECKPOINT}
    assert service.sampling["max_tokens"] == 4096 - len(service.prompt)


@pytest.mark.parametrize(("own_pin", "records"), [(False, 2), (True, 1)])
def test_a_moved_pin_splits_only_a_rollout_without_its_own(service, start, own_pin, records):
    tape = start(preserve_history=True, pin=[f"model={CHECKPOINT}"])
    if own_pin:
        tape.put("/api/v1/trajectories/one/pins", json={"model": CHECKPOINT}).raise_for_status()
    reply = tape.chat(HI, "/t/one").json()["choices"][0]["message"]
    tape.put("/api/v1/pins", json={"model": f"{CHECKPOINT}0"})

    tape.chat([*HI, reply, user("More")], "/t/one")

    assert len(tape.records("one")) == records


def test_the_sdk_takes_the_exported_rows(service, tape, tmp_path):
    for reward in (0, 1):
        tape.label(tape.chat(HI, f"/g/g/t/{reward}"), reward=reward)

    options = ["--format=tinker", "--file-type=jsonl", f"--data-dir={tmp_path}/data"]
    command("export", tmp_path / "out", *options)

    files = (tmp_path / "out").glob("*/*.jsonl")
    rows = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert len(rows) == 2
    for row in rows:
        inputs = {name: tinker.TensorData(**data) for name, data in row["loss_fn_inputs"].items()}
        datum = tinker.Datum(tinker.ModelInput.model_validate(row["model_input"]), inputs)
        assert datum.model_input.to_ints() == service.prompt + service.ids[:-1]
        assert datum.loss_fn_inputs["target_tokens"].tolist() == service.prompt[1:] + service.ids


@streamed_or_not
def test_settings_choices_and_usage(service, tape, stream):
    settings = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "seed": 7, "max_tokens": 9}
    neutral = {"frequency_penalty": 0, "repetition_penalty": 1, "logit_bias": {}}
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}

    reply = tape.chat(HI, n=2, stop_token_ids=[5], **settings | neutral | streaming)

    assert {5, *ids_of(END)} <= set(service.sampling["stop"])
    assert service.sampling == settings | {"stop": service.sampling["stop"]}
    response = whole(reply)
    assert [message_of(response, index)["content"] for index in (0, 1)] == ["OK.", "OK."]
    usage = response["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(service.prompt), 6)
    assert usage["prompt_tokens_details"] == {"cached_tokens": 3}
    generations = tape.exchanges(reply)[0]["generations"]
    assert [(g["evidence_problem"], g["stop_tokens"]) for g in generations] == [(None, 1)] * 2


@streamed_or_not
def test_a_reply_is_cut_at_the_stop_string_that_ends_first(service, tape, stream):
    service.say("Act.\nObservation: é made up. Done", END)
    body = {"model": "any", "messages": HI, "max_tokens": 99, "stream": stream}

    reply = tape.post("/v1/messages", json=body | {"stop_sequences": ["Done", "vation: é"]})

    assert '"stop_sequence":"vation: é"' in reply.text
    generation = generation_of(tape, reply)
    assert generation["message"]["content"] == "Act.\nObser"
    assert text_of(generation["token_ids"]) == "Act.\nObservation: é"
    assert len(generation["logprobs"]) == len(generation["token_ids"])
    assert (generation["evidence_problem"], generation["stop_tokens"]) == (None, 4)
    assert set(ids_of(END)) <= set(service.sampling["stop"])


def test_without_its_stop_string_a_reply_ends_with_its_turn_or_its_limit(service, tape):
    service.say("One two.", END, "More")

    ended, cut = (tape.chat(HI, stop=["More", END], max_tokens=n).json() for n in (9, 1))
    unended = tape.chat(HI, ignore_eos=True, max_tokens=5).json()

    said = [(m["content"], m["finish"]) for m in map(message_of, (ended, cut, unended))]
    assert said == [("One two.", "stop"), ("One", "length"), ("One two.More", "length")]
    assert service.sampling["stop"] == []


@pytest.mark.parametrize(
    ("context", "asked", "sent"), [(50, None, 41), (50, 32000, 41), (50, 7, 7), (None, None, 4096)]
)
def test_the_output_limit(service, start, context, asked, sent):
    service.context_length = context

    assert start().chat(HI, max_tokens=asked).status_code == 200

    assert (len(service.prompt), service.sampling["max_tokens"]) == (9, sent)


def test_what_tinker_cannot_honour_is_named_and_nothing_is_sampled(service, tape):
    refused = {
        "response_format": {"type": "json_object"},
        "tool_choice": "required",
        "presence_penalty": 0.5,
        "frequency_penalty": 0.5,
        "repetition_penalty": 1.1,
        "logit_bias": {"5": 1},
        "min_p": 0.1,
        "min_tokens": 3,
        "structured_outputs": {"regex": "a"},
    }
    for name, value in refused.items():
        status, message = refusal(tape.chat(HI, tools=[WEATHER], **{name: value}))
        assert (status, name in message) == (400, True), message

    status, message = refusal(tape.chat([user("word " * 5000)]))
    assert (status, "maximum context length is 4096" in message) == (400, True)
    assert service.asked("asample") == []


def test_top_logprobs_and_extras_that_tinker_lacks(service, start):
    tape = start(top_logprobs=2, routed_experts=2, sampling_masks=True)
    first = service.ids[0]

    reply = tape.chat(HI, logprobs=True, top_logprobs=3)

    assert len(reply.json()["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == 3
    assert generation_of(tape, reply)["top_token_ids"][0] == [first, first + 1]
    service.gives_top = False
    generation = generation_of(tape, tape.chat(HI))
    assert (generation["token_ids"], generation["evidence_problem"]) == (service.ids, None)
    assert generation["top_token_ids"] is generation["routed_experts"] is None
    status, message = refusal(tape.chat(HI, logprobs=True, top_logprobs=3))
    assert (status, "top_logprobs" in message, len(service.asked("asample"))) == (400, True, 3)


def test_models_health_counting_and_the_routes_that_tinker_lacks(service, start):
    tape = start(pin=[])

    (card,) = tape.get("/v1/models").json()["data"]
    counted = tape.post("/v1/messages/count_tokens", json={"model": CHECKPOINT, "messages": HI})

    assert (card["id"], card["max_model_len"]) == (service.model, 4096)
    assert tape.get("/health").status_code == 200
    assert counted.json() == {"input_tokens": 9}
    for model in ("gpt-4o", "tinker://", None, ["a"]):
        status, message = refusal(tape.chat(HI, model=model))
        assert (status, "--pin model=" in message) == (404, True)
    missing = tape.chat(HI, model="tinker://run/sampler_weights/missing")
    assert refusal(missing) == (404, "Tinker: No such checkpoint.")
    for path in ("/v1/completions", "/v1/embeddings", "/tokenize"):
        status, message = refusal(tape.post(path, json={"model": service.model, "prompt": "a"}))
        assert (status, "serves Chat, Messages and Responses" in message) == (404, True)
    assert all(seen.path.startswith("/api/v1/") for seen in service.seen)
    assert len(service.sessions) == 1


@pytest.mark.parametrize(
    ("route", "answer", "status"),
    [
        ("asample", (400, {"detail": "Too hot."}), 400),
        ("asample", (403, {"detail": "Too hot."}), 403),
        ("retrieve_future", (400, {"detail": "Too hot."}), 400),
        ("retrieve_future", (410, {"detail": "Too hot."}), 502),
        ("retrieve_future", (200, {"error": "Too hot.", "category": "user"}), 400),
        ("retrieve_future", (200, {"error": "Too hot.", "category": "server"}), 502),
    ],
)
def test_an_error_reaches_the_agent_and_the_next_call_works(service, tape, route, answer, status):
    service.failures[route] = answer

    reply = tape.chat(HI)

    assert (reply.status_code, "Too hot." in reply.text) == (status, True)
    assert len(service.asked("asample")) <= 3
    service.failures.clear()
    assert tape.chat(HI).status_code == 200


def test_a_rate_limit_is_waited_out_but_not_for_ever(service, start):
    tape = start(upstream_timeout=0.5)
    service.failures["asample"] = (429, {"detail": "Slow down."})

    assert refusal(tape.chat(HI)) == (504, "Tinker: There was no result within --upstream-timeout.")


def test_a_service_that_forgot_its_sessions_gets_new_ones(service, tape):
    tape.chat(HI)
    service.sessions.clear()
    service.samplers.clear()

    assert tape.chat(HI).status_code == 200
    assert len(service.asked("create_session")) == 2


@streamed_or_not
def test_an_agent_that_hangs_up_cancels_its_sample(service, tape, stream):
    tape.chat(HI, "/t/warm")
    service.may_answer.clear()
    body = {"messages": HI, "stream": stream}

    with pytest.raises(httpx.ReadTimeout):
        tape.post("/t/left/v1/chat/completions", json=body, timeout=2)

    assert wait_until(lambda: service.asked("cancel_future"))
    assert [exchange["status"] for exchange in tape.exchanges("left")] == ["disconnected"]


def test_a_service_that_stalls_the_connection_does_not_stall_the_server(service, start):
    answer, may_connect = service.answer, threading.Event()
    service.answer = lambda *call: may_connect.wait(60) and answer(*call)
    tape = start()
    wait_until(lambda: service.seen)

    assert tape.get("/healthz", timeout=20).status_code == 200

    assert not service.sessions
    may_connect.set()
    assert tape.chat(HI).status_code == 200


def test_a_service_that_is_down_does_not_delay_the_exit(tmp_path):
    options = [f"--upstream=http://127.0.0.1:{free_port()}", f"--data-dir={tmp_path}"]

    with as_process(tmp_path / "log", "--engine=tinker", *options) as tape:
        began = time.monotonic()

    assert tape.process.returncode == 0
    assert time.monotonic() - began < 30


def test_an_unreachable_service_is_a_502(service, start, monkeypatch):
    monkeypatch.setattr(f"{TRANSPORT}._ASK_SECONDS", 0.2)
    service.failures["client/config"] = (503, {"detail": "Away."})

    status, message = refusal(start().chat(HI))

    assert (status, "no result after 0.2 s" in message) == (502, True)
    service.failures["client/config"] = (403, {"detail": "This ends the SDK's retries."})


@pytest.mark.parametrize("given_as", ["flag", "variable"])
def test_a_wrong_key_is_a_401_and_is_neither_shown_nor_stored(service, tmp_path, given_as):
    wrong = "tml-a-wrong-key"
    flags = [f"--upstream-key={wrong}"] * (given_as == "flag") + [f"--data-dir={tmp_path}"]
    environ = os.environ | ({} if given_as == "flag" else {"TINKER_API_KEY": wrong})

    with as_process(tmp_path / "log", "--engine=tinker", *flags, env=environ) as tape:
        reply = tape.chat(HI, headers={"authorization": f"Bearer {KEY}"})
        exchange = tape.only_exchange()

    assert (reply.status_code, exchange["http_status"]) == (401, 401)
    for text in (reply.text, json.dumps(exchange), (tmp_path / "log").read_text()):
        assert "The key [redacted] is not valid." in text
        assert wrong not in text
    assert {seen.headers["x-api-key"] for seen in service.seen} == {wrong}
    assert not any("authorization" in seen.headers for seen in service.seen)


@pytest.mark.parametrize("opted_in", [False, True])
def test_telemetry_is_sent_only_on_request_and_the_session_is_finished(service, tmp_path, opted_in):
    environ = os.environ | ({"TINKER_TELEMETRY": "1"} if opted_in else {})

    with as_process(
        tmp_path / "log", "--engine=tinker", f"--data-dir={tmp_path}", env=environ
    ) as t:
        assert t.get("/v1/models").status_code == 200

    assert len(service.asked("finish")) == 1
    assert bool(service.asked("telemetry")) == opted_in


def test_doctor_passes_on_a_checkpoint(service, patient_preserving):
    settings = ServerSettings(engine="tinker")

    findings = list(examine(dict(settings), CHECKPOINT))

    assert {finding.verdict for finding in findings} == {"ok"}
    assert {"Chat, streamed", "Token-in, Chat", "Template"} <= {f.check for f in findings}


def test_the_address_is_optional_only_for_tinker(service):
    assert ServerSettings(engine="tinker").upstream == [service.url]
    other = "http://127.0.0.1:1"
    assert ServerSettings(engine="tinker", upstream=other).upstream == [other]
    failed = run("serve")
    assert (failed.returncode, "--upstream is needed" in failed.stderr) == (2, True)


def test_without_the_sdk_the_message_says_what_to_install(monkeypatch):
    def missing(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", missing)

    with pytest.raises(ValueError, match=r"--engine tinker needs tinker .* `pip install"):
        ServerSettings(engine="tinker")


@pytest.mark.parametrize("name", ["org/model", "org/model:peft:131072", "org/model/variant"])
def test_a_variant_has_its_models_tokenizer(name):
    assert tokenizer_of(name) == "org/model"
    assert tokenizer_of("/folder/model") == "/folder/model"
