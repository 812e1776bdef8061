"""Tool loops whose agents edit what they send again: split reasons, advice, sources and pages.

Each runs on the toy engine, and in `make test-live` on the real ones.
"""

import copy
import json
import re
from contextlib import ExitStack

import pytest

from tests.support import toy_tokenizer
from tests.support.conversations import system
from tests.support.lab import WEATHER, engine_url, lab
from tests.support.toy import tool_call, user
from tests.support.toy_engine import ToyEngine
from tokentape import Record, TokenFlag

CITIES = ("Paris", "Oslo", "Rome", "Bern")
PRESERVE, RESTORE = "--preserve-history", "--restore-tool-calls"


def thought(city):
    return f"I should look up {city} now."


def function(city):
    return {"name": "get_weather", "arguments": {"city": city}}


class Loop:
    """Asks for the weather in each city. `edit` changes a copy of the messages before each call."""

    def __init__(self, tape, is_toy):
        self.tape, self._is_toy = tape, is_toy

    def run(self, edit, **fields):
        messages = [system("It is 9:00."), user(f"Weather? {self._script()}")]
        for city in CITIES:
            edit(sent := copy.deepcopy(messages))
            request = {"tools": [WEATHER], "model": "tiny-qwen3"} | self._say(city) | fields
            reply = self.tape.chat(sent, "/t/loop", **request).json()["choices"][0]["message"]
            (call,) = reply["tool_calls"]
            reasoning = reply.get("reasoning") or reply["reasoning_content"]
            messages += [
                {"role": "assistant", "reasoning_content": reasoning, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": call["id"], "content": f"Sunny in {city}"},
            ]
        self.records = self.tape.records("loop")
        self.calls = [exchange["id"] for exchange in self.tape.exchanges("loop")]
        assert all(record["content_attribution_complete"] for record in self.records)
        return self

    @property
    def splits(self):
        """Each kind, with the options that its advice names."""
        reasons = (record["split_reason"] for record in self.records[1:])
        return {(r["kind"], *re.findall(r"--[a-z-]+", r["advice"])) for r in reasons}

    def parts(self, kind):
        """For each span of the last record: its call's number, and whether it is output."""
        record = self.records[-1]
        return [
            (self.calls.index(span["exchange_id"]), bool(flags[-1] & TokenFlag.OUTPUT))
            for span in record["spans"]
            if span["kind"] == kind and (flags := record["flags"][span["start"] : span["end"]])
        ]

    def page(self, path="/trajectories/loop"):
        return self.tape.get(f"/ui{path}").raise_for_status().text

    def _script(self):
        turns = [[f"<think>\n{thought(c)}\n</think>\n\n", function(c)] for c in CITIES]
        return "" if self._is_toy else lab("say", json.dumps(turns))

    def _say(self, city):
        arguments = json.dumps({"city": city})
        call = tool_call(f"call_0000000{CITIES.index(city)}1", arguments, "get_weather")
        pieces = [f"<think>{thought(city)}</think>get_weather{arguments}<e>"]
        message = {"reasoning": thought(city), "tool_calls": [call]}
        return {"say": {"pieces": pieces, "message": message}} if self._is_toy else {}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return toy_tokenizer.save(tmp_path_factory.mktemp("toy"))


@pytest.fixture(
    params=["toy", *(pytest.param(name, marks=pytest.mark.live) for name in ("vllm", "sglang"))]
)
def start(request, start_tape, tokenizer, tmp_path):
    with ExitStack() as stack:
        if is_toy := request.param == "toy":
            settings = stack.enter_context(ToyEngine(tokenizer)).settings
        else:
            settings = {"upstream": engine_url(request.param)}

        def started(*flags):
            options = {
                "preserve_history": PRESERVE in flags,
                "restore_tool_calls": RESTORE in flags,
            }
            folder = tmp_path / f"data{len(flags)}"
            return Loop(start_tape(**settings | options, data_dir=folder), is_toy)

        yield started


def replies(messages):
    return [message for message in messages if message["role"] == "assistant"]


def clear_old_results(messages):
    for message in [message for message in messages if message["role"] == "tool"][1:-1]:
        message["content"] = "[cleared]"


def shorten_old_reasoning(messages):
    for reply in replies(messages)[:-1]:
        reply["reasoning_content"] = "Looked."


def shorten_all_reasoning(messages):
    for reply in replies(messages):
        reply["reasoning_content"] = "Looked."


def drop_reasoning(messages):
    for reply in replies(messages):
        del reply["reasoning_content"]


def add_a_default(messages):
    for reply in replies(messages):
        called = reply["tool_calls"][0]["function"]
        called["arguments"] = json.dumps(json.loads(called["arguments"]) | {"unit": "C"})


def add_a_default_under_new_ids(messages):
    add_a_default(messages)
    for number, reply in enumerate(replies(messages)):
        reply["tool_calls"][0]["id"] = messages[3 + 2 * number]["tool_call_id"] = f"c{number}"


def tell_the_time(messages):
    messages[0]["content"] = f"It is 9:0{len(messages) // 4}."


@pytest.mark.parametrize("flags", [(), (PRESERVE, RESTORE)], ids=["plain", "preserved"])
def test_clearing_old_results_is_an_edit_of_the_context(start, flags):
    loop = start(*flags).run(clear_old_results)

    assert loop.splits == {("context_edited",)}
    assert loop.parts("tool_result") == [(1, False), (3, False), (3, False)]
    assert loop.parts("tool_call") == [(0, True), (1, True), (2, True), (3, True)]
    page = loop.page()
    assert "not sampled here" not in page
    assert page.count("sampled under an earlier context") == 1
    assert all(f"call {number} JSON" in page for number in (1, 2, 3, 4))
    assert "Earlier context" in page


@pytest.mark.parametrize("flags", [(), (PRESERVE, RESTORE)], ids=["plain", "preserved"])
@pytest.mark.parametrize(
    ("edit", "reasoning"),
    [
        (shorten_all_reasoning, [(1, False), (2, False), (3, False), (3, True)]),
        (shorten_old_reasoning, [(2, False), (3, False), (2, True), (3, True)]),
    ],
)
def test_reasoning_that_the_agent_wrote_is_an_edit_and_no_output(start, edit, reasoning, flags):
    loop = start(*flags).run(edit)

    assert loop.splits == {("reply_edited",)}
    assert loop.parts("reasoning") == reasoning
    assert loop.parts("tool_call") == [(0, True), (1, True), (2, True), (3, True)]
    page = loop.page()
    edits = sum(not is_output for _, is_output in reasoning)
    assert page.count("as the agent changed it") == page.count("Looked.") == edits


def test_a_changed_system_text_comes_from_the_call_that_first_held_it(start):
    loop = start().run(tell_the_time)

    assert loop.splits == {("system_changed",)}
    assert (loop.parts("system"), loop.parts("user")) == ([(3, False)], [(0, False)])
    assert loop.parts("tool_result") == [(1, False), (2, False), (3, False)]
    assert "not sampled here" not in loop.page()


def test_advice_names_each_option_until_the_loop_is_one_record(start):
    plain, preserved, restored = (
        start(*flags).run(add_a_default) for flags in ((), (PRESERVE,), (PRESERVE, RESTORE))
    )

    assert plain.splits == {("arguments_rewritten", PRESERVE, RESTORE)}
    assert preserved.splits == {("arguments_rewritten", RESTORE)}
    assert len(restored.records) == 1
    for row in plain.records + preserved.records:
        assert Record.from_json(row).to_json()["split_reason"] == row["split_reason"]
    assert RESTORE in preserved.page("/")
    assert PRESERVE not in preserved.page("/")
    # The pages show what the model read.
    assert plain.page().count("as the agent changed it") == plain.page().count("unit") == 3
    assert "unit" not in restored.page()
    assert plain.parts("tool_call") == [(1, False), (2, False), (3, False), (3, True)]


@pytest.mark.parametrize("fields", [{}, {"parallel_tool_calls": False}])
def test_dropped_reasoning_is_shown_and_preserving_mends_it(start, fields):
    plain, preserved = (start(*flags).run(drop_reasoning, **fields) for flags in ((), (PRESERVE,)))

    assert plain.splits == {("reasoning_dropped", PRESERVE)}
    assert plain.page().count("sent back without its reasoning") == 3
    assert len(preserved.records) == 1
    assert "sent back without" not in preserved.page()


@pytest.mark.parametrize(
    ("edit", "fields", "kind"),
    [
        (add_a_default_under_new_ids, {}, "arguments_rewritten"),
        (add_a_default, {"parallel_tool_calls": False}, "arguments_rewritten"),
        (drop_reasoning, {"chat_template_kwargs": {"drop_thinking": True}}, "reasoning_dropped"),
    ],
)
def test_advice_names_no_option_that_would_not_help(start, edit, fields, kind):
    plain, both = (start(*flags).run(edit, **fields) for flags in ((), (PRESERVE, RESTORE)))

    assert plain.splits == {(kind,)}
    assert len(both.records) == len(plain.records)
    assert all(len(split) == 1 for split in both.splits)
