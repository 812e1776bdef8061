"""`--preserve-history` in the toy template, which drops reasoning at the next user turn."""

import itertools
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest.mock import Mock

import psutil
import pytest

from tests.support import toy_tokenizer
from tests.support.lab import WEATHER
from tests.support.servers import in_thread, run, wait_until
from tests.support.toy import tool_call, user
from tests.support.toy_engine import ToyEngine, ids_of, rendered, sent_ids, text_of
from tokentape.capture_store.database import StoreUnavailableError
from tokentape.preserve import finder, keys, probes, seams
from tokentape.tokenization.templates import process

pytestmark = pytest.mark.usefixtures("patient_preserving")

CONTEXT = 500
HOUR = 3600
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
ARGUMENTS = '{"b":5000.0,"a":"é"}'
_numbers = itertools.count()


def said(content=None, reasoning=None, *calls):
    fields = {"content": content, "reasoning_content": reasoning, "tool_calls": list(calls)}
    return {"role": "assistant"} | {name: value for name, value in fields.items() if value}


def sampling(*pieces, message, **choice):
    return {"pieces": pieces, "message": message, "choice": choice}


def thinking(reasoning="m"):
    """The tokenizer itself would spell this answer with one token."""
    return sampling(f"<think>{reasoning}</think>he", "llo<e>", message=said("hello", reasoning))


def calling(arguments=ARGUMENTS):
    message = said(None, "m", tool_call("call_1", arguments))
    return sampling(f"<think>m</think>look{arguments}<e>", message=message)


RESULT = {"role": "tool", "tool_call_id": "call_1", "content": "w"}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return toy_tokenizer.save(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="module")
def shared(tokenizer, tmp_path_factory):
    """One server for most tests, since each starts a process that imports transformers."""
    with ExitStack() as stack:
        engine = stack.enter_context(ToyEngine(tokenizer))
        engine.context_length = CONTEXT
        settings = engine.settings | {"data_dir": tmp_path_factory.mktemp("data")}
        yield engine, stack.enter_context(in_thread(**settings))


class Agent:
    """Each has a key and a model of its own, so neither replies nor probes carry over."""

    def __init__(self, engine, tape):
        self.engine, self.tape = engine, tape
        self.key = self.model = f"agent-{next(_numbers)}"

    def ask(self, *messages, say=None, key=None, base="", status=200, **fields):
        """Ask "q", then go on with the messages."""
        self.messages = [*fields.pop("before", []), user("q"), *messages]
        headers = {"authorization": f"Bearer {key or self.key}"}
        fields = {"model": self.model, "say": say or thinking()} | fields
        self.response = self.tape.chat(self.messages, base, headers, **fields)
        assert self.response.status_code == status, self.response.text
        return self

    @property
    def exchange(self):
        if self.response.text.startswith('{"id"'):  # Ingest may have moved it to a rival.
            return self.tape.api(f"/exchanges/{self.response.json()['id']}")
        return self.tape.exchanges(self.response)[-1]

    @property
    def note(self):
        note = self.exchange["notes"]["preserve_history"]
        return note["outcome"], note["reason"]

    @property
    def prompt(self):
        return self.exchange["generations"][0]["prompt_token_ids"]

    @property
    def attributed(self):
        return [r["content_attribution_complete"] for r in self.tape.records(self.response)]

    def went_as_sent(self, reason):
        request = self.engine.calls[-1]
        assert (request["messages"], sent_ids(request)) == (self.messages, None)
        assert self.prompt == ids_of(rendered(self.messages))
        assert self.note == ("as_sent", reason)


@pytest.fixture
def agent(shared, monkeypatch):
    for name in ("takes_ids", "refuses_ids", "opening"):  # Put back after the test.
        monkeypatch.setattr(shared[0], name, getattr(shared[0], name))
    shared[0].seen.clear()
    return Agent(*shared)


