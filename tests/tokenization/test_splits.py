import pytest

from tests.support.draws import A, B, draw
from tests.support.toy import tool_call, user
from tests.support.toy_tokenizer import a, b, chat_model
from tokentape.model.exchange import Protocol
from tokentape.tokenization.records import build_records
from tokentape.tokenization.templates.catalog import Tokenizers

RESPELLED = [1, 10, 3, 20, 29, 2, 1, 11, 3]
EARLY = [1, 13, 3, 20, 21, 2, 1, 11, 3]
SYSTEM = {"role": "system", "content": "It is noon."}
HI = {"role": "assistant", "content": "Hi"}
THOUGHT = HI | {"reasoning": "Hm"}
CALL = {"role": "assistant", "tool_calls": [tool_call("a", '{"x":1}')]}
RESPACED = {"role": "assistant", "tool_calls": [tool_call("a", '{"x": 1}')]}


def split(prompt, messages, reply=HI, generation=None, **request):
    first = draw(*A, request={"messages": [user("Q")]}, reply=reply, generation=generation)
    records = build_records(
        [first, draw(prompt, [22, 2], request={"messages": messages} | request)]
    )
    reason = records[1].split_reason
    assert reason.record_id == records[0].id
    return reason.kind, reason.token


@pytest.mark.parametrize(
    ("prompt", "reply", "echo", "expected"),
    [
        (RESPELLED, HI, HI, ("reply_retokenized", 4)),
        (RESPELLED, HI, HI | {"refusal": None, "tool_calls": []}, ("reply_retokenized", 4)),
        (RESPELLED, THOUGHT, THOUGHT, ("reply_retokenized", 4)),
        (RESPELLED, THOUGHT, HI, ("reasoning_dropped", 4)),
        ([1, 10, 3, 21, 2, 1, 11, 3], THOUGHT, THOUGHT, ("reasoning_dropped", 3)),
        (RESPELLED, HI | {"content": "<think>Hm</think>Hi"}, HI, ("reasoning_dropped", 4)),
        (RESPELLED, CALL, RESPACED, ("arguments_rewritten", 4)),
        (RESPELLED, HI, HI | {"content": "Bye"}, ("reply_edited", 4)),
        (EARLY, HI, HI, ("prompt_rerendered", 1)),
    ],
)
def test_the_way_a_reply_came_back_names_the_cause(prompt, reply, echo, expected):
    assert split(prompt, [user("Q"), echo, user("R")], reply) == expected


@pytest.mark.parametrize(
    ("messages", "fields", "kind"),
    [
        ([user("Q"), HI, user("R")], {"tools": [{"type": "function"}]}, "tools_changed"),
        ([SYSTEM, user("Q"), HI, user("R")], {}, "system_changed"),
        ([user("Q"), HI, user("R")], {"chat_template_kwargs": {"a": 1}}, "template_changed"),
        ([user("Summary"), HI, user("R")], {}, "context_edited"),
        ([SYSTEM, user("Another task")], {}, "new_conversation"),
    ],
)
def test_a_change_before_the_reply_names_the_cause(messages, fields, kind):
    assert split(EARLY, messages, **fields) == (kind, 1)


def test_a_stop_string_is_named():
    messages = [user("Q"), HI, user("R")]

    assert split(RESPELLED, messages, generation={"stop_reason": "\n"}) == ("stop_string", 4)


@pytest.mark.parametrize(
    ("exchanges", "expected"),
    [
        ([draw(*A), draw(A[0], [20, 24, 2])], ("retry", 4)),
        ([draw(*A, [20, 24, 2])], ("choice", 4)),
        ([draw(*A), draw(*B, model="judge")], ("model_changed", 0)),
    ],
)
def test_siblings_are_named(exchanges, expected):
    reason = build_records(exchanges)[1].split_reason

    assert (reason.kind, reason.token) == expected


def test_a_branch_parts_from_its_sibling():
    def turn(prompt, question):
        return draw(prompt, [22, 2], request={"messages": [user("Q"), HI, user(question)]})

    records = build_records([draw(*A), turn(B[0], "R"), turn([*B[0][:-2], 12, 3], "S")])

    assert (records[1].split_reason.kind, records[1].split_reason.token) == ("branch", 7)


def test_two_branches_that_both_drop_reasoning_are_told_apart():
    def turn(word, question):
        request = {"messages": [user("Q"), HI, user(question)]}
        return draw([*B[0][:-2], word, 3], [22, 2], request=request)

    first = draw(A[0], [7, 30, 8, *A[1]], request={"messages": [user("Q")]}, reply=THOUGHT)

    records = build_records([first, turn(11, "R"), turn(12, "S")])

    assert [r.split_reason.kind for r in records[1:]] == ["reasoning_dropped", "branch"]


def test_the_cause_is_found_against_the_attempt_that_the_agent_went_on_from():
    asked = {"messages": [user("Q")]}
    used = draw(A[0], [7, 30, 8, *A[1]], request=asked, reply=THOUGHT)
    unused = draw(A[0], [7, 30, 8, 23, 2], request=asked, reply=THOUGHT | {"content": "Bye"})
    following = draw(*B, request={"messages": [user("Q"), HI, user("R")]})

    assert build_records([used, unused, following])[2].split_reason.kind == "reasoning_dropped"


@pytest.mark.parametrize(
    ("rest", "kind"), [([12, 3], "branch"), ([12, 3, 22, 2, 1, 13, 3], "context_edited")]
)
def test_a_raw_prompt_that_keeps_later_replies_was_edited(rest, kind):
    calls = [A, B, ([*B[0][:-2], *rest], [23, 2])]

    records = build_records([draw(*call, protocol=Protocol.COMPLETIONS) for call in calls])

    assert records[1].split_reason.kind == kind


def test_ids_that_follow_a_call_without_any_say_so():
    unproved = a(generation={"prompt_token_ids": None, "token_ids": None})

    records = build_records([unproved, b()], Tokenizers(chat_model()))

    assert records[1].split_reason.kind == "token_ids_missing"
