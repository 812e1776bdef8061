"""Grouping the calls of agents that do not send a reply back as it came."""

import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import toy
from tests.support.servers import Tape, in_thread
from tests.support.toy import tool_call, user
from tokentape.capture_store.ingest.recorder import Recorder

STOP = ["Observation:", "Calling tools:", "</code>"]
TOOLS = [{"type": "function", "function": {"name": "look"}}]


def assistant(text):
    return {"role": "assistant", "content": text}


class CodeAgent:
    """Sends what smolagents' agent of this name does."""

    def __init__(self):
        self.messages, self.fields, self.responses = [user("Go")], {"stop": STOP}, []

    def step(self, tape, text, observation="1"):
        response = tape.chat(self.messages, say=self.reply(text), **self.fields)
        self.responses.append(response)
        sent = self.rewritten(response.json()["choices"][0]["message"])
        self.messages += [assistant(sent), user(f"Observation:\n{observation}")]

    def reply(self, text):
        return {"content": f"\n\n<code>\n{text}\n"}

    def rewritten(self, reply):
        call = tool_call(f"call_{len(self.responses)}", reply["content"], "python_interpreter")
        return f"{reply['content'].lstrip()}</code>\nCalling tools:\n{[call]}"


class ToolCallingAgent(CodeAgent):
    def __init__(self):
        super().__init__()
        self.fields = {"stop": STOP[:2], "tools": TOOLS}

    def reply(self, text):
        ids = [f"chatcmpl-tool-7{uuid.uuid4().hex[:15]}" for _ in "12"]
        return {"content": "", "tool_calls": [tool_call(n, f'{{"at": "{text}"}}') for n in ids]}

    def rewritten(self, reply):
        return f"\nCalling tools:\n{sorted(reply['tool_calls'], key=lambda call: call['id'])}"


@pytest.fixture(autouse=True)
def _obedient(upstream):
    upstream.answer = toy.answering(lambda request: request.get("say", {"content": "OK."}))


def call_counts(tape):
    return [trajectory["exchange_count"] for trajectory in tape.trajectories()]


def assert_whole_and_apart(tape, agents):
    """Equal first replies, with no ids in them, may head any of the rollouts."""
    found = [[e["response_id"] for e in tape.exchanges(t)] for t in tape.trajectories()]
    made = [[response.json()["id"] for response in agent.responses] for agent in agents]
    start = int(len({agent.messages[1]["content"] for agent in agents}) < len(agents))
    assert sorted(ids[start:] for ids in found) == sorted(ids[start:] for ids in made)
    for agent, ids in zip(agents, made, strict=True):
        assert [e["response_id"] for e in tape.exchanges(agent.responses[-1])][1:] == ids[1:]


REPLIES = {
    "equal": lambda _: "x = 1",
    "prefixes": lambda number: "x = 1" + "1" * number,
    "differing late": lambda number: "x" * 3000 + str(number),
}
each_agent = pytest.mark.parametrize("kind", [CodeAgent, ToolCallingAgent])
each_group = pytest.mark.parametrize("replies", REPLIES)


@each_agent
@each_group
def test_concurrent_rollouts_are_whole_and_apart(tape, kind, replies):
    agents, together = [kind() for _ in range(6)], threading.Barrier(6, timeout=60)

    def rollout(number):
        with Tape(tape.url) as own_connection:
            for _ in range(4):
                together.wait()
                agents[number].step(own_connection, REPLIES[replies](number), observation=number)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(rollout, range(6)))

    assert_whole_and_apart(tape, agents)


@each_agent
@each_group
def test_rollouts_are_whole_and_apart_in_whatever_order_two_replicas_store_them(
    upstream, start_tape, db_url, tmp_path, monkeypatch, kind, replies
):
    tapes = [start_tape(upstream=upstream.url, db=db_url, data_dir=tmp_path / n) for n in "12"]
    agents, late, record, rng = [kind() for _ in range(4)], [], Recorder.record, random.Random(1)
    with monkeypatch.context() as slow_journal:
        slow_journal.setattr(Recorder, "record", lambda *call: not late.append(call))
        for _ in range(3):
            for number, agent in enumerate(agents):
                agent.step(rng.choice(tapes), REPLIES[replies](number), observation=number)
    for call in rng.sample(late, len(late)):
        record(*call)
        tapes[0].trajectories()

    assert_whole_and_apart(tapes[0], agents)