@pytest.fixture
def start_agent(tokenizer, start_tape):
    with ToyEngine(tokenizer) as engine:
        yield lambda **settings: Agent(engine, start_tape(**engine.settings | settings))


SECOND_PROMPT = ids_of("<u>q<a><think>m</think>he", "llo<e><u>r<a>")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("reply", [said("hello", "m"), said("hello"), said(" hello\n", "\nm\n")])
def test_the_next_prompt_begins_with_what_was_sampled(agent, reply, stream):
    agent.ask(stream=stream).went_as_sent("first_turn")
    first = agent.exchange

    agent.ask(reply, user("r"), stream=stream)

    assert sent_ids(agent.engine.calls[-1]) == agent.prompt == SECOND_PROMPT
    assert agent.exchange["notes"]["preserve_history"] == {
        "outcome": "preserved",
        "reason": None,
        "exchange_id": first["id"],
        "kept_tokens": len(SECOND_PROMPT) - 3,
    }
    assert "kv_transfer_params" not in agent.exchange["overrides"]
    assert agent.attributed == [True]


@pytest.mark.parametrize("arguments", [ARGUMENTS, '{"a": "\\u00e9",\n "b": 5000}'])
def test_respelled_arguments_are_unchanged(agent, arguments):
    agent.ask(say=calling()).ask(said(None, None, tool_call("call_1", arguments)), RESULT)

    assert text_of(agent.prompt) == f"<u>q<a><think>m</think>look{ARGUMENTS}<e><t>w<a>"
    assert agent.attributed == [True]


def test_reasoning_that_no_parser_took_out_may_be_dropped(agent):
    inline = thinking() | {"message": said("<think>m</think>hello")}

    assert agent.ask(say=inline).ask(said("hello"), user("r")).prompt == SECOND_PROMPT


@pytest.mark.parametrize("reasoning", ["m", None])
def test_an_edited_call_is_respected_under_the_sampled_reasoning(agent, reasoning):
    edited = [said(None, reasoning, tool_call("call_1", '{"a": 1}')), RESULT]

    agent.ask(say=calling()).ask(*edited)
    assert text_of(agent.prompt) == '<u>q<a><think>m</think>look{"a": 1}<e><t>w<a>'
    assert agent.note == ("partial", "reply_edited")

    agent.ask(*edited, said("hello"), user("r"))
    assert agent.note == ("preserved", None)
    assert agent.attributed == [True, True]


@pytest.mark.parametrize("reply", [said("hello", "v"), said("bye")])
def test_an_edit_that_leaves_no_sampled_reasoning_goes_as_sent(agent, reply):
    agent.ask().ask(reply, user("r")).went_as_sent("no_match")


def test_an_edit_further_back_keeps_only_what_comes_before_it(agent):
    second = [said("hello", "m"), user("r"), said("hello", "v"), user("s")]
    agent.ask().ask(*second[:2], say=thinking("v")).ask(*second, say=thinking("w"))

    agent.ask(*second[:2], said("hello", "z"), user("s"), said("hello", "w"), user("t"))

    assert agent.prompt == SECOND_PROMPT + ids_of("hello<e><u>s<a>hello<e><u>t<a>")
    assert agent.note == ("partial", "no_match")


def test_an_option_restores_a_call_by_its_id(start_agent):
    agent = start_agent(restore_tool_calls=True).ask(say=calling())

    agent.ask(said(None, "m", tool_call("call_1", '{"a": 1}')), RESULT)
    assert text_of(agent.prompt) == f"<u>q<a><think>m</think>look{ARGUMENTS}<e><t>w<a>"

    agent.ask(said(None, None, tool_call("call_2", '{"a": 1}')), RESULT).went_as_sent("no_match")


@pytest.mark.parametrize("is_on", [False, True])
def test_the_note_says_whether_calls_are_restored(start_agent, is_on):
    agent = start_agent(restore_tool_calls=is_on)

    for messages, outcome in (((), "as_sent"), ((said("hello"), user("r")), "preserved")):
        note = agent.ask(*messages).exchange["notes"]["preserve_history"]
        assert (note["outcome"], note.get("restore_tool_calls")) == (outcome, is_on or None)


