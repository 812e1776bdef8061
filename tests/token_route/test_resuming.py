import copy
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.lab import WEATHER
from tests.support.replies import message_of, whole
from tests.support.sdk_agents import Chat, Messages, Responses
from tests.support.servers import as_process, run, wait_until
from tests.support.token_engine import (
    END,
    EXPERTS_PER_TOKEN,
    TokenEngine,
    ids_of,
    routing_of,
    text_of,
)
from tests.support.toy import user
from tokentape.proxy.upstreams.resuming import MAX_ABORTS

HI = [user("Hi")]
LETTERS = "a b c d e f g h"
PAUSED = {"error": {"message": "Generation is paused. Please retry after it resumes.", "code": 503}}
only_sglang = pytest.mark.parametrize("engine", ["sglang"], indirect=True)
as_each_engine_waits = pytest.mark.parametrize(
    ("engine", "refuses"), [("sglang", False), ("vllm", True)], indirect=["engine"]
)
only_vllm = pytest.mark.parametrize("engine", ["vllm"], indirect=True)


class AbortingEngine(TokenEngine):
    """Goes on with what it is to say from wherever a prompt ends, and aborts at `aborts`."""

    def __init__(self, owner):
        super().__init__(owner)
        self.answer = self._go_on
        self.aborts, self.parts, self.trials = [], [], 0
        self.before_abort = lambda: None
        self.is_back, self.refuses = threading.Event(), False
        self.is_back.set()
        self.say(LETTERS, END)

    def _go_on(self, seen, reply):
        request = seen.json
        prompt = request.get("input_ids") or request["prompt"]
        self.trials += len(prompt) == 1
        if self.refuses and not self.is_back.is_set():
            reply.stream([PAUSED]) if request["stream"] else reply.send(PAUSED, 503)
            return
        assert self.is_back.wait(60)
        part = copy.copy(self)
        if len(prompt) > 1:
            self.parts.append(request.get("sampling_params", request) | {"prompt": prompt})
            part.ids, part.finish, part.stop = self._part(self.parts[-1])
        part._answer(seen, reply)

    def _part(self, asked):
        said = asked["prompt"][len(self.parts[0]["prompt"]) :]
        assert said == self.ids[: len(said)]
        limit = asked.get("max_tokens") or asked["max_new_tokens"]
        ids = self.ids[len(said) :][:limit]
        if self.aborts and self.aborts[0] <= len(said) + len(ids):
            cut = ids[: self.aborts.pop(0) - len(said)]
            self.before_abort()
            return cut, "abort", None
        for end in range(1, min(len(ids) + 1, limit)):
            if stop := next((s for s in asked.get("stop", ()) if s in text_of(ids[:end])), None):
                return ids[:end], "stop", stop
        return ids, "length" if len(ids) == limit else "stop", None


@pytest.fixture(params=["vllm", "sglang"])
def engine(request):
    with AbortingEngine(request.param) as server:
        yield server
        server.is_back.set()


@pytest.fixture
def tape(start_route):
    return start_route(resume_aborted=True)


def generation_of(tape, reply):
    (exchange,) = tape.exchanges(reply)
    assert exchange["status"] == "complete", exchange["notes"]
    generation = exchange["generations"][0]
    assert generation["evidence_problem"] is None
    assert generation["logprobs"] == [-token / 1e6 for token in generation["token_ids"]]
    return generation


def spans_of(tape, reply):
    return [tuple(span.values()) for span in generation_of(tape, reply)["weight_versions"]]


def given_up(tape, reply):
    (exchange,) = tape.exchanges(reply)
    assert whole(reply)["choices"][0]["finish_reason"] == "abort"
    assert (exchange["status"], tape.records(reply)) == ("aborted", [])
    return exchange["notes"]["resume_aborted"]


def pause(tape, **body):
    tape.post("/api/v1/pause", json=body).raise_for_status()


def resume(tape, version):
    tape.post("/api/v1/resume", json={"weight_version": version}).raise_for_status()