@each_agent
def test_rollouts_are_whole_and_apart_across_a_restart(upstream, tmp_path, kind):
    agents = [kind() for _ in range(3)]
    for _ in range(2):
        with in_thread(inline=True, upstream=upstream.url, data_dir=tmp_path) as tape:
            for number, agent in enumerate(agents):
                agent.step(tape, REPLIES["prefixes"](number))

            assert_whole_and_apart(tape, agents)


def test_a_second_branch_of_equal_rollouts_joins_neither(tape):
    agents = [CodeAgent(), CodeAgent()]
    for _ in range(2):
        for agent in agents:
            agent.step(tape, "x = 1")

    tape.chat(agents[0].messages[:3], stop=STOP)

    assert call_counts(tape) == [2, 2, 1]


def test_a_failed_step_is_joined_by_the_step_before_it(tape):
    agent = ToolCallingAgent()
    for _ in range(2):
        agent.step(tape, "a")
    agent.messages[-2:] = [assistant(""), user("Error")]
    agent.step(tape, "b")

    assert_whole_and_apart(tape, [agent])


@pytest.mark.parametrize(
    ("other_reply", "sent", "fields"),
    [
        pytest.param({"content": "Look"}, "Look up [done]", {"stop": STOP}, id="any suffix"),
        pytest.param({"content": ""}, "Calling tools:\n[]", {"stop": STOP}, id="only a suffix"),
        pytest.param({"content": "", "reasoning": "Hm"}, "", {"tools": TOOLS}, id="dropped call"),
        pytest.param(
            {"content": "Look."},
            "Look.\nCalling tools:\n[{'id': 'call_0'}]",
            {"stop": STOP, "tools": TOOLS},
            id="text of a reply that had a call",
        ),
        pytest.param(
            {"tool_calls": [tool_call("tool_call_0")]},
            str([tool_call("tool_call_0")]),
            {"tools": TOOLS},
            id="numbered id",
        ),
    ],
)
def test_what_another_rollout_could_have_said_joins_nothing(tape, other_reply, sent, fields):
    tape.chat([user("Go")], say=other_reply, **fields)
    tape.chat([user("Go"), assistant(sent), user("On")], **fields)

    assert call_counts(tape) == [1, 1]


def test_a_quoted_id_that_two_rollouts_were_given_joins_neither(tape):
    call = tool_call("call_9fK2mQ7xL")
    for _ in range(2):
        tape.chat([user("Go")], say={"tool_calls": [call]})
    tape.chat([user("Go"), assistant(str([call])), user("On")])

    assert call_counts(tape) == [1, 1, 1]


def test_rollouts_that_show_a_call_as_a_worked_example_stay_apart_from_it(tape):
    call = tool_call("call_9fK2mQ7xL")
    tape.chat([user("Go")], say={"tool_calls": [call]})
    for task in "AB":
        tape.chat([user("An example"), assistant(f"Calling tools:\n{[call]}"), user(task)])

    assert call_counts(tape) == [1, 1, 1]


@pytest.mark.parametrize("quoted", [0, 1])
def test_quoting_either_of_two_calls_joins_their_reply(tape, quoted):
    calls = [tool_call("call_9fK2mQ7xL"), tool_call("call_1aB2cD3eF")]
    tape.chat([user("Go")], say={"tool_calls": calls})
    tape.chat([user("Go"), assistant(str(calls[quoted])), user("On")])

    assert call_counts(tape) == [2]