def test_the_engines_own_template_is_used_but_never_sent_to_it(start_agent):
    agent = start_agent(
        chat_template=toy_tokenizer.TEMPLATE + "{{ opening }}",
        chat_template_kwargs='{"opening": "w"}',
    )
    agent.engine.opening = "w"

    agent.ask().ask(said("hello"), user("r"))

    assert text_of(agent.prompt) == "<u>q<a>w<think>m</think>hello<e><u>r<a>w"
    assert not any(b"chat_template" in seen.body for seen in agent.engine.seen)


def test_turns_that_the_template_wrote_stay_attributed(agent):
    """The first prompt shows this reasoning, which a rendering of the last request drops."""
    given = [said(None, "v", tool_call("call_1")), RESULT]

    agent.ask(*given).ask(*given, said("hello"), user("r"))

    assert text_of(agent.prompt).startswith("<u>q<a><think>v</think>look{}<e><t>w<a><think>m")
    (record,) = agent.tape.records(agent.response)
    spans = [span for span in record["spans"] if span["kind"] != "scaffold"]
    assert [(s["kind"], text_of(record["token_ids"][s["start"] : s["end"]])) for s in spans] == [
        *[("user", "q"), ("reasoning", "<think>v</think>"), ("tool_call", "look{}<e>")],
        *[("tool_result", "w"), ("reasoning", "<think>m</think>"), ("text", "hello<e>")],
        *[("user", "r"), ("reasoning", "<think>m</think>"), ("text", "hello<e>")],
    ]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"chat_template_kwargs": {"preserve_thinking": False}}, "history_removed"),
        ({"chat_template_kwargs": {"clear_thinking": True}}, "history_removed"),
        ({"chat_template_kwargs": {"drop_thinking": True}}, "history_removed"),
        ({"tools": [WEATHER]}, "no_match"),
        ({"before": [{"role": "system", "content": "s"}]}, "no_match"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "no_match"),
        ({"reasoning_effort": "low"}, "no_match"),
        ({"model": "another"}, "no_match"),
        ({"key": "a stranger's"}, "no_match"),
        ({"base": "/t/another-rollout"}, "no_match"),
        ({"echo": True}, "unsupported_request"),
        ({"continue_final_message": True}, "unsupported_request"),
        ({"truncate_prompt_tokens": 100}, "unsupported_request"),
        ({"max_tokens": CONTEXT - len(SECOND_PROMPT) + 1}, "context_full"),
    ],
    ids=str,
)
def test_a_changed_request_goes_as_sent(agent, change, reason):
    agent.ask().ask(said("hello", "m"), user("r"), **change).went_as_sent(reason)


def test_a_prompt_that_just_fits_is_preserved(agent):
    agent.ask().ask(said("hello"), user("r"), max_tokens=CONTEXT - len(SECOND_PROMPT))

    assert agent.prompt == SECOND_PROMPT


@pytest.mark.parametrize(("thought", "question"), [(200, 260), (300, 1)])
def test_a_reply_of_no_given_length_is_left_room(agent, thought, question):
    agent.ask(say=thinking("m" * thought))

    agent.ask(said("hello"), user("r" * question)).went_as_sent("context_full")


def test_a_request_with_an_image_goes_as_sent(agent):
    agent.ask().ask(said("hello"), user([IMAGE])).went_as_sent("media")

    assert "--token-route" in agent.exchange["notes"]["preserve_history"]["detail"]


def test_tools_that_a_message_brings_are_not_lost(agent):
    """SGLang hands them to the template, and our rendering does not."""
    agent.ask().ask(said("hello"), user("r") | {"tools": [WEATHER]})

    agent.went_as_sent("unsupported_request")


def test_the_callers_own_ids_are_left_alone(agent):
    agent.ask().ask(said("hello"), user("r"), kv_transfer_params={"prompt_token_ids": [1, 3]})

    assert (agent.prompt, agent.note) == ([1, 3], ("as_sent", "unsupported_request"))


