"""What Codex, opencode and the OpenAI Agents SDK really sent, on Responses and on Chat."""

import pytest

from tests.support import toy
from tests.support.client_requests import send, sent_by, served
from tests.support.responses import checked_events

ARGUMENTS = '{"description": "caf\\u00e9",  "command":"echo hi", "timeout": 5000.0 }'


def numbers(first, last):
    return list(range(first, last + 1))


def stored(tape, ids):
    """Return the exchanges by the number of their request, and the numbers of each trajectory."""
    exchanges = {number: tape.api(f"/exchanges/{ids[number]}") for number in ids}
    groups = {}
    for number, exchange in exchanges.items():
        assert exchange["generations"][0]["evidence_problem"] is None
        groups.setdefault(exchange["trajectory_id"], []).append(number)
    return exchanges, list(groups.values())


@pytest.mark.parametrize(
    ("client", "sessions", "sub_agents", "purposes"),
    [
        (
            "codex",
            [numbers(1, 9), numbers(10, 12), [13, 14], numbers(15, 23), [25], numbers(27, 29)],
            [7, 8, 21, 22],
            {11: "compaction"},
        ),
        (
            "opencode",
            [numbers(1, 9), numbers(15, 19), [20, 21], numbers(22, 24), numbers(25, 30)],
            [7, 8],
            {1: "title", 15: "title", 29: "compaction"},
        ),
    ],
)
def test_each_session_is_one_trajectory(tape, client, sessions, sub_agents, purposes):
    ids = {n: served(tape, sent_by(client, n)) for session in sessions for n in session}

    exchanges, groups = stored(tape, ids)

    assert groups == sessions
    assert [n for n, exchange in exchanges.items() if exchange["thread"]] == sub_agents
    assert {n: e["purpose"] for n, e in exchanges.items() if e["purpose"]} == purposes


def test_codexs_built_in_provider_is_refused_a_websocket_and_gets_one_compaction_item(tape):
    websocket, compaction = (send(tape, sent_by("codex", number)) for number in (24, 26))

    events = checked_events(compaction.content)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert (websocket.status_code, events[-1]["type"]) == (426, "response.completed")
    assert [item["type"] for item in done] == ["compaction"]


def mock_reply(n, call_count, text):
    """The recording mock's reply to its call n."""
    calls = [toy.tool_call(f"call_mock{n}_{k}", ARGUMENTS, "run") for k in range(call_count)]
    content = f"\n\n{text} {n}. \n" if text else None
    return {"reasoning": f"\nThinking {n}. \n", "content": content, "tool_calls": calls}


STEPS = [(1, "Working"), (2, None), (0, "Answer"), (0, "Answer")]
WITH_AGENT_AS_TOOL = [*STEPS, (1, None), (1, None), (0, "Answer"), (0, "Answer")]


@pytest.mark.parametrize(
    ("first", "first_call", "steps", "expected"),
    [
        (1, 1, WITH_AGENT_AS_TOOL, [[1, 2, 3, 4, 5, 8], [6, 7]]),
        (9, 1, WITH_AGENT_AS_TOOL, [[9, 10, 11, 12, 13, 16], [14, 15]]),
        (17, 5, STEPS, [numbers(17, 20)]),
        (21, 5, STEPS, [numbers(21, 24)]),
        (25, 1, [(1, None), (1, None), (0, "Answer")], [[25], [26, 27]]),
    ],
)
def test_the_agents_sdk_sends_no_id_and_is_grouped_by_the_replies_it_holds(
    tape, upstream, first, first_call, steps, expected
):
    replies = (mock_reply(first_call + n, *step) for n, step in enumerate(steps))
    upstream.answer = toy.answering(lambda _: next(replies))
    ids = {}
    for number in range(first, first + len(steps)):
        request = sent_by("openai-agents", number)
        if "previous_response_id" in request["body"]:
            request["body"]["previous_response_id"] = ids[number - 1]
        ids[number] = served(tape, request)

    assert stored(tape, ids)[1] == expected