def test_a_judge_that_quotes_a_call_stays_out_of_the_rollout(tape):
    call = tool_call("call_9fK2mQ7xL")
    verdict = assistant(f"This was wrong: {call}")
    tape.chat([user("Go")], say={"tool_calls": [call]})
    tape.chat([user(f"Judge {call}")], say=verdict)
    tape.chat([user(f"Judge {call}"), verdict, user("Sure?")])

    assert call_counts(tape) == [1, 2]


@pytest.mark.parametrize("stop", ["</code>", ["", None, 3, ["x"], "</code>"]])
def test_a_stop_sequence_is_found_however_it_is_given(tape, stop):
    agent = CodeAgent()
    agent.fields = {"stop": stop}
    for _ in range(2):
        agent.step(tape, "x = 1")

    assert call_counts(tape) == [2]


def test_a_reply_with_deeply_nested_arguments_is_stored_and_shown(tape):
    nested = tool_call("call_0", "[" * 600 + "]" * 600)

    tape.chat([user("Go")], say={"tool_calls": [nested]})

    assert [(t["exchange_count"], t["has_gap"]) for t in tape.trajectories()] == [(1, False)]
    assert tape.get(f"/ui/trajectories/{tape.trajectories()[0]['id']}").status_code == 200


@pytest.mark.parametrize(
    "part",
    [
        "proxy.grouping.sessions.Clients.recognize",
        "proxy.call.Call.for_grouping",
        "proxy.grouping.grouper.ChatKeys",
        "proxy.grouping.grouper.choose_parent",
        "proxy.grouping.keys.ChatKeys.reply_keys",
        "proxy.admission.previous.Responses.remember",
        "capture_store.ingest.linking.choose_parent",
    ],
)
def test_no_fault_in_grouping_costs_a_call(tape_on_each_db, monkeypatch, caplog, part):
    def fail(*_):
        raise RuntimeError("a fault in grouping")

    monkeypatch.setattr(f"tokentape.{part}", fail)
    tape = tape_on_each_db

    replies = [tape.chat([user("Go")]), tape.chat([user("Go"), assistant("OK."), user("On")])]

    assert [reply.status_code for reply in replies] == [200, 200]
    found = tape.trajectories()
    assert not any(trajectory["has_gap"] for trajectory in found)
    assert sum(len(r["generations"]) for t in found for r in tape.records(t)) == 2
    assert "a fault in grouping" in caplog.text


def test_a_resent_call_that_drew_the_same_reply_gives_one_row(tape):
    for messages in ([user("Go")], [user("Go")], [user("Go"), assistant("OK."), user("On")]):
        tape.chat(messages, "/t/a")

    page = tape.api("/records", format="verl")

    assert (len(page["data"]), page["left_out"]) == (1, {"replaced_retry": 1})


def test_calls_whose_earlier_prompt_was_rewritten_stay_apart_and_are_reported(tape_on_each_db):
    """aider and DSPy end each prompt with a reminder, which they remove on the next turn."""
    tape = tape_on_each_db

    def rollout(base):
        tape.chat([user("Go. Reminder")], base)
        tape.chat([user("Go."), assistant("OK."), user("On. Reminder")], base)

    def told(**filters):
        stats = tape.api("/stats", **filters)
        page = tape.get("/ui/", params=filters).text
        assert ("/t/NAME" in page) == ("/t/NAME" in (stats["grouping_advice"] or ""))
        return stats["trajectories_single_call"], stats["grouping_advice"] is not None

    rollout("/r/apart")
    rollout("/r/named/t/a")
    tape.chat([user("Go")], "/r/named/t/b")
    tape.chat([user("Go")], "/r/first")
    tape.chat([user("Go")], "/r/joined")
    tape.chat([user("Go"), assistant("OK."), user("On")], "/r/joined")

    assert told(run="apart") == (2, True)
    assert told(run="named") == told(run="joined") == (0, False)
    assert told(run="first") == (1, False)
    assert told() == (3, True)
    for number in range(6):
        tape.chat([user("Go")], f"/t/{number}")
    assert told() == (3, False)