@pytest.mark.parametrize(
    ("say", "fields"),
    [
        (sampling("he", "llo", message=said("hello"), finish_reason="length"), {}),
        (sampling("<think>m", message=said(None, "m"), finish_reason="length"), {}),
        (sampling("he", "llo<e>", message=said("hello"), stop_reason="<e>"), {}),
        (sampling("he", "llo", message=said("hello")), {}),
        (sampling("look{<e>", message=said(None, None, tool_call("call_1", "{"))), {}),
        (
            sampling("look{}look{}<e>", message=said(None, None, tool_call("call_1"))),
            {"parallel_tool_calls": False, "tools": [WEATHER]},
        ),
    ],
    ids=["length", "mid-thought", "stop string", "no terminator", "bad JSON", "hidden call"],
)
def test_an_unfinished_turn_goes_as_sent(agent, say, fields):
    agent.ask(say=say, **fields).ask(say["message"], user("r"), **fields)

    agent.went_as_sent("unfinished_turn")


def test_an_unfinished_turn_keeps_reasoning_that_was_closed(agent):
    cut = sampling("<think>m</think>he", "llo", message=said("hello", "m"), finish_reason="length")

    agent.ask(say=cut).ask(said("hello", "m"), user("r"))

    assert agent.prompt == ids_of("<u>q<a><think>m</think>hello<e><u>r<a>")
    assert agent.note == ("partial", "unfinished_turn")
    assert agent.attributed == [True, True]


def test_an_aborted_turn_goes_as_sent(agent):
    agent.ask(say=thinking() | {"choice": {"finish_reason": "abort"}})

    agent.ask(said("hello", "m"), user("r")).went_as_sent("no_match")