@only_sglang
@pytest.mark.parametrize("agent", [Chat, Messages, Responses])
def test_an_agent_sees_one_reply_wherever_it_was_aborted(engine, tape, stream, agent):
    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
    engine.say("<think>\nLook.\n</think>\n\n", "Both 🦩 𓀀.\n", call, END)
    engine.aborts = list(range(len(engine.ids)))
    engine.before_abort = lambda: resume(tape, str(len(engine.aborts)))

    seen = [agent().ask(f"{tape.url}/t/{name}", HI, stream)[0] for name in ("cut", "whole")]

    assert not engine.aborts
    cut, unbroken = (tape.records(name)[0] for name in ("cut", "whole"))
    for field in ("token_ids", "logprobs", "loss_mask", "flags"):
        assert cut[field] == unbroken[field]
    assert without_ids(seen[0]) == without_ids(seen[1])
    assert "Both 🦩 𓀀." in str(seen[0])
    cut, unbroken = (tape.exchanges(name)[0] for name in ("cut", "whole"))
    assert cut["response"].get("usage") == unbroken["response"].get("usage")
    assert cut["notes"]["resume_aborted"]["seams"] == [list(range(len(engine.ids)))]
    assert "resume_aborted" not in unbroken["notes"]


def without_ids(items):
    return json.loads(
        json.dumps(items, default=lambda item: item.model_dump()),
        object_hook=lambda item: {k: v for k, v in item.items() if not k.endswith("id")},
    )


@as_each_engine_waits
@pytest.mark.parametrize("order", ["abort, drain", "leave, abort"])
def test_each_part_has_its_own_version_and_no_pause_waits_for_it(
    engine, tape, stream, refuses, order
):
    def abort():
        if order == "leave, abort":
            pause(tape, drain=False)
        engine.is_back.clear()

    engine.aborts, engine.refuses, engine.before_abort = [3], refuses, abort
    resume(tape, "1")

    with ThreadPoolExecutor() as threads:
        reply = threads.submit(tape.chat, HI, stream=stream, stream_options={"include_usage": True})
        wait_until(
            lambda: engine.trials if order == "abort, drain" else not engine.is_back.is_set()
        )
        pause(tape, timeout=30)
        engine.is_back.set()
        assert len(engine.parts) == 1
        resume(tape, "2")

    response = whole(reply.result())
    assert message_of(response)["content"] == LETTERS
    assert response["usage"]["prompt_tokens"] == len(engine.parts[0]["prompt"])
    assert response["usage"]["completion_tokens"] == 9
    assert spans_of(tape, reply.result()) == [("1", 0, 3), ("2", 3, 9)]
    assert 'resume_aborted_calls_total{outcome="resumed"} 1' in tape.get("/metrics").text


@only_sglang
def test_the_engines_own_versions_need_no_pause(engine, tape):
    engine.aborts, engine.version_at = [3, 5], lambda _: str(len(engine.parts))

    assert spans_of(tape, tape.chat(HI, stream=True)) == [("1", 0, 3), ("2", 3, 5), ("3", 5, 9)]


def test_after_an_abort_that_nobody_announced_the_version_is_unknown(engine, tape):
    resume(tape, "1")
    engine.aborts = [3]

    assert spans_of(tape, tape.chat(HI)) == [("1", 0, 3), (None, 3, 9)]


@pytest.mark.parametrize(("abort", "limits"), [(2, [5, 3]), (5, [5])])
def test_the_limit_counts_all_parts(engine, tape, stream, abort, limits):
    engine.aborts = [abort]

    reply = tape.chat(HI, stream=stream, max_completion_tokens=5, min_tokens=4)

    assert message_of(whole(reply))["finish"] == "length"
    assert generation_of(tape, reply)["token_ids"] == engine.ids[:5]
    assert [p.get("max_tokens") or p["max_new_tokens"] for p in engine.parts] == limits
    least = [p.get("min_tokens") or p["min_new_tokens"] for p in engine.parts]
    assert least == [n - 1 for n in limits]


def test_without_a_limit_the_parts_fill_the_context_together(engine, tape):
    engine.aborts = [3]

    tape.chat(HI)

    sizes = [len(p["prompt"]) + (p.get("max_tokens") or p["max_new_tokens"]) for p in engine.parts]
    assert sizes == [engine.context_length] * 2


def test_a_stop_string_is_found_wherever_the_seam_lies(engine, tape, stream):
    for abort in range(6):
        engine.aborts = [abort]

        reply = tape.chat(HI, f"/t/{abort}", stream=stream, stop=["b x", "c d e"])

        assert message_of(whole(reply))["content"] == "a b "
        generation = generation_of(tape, reply)
        assert generation["token_ids"] == engine.ids[:5]
        assert (generation["stop_reason"], generation["stop_tokens"]) == ("c d e", 3)


@pytest.mark.parametrize(("abort", "stop"), [(9, None), (8, "h!")])
def test_an_end_of_turn_outranks_an_abort_and_a_step_of_ours(engine, tape, stream, abort, stop):
    engine.aborts = [abort]

    reply = tape.chat(HI, stream=stream, stop=stop)

    assert message_of(whole(reply))["content"] == LETTERS
    generation = generation_of(tape, reply)
    assert (generation["token_ids"], generation["stop_tokens"]) == (engine.ids, 1)


def test_a_stop_id_at_an_abort_holds_under_ignore_eos_only_as_in_the_engine(engine, tape):
    engine.aborts = [3]

    reply = tape.chat(HI, ignore_eos=True, stop_token_ids=engine.ids[2:3])

    expected = engine.ids[:3] if engine.owner == "vllm" else engine.ids
    assert generation_of(tape, reply)["token_ids"] == expected


def test_of_two_stop_strings_in_one_token_the_one_that_ends_first_counts(engine, tape):
    engine.say("One morning", END)
    engine.aborts = [2]

    reply = tape.chat(HI, stop=["orning", "rn"])

    assert message_of(whole(reply))["content"] == "One mo"


def test_what_one_step_sampled_beyond_the_end_is_dropped(engine, tape):
    engine.say("a b", END, "c d")
    engine.aborts = [5]

    reply = tape.chat(HI)

    assert generation_of(tape, reply)["token_ids"] == ids_of("a b", END)
    assert whole(reply)["usage"]["completion_tokens"] == 3


def test_every_choice_goes_on_under_a_seed_of_its_own(engine, tape, stream):
    engine.aborts = [3]

    reply = tape.chat(HI, stream=stream, n=3, seed=7, logprobs=True)

    response = whole(reply)
    assert [message_of(response, index)["content"] for index in range(3)] == [LETTERS] * 3
    assert [len(choice["logprobs"]["content"]) for choice in response["choices"]] == [9] * 3
    assert [sum(record["loss_mask"]) for record in tape.records(reply)] == [9] * 3
    assert len({part.get("seed") or part["sampling_seed"] for part in engine.parts}) == 4


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"response_format": {"type": "json_object"}}, "a grammar"),
        ({"tools": [WEATHER], "tool_choice": "required"}, "a grammar"),
    ],
)
def test_a_setting_with_a_state_goes_on_only_from_no_token(engine, tape, fields, named, caplog):
    tape.chat(HI, **fields)  # This finds out how the engine applies a grammar.
    engine.aborts = [0]
    assert generation_of(tape, tape.chat(HI, "/t/early", **fields))["token_ids"] == engine.ids
    engine.aborts = [3]

    note = given_up(tape, tape.chat(HI, "/t/late", **fields))

    assert (note["gave_up"], named in note["detail"]) == ("stateful_setting", True)
    assert note["detail"] in caplog.text


def test_only_vllm_counts_the_prompt_in_a_repetition_penalty(engine, tape):
    engine.aborts = [3]

    reply = tape.chat(HI, repetition_penalty=1.1, presence_penalty=0)

    expected = {"vllm": "complete", "sglang": "aborted"}[engine.owner]
    assert tape.exchanges(reply)[0]["status"] == expected


def test_aborts_that_are_no_update_come_to_an_end(engine, tape, stream):
    engine.aborts = [3] * 100

    reply = tape.chat(HI, stream=stream)

    assert (given_up(tape, reply)["gave_up"], len(engine.parts)) == ("no_update", MAX_ABORTS)
    assert message_of(whole(reply))["content"] == "a b c"


@only_vllm
def test_a_call_that_a_paused_engine_refuses_waits_for_it(engine, tape, stream):
    engine.refuses = True
    engine.is_back.clear()

    with ThreadPoolExecutor() as threads:
        reply = threads.submit(tape.chat, HI, stream=stream)
        wait_until(lambda: engine.trials > 1)
        engine.is_back.set()

    assert generation_of(tape, reply.result())["token_ids"] == engine.ids