ENDINGS = {
    "finished": thinking(),
    "stop string": sampling("he", "llo", message=said("hello"), stop_reason=":"),
    "length": sampling("<think>m", message=said(None, "m"), finish_reason="length"),
    "no terminator": sampling("he", "llo", message=said("hello")),
    "abort": thinking() | {"choice": {"finish_reason": "abort"}},
    "filtered": sampling("he", "llo", message=said("hello"), finish_reason="content_filter"),
    "ids refused": thinking(),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_late_turn_takes_no_more_work_than_an_early_one(agent, monkeypatch, ending):
    """The first reply is whole, so there is always one to go back to."""
    work = []

    async def rendering(self, method, call, *arguments):
        if arguments:  # Not for a probe.
            work[-1]["jobs"] += 1
            work[-1]["messages"] += len(call.request["messages"]) - arguments[0]
        return await run_job(self, method, call, *arguments)

    def looking_up(database, call, wanted, *known):
        work[-1]["keys"] += len(wanted)
        return find_exchanges(database, call, wanted, *known)

    run_job, find_exchanges = seams.SeamProcess.run, finder.find_exchanges
    monkeypatch.setattr(seams.SeamProcess, "run", rendering)
    monkeypatch.setattr(finder, "find_exchanges", looking_up)
    agent.engine.refuses_ids = lambda request: ending == "ids refused" and "say" in request
    messages = []
    for say in [thinking(), *[ENDINGS[ending]] * 20]:
        work.append(Counter())
        agent.ask(*messages, say=say, base=f"/t/{agent.key}")
        messages += [say["message"], user("r")]

    assert work[-1] == work[keys.REPLIES_SEARCHED + 1]
    assert work[-1]["jobs"] <= work[2]["jobs"] > 0
    assert work[-1]["messages"] <= work[2]["messages"]


def test_a_rollouts_prompts_are_kept_once(start_agent, monkeypatch):
    caches, add = [], finder.GenerationCache.add
    monkeypatch.setattr(
        finder.GenerationCache, "add", lambda *given: caches.append(given[0]) or add(*given)
    )
    agent, messages = start_agent(), []

    for _ in range(10):
        agent.ask(*messages, before=[{"role": "system", "content": "s" * 20_000}])
        messages += [said("hello", "m"), user("r")]

    assert 4 * len(agent.prompt) < caches[0].currsize < 2 * 4 * len(agent.prompt)


def test_two_draws_of_one_answer_are_ambiguous_without_their_reasoning(agent):
    agent.ask(say=thinking("m")).ask(say=thinking("v"))

    agent.ask(said("hello"), user("r")).went_as_sent("ambiguous")
    assert agent.ask(said("hello", "m"), user("r")).prompt == SECOND_PROMPT


def test_the_same_draw_twice_is_no_ambiguity(agent):
    assert agent.ask().ask().ask(said("hello"), user("r")).prompt == SECOND_PROMPT


def test_a_named_rollout_gets_its_own_latest_draw(agent):
    own, other = (f"/t/{agent.key}-{name}" for name in "ab")
    agent.ask(say=thinking("v"), base=own).ask(base=own).ask(say=thinking("w"), base=other)

    assert agent.ask(said("hello"), user("r"), base=own).prompt == SECOND_PROMPT


def test_a_refused_prompt_is_sent_again_as_it_came(agent):
    agent.engine.refuses_ids = lambda request: "say" in request

    agent.ask().ask(said("hello"), user("r")).went_as_sent("refused")

    assert sent_ids(agent.engine.calls[-2]) == SECOND_PROMPT


@pytest.mark.parametrize(
    ("quirk", "value", "reason"),
    [
        ("takes_ids", lambda request: False, "engine_unsupported"),
        ("refuses_ids", lambda request: True, "engine_unsupported"),
        ("opening", "<think>", "template_mismatch"),
    ],
)
def test_an_engine_that_fails_the_probe_gets_no_ids(agent, caplog, quirk, value, reason):
    setattr(agent.engine, quirk, value)

    agent.ask().ask(said("hello"), user("r"))

    assert (sent_ids(agent.engine.calls[-1]), agent.note) == (None, ("as_sent", reason))
    assert [r.levelname for r in caplog.records if "NOT preserved" in r.message] == ["ERROR"]


def test_ids_that_are_ignored_later_are_reported_and_the_served_ones_recorded(start_agent, caplog):
    agent = start_agent()  # A server of its own, since other tests add to the shared one's count.
    agent.ask().ask(said("hello"), user("r"))
    agent.engine.takes_ids = lambda request: False

    agent.ask(said("hello"), user("s"))

    assert text_of(agent.prompt) == "<u>q<a>hello<e><u>s<a>"
    assert agent.note == ("ignored", "ids_ignored")
    assert any(r.levelname == "ERROR" and agent.exchange["id"] in r.message for r in caplog.records)
    assert 'outcome="ignored",reason="ids_ignored"} 1.0' in agent.tape.get("/metrics").text
    agent.ask(said("hello"), user("t")).went_as_sent("engine_unsupported")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fate", ["served", "edited", "ignored", "refused", "failed"])
def test_the_exchange_shows_the_request_that_the_engine_got(agent, monkeypatch, fate, stream):
    engine, reply = agent.engine, said("bye" if fate == "edited" else "hello", "m")
    agent.ask().ask(reply, user("r"))
    engine.takes_ids = lambda request: fate != "ignored"
    engine.refuses_ids = lambda request: fate == "refused"
    if fate == "failed":
        monkeypatch.setattr(engine, "answer", lambda _, reply: reply.send({"error": "no"}, 500))

    agent.ask(reply, user("s"), stream=stream, status=500 if fate == "failed" else 200)

    name, got = agent.exchange["id"], engine.calls[-1]
    assert bool(sent_ids(got)) == (fate != "refused")
    assert agent.tape.api(f"/exchanges/{name}")["upstream_request"] == got
    assert ("kv_transfer_params" in agent.tape.get(f"/ui/exchanges/{name}").text) == bool(
        sent_ids(got)
    )


def test_a_missing_tokenizer_costs_only_a_split(start_agent, tmp_path):
    (tmp_path / "empty").mkdir()
    agent = start_agent(tokenizer=[str(tmp_path / "empty")])

    agent.ask().ask(said("hello"), user("r")).went_as_sent("no_tokenizer")


def test_a_call_does_not_wait_long_for_a_tokenizer(start_agent, monkeypatch):
    monkeypatch.setattr(process, "_PATIENCE_SECONDS", 0)

    start_agent().ask().ask(said("hello"), user("r")).went_as_sent("no_tokenizer")


@contextmanager
def frozen_rendering():
    children = psutil.Process().children()
    workers = [child for child in children if "tokentape.app.worker_process" in child.cmdline()]
    assert workers
    with ExitStack() as frozen:
        for worker in workers:
            worker.suspend()
            frozen.callback(worker.resume)
        yield


@pytest.mark.worker_process
def test_calls_do_not_each_wait_for_a_rendering_that_hangs(agent, monkeypatch):
    agent.ask().ask(said("hello"), user("r"))
    with frozen_rendering():
        monkeypatch.setattr(process, "_PATIENCE_SECONDS", 0.5)
        agent.ask(said("hello"), user("s")).went_as_sent("no_tokenizer")
        monkeypatch.setattr(process, "_PATIENCE_SECONDS", HOUR)
        monkeypatch.setattr(process, "time", Mock(monotonic=lambda: time.monotonic() + HOUR))

        agent.ask(said("hello"), user("t")).went_as_sent("no_tokenizer")


def test_no_call_waits_for_a_probe_that_is_repeated(agent, monkeypatch):
    agent.engine.takes_ids = lambda request: False
    agent.ask().ask(said("hello"), user("r"))
    answering = threading.Event()
    agent.engine.takes_ids = lambda request: "say" in request or answering.wait()
    monkeypatch.setattr(probes, "_RETRY_SECONDS", 0)

    try:
        agent.ask(said("hello"), user("r")).went_as_sent("engine_unsupported")
    finally:
        answering.set()

    wait_until(lambda: agent.ask(said("hello"), user("r")).note == ("preserved", None))


def test_a_probe_that_one_caller_spoiled_costs_the_next_nothing(agent, monkeypatch):
    def turn_probes_away(seen, reply):
        answer(seen, reply) if "say" in seen.json else reply.send({"error": "who?"}, 401)

    answer = agent.engine.answer
    monkeypatch.setattr(agent.engine, "answer", turn_probes_away)
    agent.ask().ask(said("hello"), user("r")).went_as_sent("probe_failed")
    agent.engine.answer = answer

    assert agent.ask(said("hello"), user("r")).prompt == SECOND_PROMPT


@pytest.mark.worker_process
def test_a_stream_goes_on_while_another_call_waits_for_its_rendering(agent):
    agent.ask().ask(said("hello"), user("r"))
    with ThreadPoolExecutor(1) as pool, frozen_rendering():
        waiting = pool.submit(agent.ask, said("hello"), user("s"))

        other = Agent(agent.engine, agent.tape).ask(stream=True)

        assert (other.response.text.endswith("[DONE]\n\n"), waiting.done()) == (True, False)
    assert waiting.result().note == ("preserved", None)


def unavailable(*_):
    raise StoreUnavailableError("down")


def test_what_memory_lacks_comes_from_the_store(start_agent, db_url, monkeypatch):
    agent = start_agent(db=db_url, history_cache_mb=0)
    second = said("hello"), user("r")

    assert agent.ask().ask(*second).prompt == SECOND_PROMPT
    agent.ask(*second, key="a stranger's").went_as_sent("no_match")
    agent.ask(*second, base="/t/another-rollout").went_as_sent("no_match")

    agent.ask(say=thinking("v"))
    rival = agent.response.headers["x-trajectory-id"]
    agent.ask(*second).went_as_sent("ambiguous")
    assert "<think>v" in text_of(agent.ask(*second, base=f"/t/{rival}").prompt)

    for trajectory in agent.tape.trajectories():
        agent.tape.delete(f"/api/v1/trajectories/{trajectory['id']}").raise_for_status()
    agent.ask(*second).went_as_sent("no_match")

    monkeypatch.setattr("tokentape.preserve.finder.find_exchanges", unavailable)
    agent.ask().ask(*second).went_as_sent("store_unavailable")


@pytest.mark.parametrize("own_folder", [False, True])
def test_a_generation_in_memory_does_not_pass_for_one_made_elsewhere(
    start_agent, postgres, tmp_path, monkeypatch, own_folder
):
    monkeypatch.setattr(finder, "_RIVALS_SECONDS", 60)
    database, folders = postgres.new_database(), "ab" if own_folder else "aa"
    agent, other = (start_agent(db=database, data_dir=tmp_path / name) for name in folders)
    here, second = agent.tape, (said("hello"), user("r"))
    assert agent.ask().ask(*second).prompt == SECOND_PROMPT

    agent.tape = other.tape
    agent.ask(say=thinking("v"))
    agent.tape = here

    agent.ask(*second).went_as_sent("ambiguous")

    with monkeypatch.context() as outage:
        outage.setattr("tokentape.preserve.finder.find_exchanges", unavailable)
        assert agent.ask(*second).prompt == SECOND_PROMPT

    alike = sampling("<think>m</think>bye<e>", message=said("bye", "m"))
    agent.tape = other.tape
    agent.ask(say=alike)
    agent.tape = here
    assert agent.ask(alike["message"], user("r")).note == ("preserved", None)


@pytest.mark.parametrize("from_store", [False, True])
def test_a_name_in_two_runs_goes_on_from_its_own_runs_reply(agent, monkeypatch, from_store):
    if from_store:
        monkeypatch.setattr(finder.GenerationCache, "add", lambda *_: None)
    reasoning = {f"/r/s1/t/{agent.key}": "m", f"/r/s2/t/{agent.key}": "x"}
    for base, thought in reasoning.items():
        agent.ask(say=thinking(thought), base=base)

    for base, thought in reasoning.items():
        agent.ask(said("hello"), user("r"), base=base)

        assert text_of(agent.prompt) == f"<u>q<a><think>{thought}</think>hello<e><u>r<a>"


def test_replicas_that_take_turns_make_one_record(start_agent, postgres, tmp_path):
    database = postgres.new_database()
    agent, other = (start_agent(db=database, data_dir=tmp_path / name) for name in "ab")
    messages = []

    for turn, tape in enumerate([agent.tape, other.tape] * 3):
        agent.tape = tape
        agent.ask(*messages, say=thinking(f"m{turn}"))
        messages += [said("hello"), user(f"r{turn}")]

    (record,) = agent.tape.records(agent.response)
    assert (len(record["generations"]), record["content_attribution_complete"]) == (6, True)


@pytest.mark.parametrize(
    "body", [b"[]", b"{", {"messages": "q"}, {"messages": [1]}, {"messages": [user(7), said(7)]}]
)
def test_a_malformed_request_is_the_engines_to_refuse(agent, monkeypatch, body):
    monkeypatch.setattr(agent.engine, "answer", lambda _, reply: reply.send({"error": "no"}, 400))
    content = body if isinstance(body, bytes) else json.dumps(body)

    agent.response = agent.tape.post("/v1/chat/completions", content=content)

    assert (agent.response.status_code, agent.response.json()) == (400, {"error": "no"})
    assert agent.note in [("as_sent", "unsupported_request"), ("as_sent", "no_match")]


def test_restoring_calls_needs_the_mode(tmp_path):
    options = ["--upstream=http://127.0.0.1:9", "--data-dir", tmp_path, "--restore-tool-calls"]

    refused = run("serve", *options)

    assert refused.returncode
    assert "--restore-tool-calls needs --preserve-history" in refused.stderr