@as_each_engine_waits
def test_an_engine_that_never_comes_back_is_given_up(engine, start_route, refuses):
    tape = start_route(resume_aborted=True, upstream_timeout=1)
    engine.aborts, engine.refuses, engine.before_abort = [3], refuses, engine.is_back.clear

    assert given_up(tape, tape.chat(HI))["gave_up"] == "engine_away"


@as_each_engine_waits
def test_an_engine_that_is_drained_meanwhile_is_given_up(engine, tape, refuses):
    def go_to_sleep():
        engine.is_back.clear()
        (upstream,) = tape.api("/upstreams")["data"]
        tape.post("/api/v1/upstreams/drain", json={"url": upstream["url"]})

    engine.aborts, engine.refuses, engine.before_abort = [3], refuses, go_to_sleep

    assert given_up(tape, tape.chat(HI))["detail"] == "The engine has been drained."


@only_vllm
@pytest.mark.parametrize("fault", ["refusal", "cut", "nonsense"])
def test_a_part_that_fails_leaves_the_abort(engine, tape, stream, fault):
    def fail(_, reply):
        if fault == "refusal":
            reply.send({"error": {"message": "Too long."}}, 400)
        elif fault == "cut":
            reply.begin()
            reply.hang_up()
        else:
            reply.stream([b"{}"]) if stream else reply.send(b"{}")

    engine.aborts, engine.before_abort = [3], lambda: setattr(engine, "answer", fail)

    note = given_up(tape, tape.chat(HI, stream=stream))

    assert note["gave_up"] in ("failed", "engine_away")
    assert fault != "refusal" or note["detail"] == "Too long."


def test_an_agent_that_hangs_up_meanwhile_is_not_sampled_for(engine, tape, stream):
    engine.aborts, engine.before_abort = [3], lambda: pause(tape, drain=False)
    body = {"model": "policy", "messages": HI, "stream": stream}
    tape.post("/v1/messages/count_tokens", json=body)  # This loads the tokenizer.

    with pytest.raises(httpx.ReadTimeout):
        tape.post("/t/left/v1/chat/completions", json=body, timeout=1)

    assert tape.only_exchange()["status"] == "disconnected"
    resume(tape, "2")
    pause(tape, timeout=30)
    assert (len(engine.parts), engine.trials) == (1, 0)


@only_sglang
def test_each_part_keeps_its_own_experts_and_masks(engine, start_route, stream):
    tape = start_route(resume_aborted=True, routed_experts=EXPERTS_PER_TOKEN, sampling_masks=True)
    engine.aborts = [0, 3, 5]

    reply = tape.chat(HI, stream=stream, top_k=2)

    (record,) = tape.records(reply)
    assert record["routed_experts"] == routing_of(record["token_ids"][:-1]).tolist()
    masks = generation_of(tape, reply)["sampling_mask_ids"]
    assert masks == [n for token in engine.ids for n in (token, 7, -1)]


@only_sglang
def test_experts_that_an_abort_has_lost_are_not_made_up(engine, start_route):
    tape = start_route(resume_aborted=True, routed_experts=EXPERTS_PER_TOKEN)
    rows = engine._rows
    engine._rows = lambda request, start, ids: rows(request, start, ids)[
        : None if len(ids) != 3 else 0
    ]
    engine.aborts = [3]

    reply = tape.chat(HI)

    assert generation_of(tape, reply)["routed_experts"] is None
    assert tape.exchanges(reply)[0]["notes"]["extras_missing"] == ["routed_experts"]


def test_the_option_needs_the_token_route(upstream):
    refused = run("serve", f"--upstream={upstream.url}", "--resume-aborted")

    assert refused.returncode != 0
    assert "--resume-aborted needs --token-route" in refused.stderr


@only_sglang
@pytest.mark.long
def test_a_reply_that_waits_out_a_pause_is_answered_at_shutdown(engine, tmp_path, stream):
    options = (f"--upstream={engine.url}", f"--data-dir={tmp_path}", "--drain-seconds=600")
    with (
        as_process(tmp_path / "log", *options, "--token-route", "--resume-aborted") as tape,
        ThreadPoolExecutor() as threads,
    ):
        is_aborted = threading.Event()
        engine.aborts = [3]
        engine.before_abort = lambda: pause(tape, drain=False) or is_aborted.set()
        reply = threads.submit(tape.chat, HI, stream=stream)
        assert is_aborted.wait(60)
        tape.process.terminate()

        assert "Tokentape is shutting down" in reply.result(60).text
