import json
from datetime import UTC, datetime

import numpy as np
import pytest

from tests.support.draws import A, B, draw, trained_ids
from tests.support.pictures import image_part, png
from tests.support.toy import user
from tests.support.toy_tokenizer import TEMPLATE, a, b, backend, chat, chat_model, prompt_ids
from tokentape import TokenFlag
from tokentape.model.exchange import Protocol, Status
from tokentape.model.jsonio import Document
from tokentape.tokenization.failures import ADVICE, AttributionFailure
from tokentape.tokenization.records import build_records
from tokentape.tokenization.templates.catalog import Tokenizers

E, S, ASSISTANT, X, OUTPUT, C = (flag.value for flag in TokenFlag)
EA, EAO = E | ASSISTANT, E | ASSISTANT | OUTPUT


def build(*exchanges, template=TEMPLATE, **options):
    return build_records(exchanges, Tokenizers(chat_model(template), **options))


def content(record):
    return (record.flags & C).astype(bool).astype(int).tolist()


def other_flags(record):
    return (record.flags & (C - 1)).tolist()


def ids(text):
    return backend().encode(text).ids


def test_two_turns_are_one_attributed_record():
    first, second = a(), b()

    (record,) = build(first, second)

    assert other_flags(record) == [1, 1, 1, 23, 23, 31, 1, 1, 1, 23, 31]
    assert content(record) == [0, 1, 0, 1, 1, 1, 0, 1, 0, 1, 1]
    assert (record.content_attribution_complete, record.attribution_failure) == (True, None)
    assert [(s.start, s.end, s.kind, s.exchange_id, s.message_index) for s in record.spans] == [
        (0, 1, "scaffold", None, None),
        (1, 2, "user", first.id, 0),
        (2, 3, "scaffold", None, None),
        (3, 6, "text", first.id, 1),
        (6, 7, "scaffold", None, None),
        (7, 8, "user", second.id, 2),
        (8, 9, "scaffold", None, None),
        (9, 11, "text", second.id, 3),
    ]


def test_an_answer_that_the_caller_wrote_is_assistant_but_not_output():
    (record,) = build(b())

    assert other_flags(record) == [E, E, E, EA, EA, EA | X, E, E, E, 23, 31]
    assert content(record) == [0, 1, 0, 1, 1, 1, 0, 1, 0, 1, 1]


def test_a_reply_whose_reasoning_was_dropped_is_a_copy_under_another_prompt():
    reply = {"reasoning": "m", "content": "xy"}
    first = draw(A[0], [7, 30, 8, 20, 21, 2], request=chat("q"), reply=reply)

    one, two = build(first, b())

    assert [(s.start, s.end, s.kind) for s in one.spans[-2:]] == [
        (3, 6, "reasoning"),
        (6, 9, "text"),
    ]
    assert other_flags(two)[3:6] == [EAO, EAO, EAO | X]
    assert np.isnan(two.logprobs[3:6]).all()
    assert trained_ids(two) == B[1]
    assert two.spans[1].exchange_id == first.id


def test_equal_text_in_another_conversation_is_not_taken_for_output():
    other = draw([1, 13, 3], A[1], request=chat("t"), reply={"content": "xy"})

    assert other_flags(build(other, b())[1])[3:6] == [EA, EA, EA | X]


def test_a_later_draw_is_not_the_source_of_an_answer_that_the_caller_wrote():
    supplied = b()

    record, _ = build(supplied, a())

    assert other_flags(record)[3:6] == [EA, EA, EA | X]
    assert {span.exchange_id for span in record.spans} == {None, supplied.id}


def test_a_last_answer_that_sglang_serves_as_a_user_turn_is_labelled_as_one():
    (record,) = build(draw([1, 10, 1, 20, 3], B[1], request=chat("q", "x"), engine="sglang"))

    assert record.flags[3] == E | C
    assert (record.spans[3].kind, record.spans[3].message_index) == ("user", 1)


def test_a_token_that_spans_the_boundary_is_content():
    template = TEMPLATE.replace("{{ m.content }}", "{{ '\\n' + m.content }}")

    (record,) = build(draw([1, 53, 10, 3], [2], request=chat("\nq")), template=template)

    assert content(record) == [0, 1, 1, 0, 1]


def test_an_immediate_eos_is_sampled_content():
    (record,) = build(draw(A[0], [2], request=chat("q"), reply={"content": ""}))

    assert record.flags[-1] == E | S | ASSISTANT | OUTPUT | X | C


@pytest.mark.parametrize(("finish", "closer"), [("stop", EAO | X | C), ("length", E | X)])
def test_a_terminator_that_the_template_added_is_never_sampled(finish, closer):
    ending = {"finish_reason": finish}
    first = draw(A[0], [20, 21], request=chat("q"), reply={"content": "xy"}, generation=ending)

    (alone,), (record,) = build(first), build(first, b())

    assert alone.token_ids.tolist() == [1, 10, 3, 20, 21]
    assert record.flags[5] == closer
    assert np.isnan(record.logprobs[5])
    assert trained_ids(record) == [20, 21, 22, 2]


def test_a_terminator_is_the_stop_where_the_engine_names_none():
    (record,) = build(a(generation={"stop_tokens": 0}))

    assert (record.flags & X).nonzero()[0].tolist() == [5]


@pytest.mark.parametrize(
    ("sampled", "reply"),
    [
        ([40, 41, 2], {"content": "hello"}),
        ([7, 30, 8, 42, 2], {"reasoning": "m", "content": "hello"}),
        ([*ids(" hello\n"), 2], {"content": "hello"}),
        ([7, 30], {"reasoning": "m"}),
    ],
)
def test_sampled_ids_may_stand_where_the_template_would_spell_them_otherwise(sampled, reply):
    kept = A[0] + sampled + [2] * (sampled[-1] != 2)
    first = draw(A[0], sampled, request=chat("q"), reply=reply)
    second = draw([*kept, 1, 11, 3], B[1], request=chat("q", reply.get("content", ""), "r"))

    (record,) = build(first, second)

    assert content(record) == [0, 1, 0] + [1] * (len(kept) - 3) + [0, 1, 0, 1, 1]


def test_sampled_reasoning_may_stand_before_an_edited_answer():
    reply = {"reasoning": "m", "content": "xy"}
    first = draw(A[0], [7, 30, 8, 20, 21, 2], request=chat("q"), reply=reply)
    second = draw([1, 10, 3, 7, 30, 8, 23, 2, 1, 11, 3], B[1], request=chat("q", "w", "r"))

    _, record = build(first, second)

    assert other_flags(record)[3:8] == [EAO, EAO, EAO, EA, EA | X]
    assert [(s.start, s.end, s.kind) for s in record.spans[3:5]] == [
        (3, 6, "reasoning"),
        (6, 8, "text"),
    ]


def test_a_prefilled_answer_and_its_continuation_are_one_turn():
    request = chat("q", "x") | {"continue_final_message": True, "add_generation_prompt": False}

    (record,) = build(draw([1, 10, 3, 20], [21, 2], request=request, reply={"content": "y"}))

    assert other_flags(record) == [E, E, E, EA, 23, 31]
    assert record.spans[-1].start == 3


IMAGE = {"messages": [*chat("q", "xy")["messages"], user([image_part(png(1))])]}
BRANCHING = TEMPLATE.replace("{{ m.content }}", "{{ 'r' if m.content == 'r' else m.content }}")


@pytest.mark.parametrize(
    ("fields", "template", "failure"),
    [
        ({"request": chat("q", "xy", "s")}, TEMPLATE, "prompt_mismatch"),
        ({"request": chat("q", "xy", "r", "z", "r")}, TEMPLATE, "prompt_mismatch"),
        ({"request": chat("q")}, TEMPLATE, "prompt_mismatch"),
        ({"request": IMAGE}, TEMPLATE, "unsupported_content"),
        ({"request": {"messages": "q"}}, TEMPLATE, "unsupported_content"),
        ({"request": {"messages": 7}}, TEMPLATE, "unsupported_content"),
        ({"protocol": Protocol.MESSAGES}, TEMPLATE, "unsupported_content"),
        ({"protocol": Protocol.COMPLETIONS}, TEMPLATE, "raw_completions"),
        ({}, None, "no_chat_template"),
        ({}, "{% if %}", "template_error"),
        ({}, "{{ raise_exception('No.') }}", "template_error"),
        ({}, "{{ messages.__class__.__mro__ }}", "template_error"),
        ({}, TEMPLATE.replace("m.content", "(m.content | urlencode)"), "labels_unproved"),
        ({}, BRANCHING, "labels_unproved"),
    ],
)
def test_what_cannot_be_proved_says_why_and_changes_nothing_else(fields, template, failure):
    exchanges = [a(), b(**fields)]

    (record,), (bare,) = build(*exchanges, template=template), build_records(exchanges)

    assert (record.content_attribution_complete, record.attribution_failure) == (False, failure)
    assert not any(content(record))
    assert record.spans == []
    assert record.flags.tolist() == bare.flags.tolist()
    assert record.token_ids.tolist() == bare.token_ids.tolist()
    assert trained_ids(record) == [20, 21, 2, 22, 2]


def test_the_same_text_under_other_ids_is_a_mismatch():
    (record,) = build(draw([1, 40, 41, 3], A[1], request=chat("hello")))

    assert record.attribution_failure == "prompt_mismatch"


def test_a_converted_request_is_attributed_like_chat():
    converted = a(protocol=Protocol.MESSAGES, request={}, chat_body=Document.of(chat("q")))

    assert content(build(converted)[0]) == [0, 1, 0, 1, 1, 1]


@pytest.mark.parametrize(("day", "is_proved"), [(1, True), (2, True), (3, False)])
def test_the_date_is_the_calls_own_in_any_time_zone(day, is_proved):
    started_at = int(datetime(2024, 5, 1, 23, tzinfo=UTC).timestamp() * 1e6)
    call = draw(ids(f"05-0{day}<u>q<a>"), A[1], request=chat("q"), started_at=started_at)

    (record,) = build(call, template="{{ strftime_now('%m-%d') }}" + TEMPLATE)

    assert record.content_attribution_complete == is_proved


GREETING = "{{ greeting }}" + TEMPLATE


@pytest.mark.parametrize(
    ("sent", "options"),
    [
        ({"chat_template": GREETING, "chat_template_kwargs": {"greeting": "w"}}, {}),
        ({}, {"chat_template": GREETING, "chat_template_kwargs": {"greeting": "w"}}),
        (
            {"chat_template_kwargs": {"greeting": "w"}},
            {"chat_template": GREETING, "chat_template_kwargs": {"greeting": "v"}},
        ),
    ],
)
def test_a_requests_template_settings_win_over_the_engines(sent, options):
    (record,) = build(draw([23, *A[0]], A[1], request=chat("q") | sent), **options)

    assert content(record) == [0, 0, 1, 0, 1, 1, 1]


def test_an_override_that_differs_renders_the_prompts_again():
    options = {"chat_template": GREETING, "chat_template_kwargs": {"greeting": "w"}}

    (record,) = build(a(), b(), override=True, **options)

    assert record.token_ids.tolist() == [23, *B[0], *B[1]]
    assert (record.edited, record.attribution_failure) == (True, "edited")
    assert (record.flags & E).tolist() == (record.flags & S).astype(bool).tolist()


def test_every_failure_has_advice():
    assert set(ADVICE) == set(AttributionFailure)


def test_sglang_puts_a_prefill_after_the_generation_prompt_as_it_is():
    request = chat("q", "x ") | {"continue_final_message": True}
    call = draw(ids("<u>q<a>x "), [21, 2], request=request, engine="sglang")

    (record,) = build(call, template=TEMPLATE.replace("m.content", "m.content | trim"))

    assert other_flags(record) == [E, E, E, EA, EA, 23, 31]


@pytest.mark.parametrize("finish", ["length", "stop"])
def test_what_a_caller_added_to_a_draw_is_not_output(finish):
    ending = {"finish_reason": finish}
    begun = draw(A[0], [20], request=chat("q"), reply={"content": "x"}, generation=ending)

    (record,) = build(begun, b())

    assert other_flags(record)[3:6] == [EAO | S, EA, EA | X]


def test_tools_come_from_the_call_that_first_held_them():
    template = "{% if tools %}{{ tools[0] | tojson }}{% endif %}" + TEMPLATE
    tools = [[{"type": "function", "function": {"name": name}}] for name in "ffgg"]
    texts, calls = ["q", "x", "r", "y", "s", "z", "t", "w"], []
    for turn, given in enumerate(tools):
        request, answer = chat(*texts[: 2 * turn + 1]) | {"tools": given}, texts[2 * turn + 1]
        prompt = ids(json.dumps(given[0])) + prompt_ids(request)
        calls.append(draw(prompt, [*ids(answer), 2], request=request, reply={"content": answer}))

    def sources(record, kind):
        return [span.exchange_id for span in record.spans if span.kind == kind]

    before, after = build(*calls, template=template)

    assert sources(before, "tool_schema") == [calls[0].id]
    assert sources(after, "tool_schema") == [calls[2].id]
    assert sources(after, "user") == sources(after, "text") == [call.id for call in calls]


def test_a_call_that_failed_is_no_source_of_what_a_later_one_sent_again():
    failed, answered = a(status=Status.ERROR), a()

    (record,) = build(failed, answered)

    assert {span.exchange_id for span in record.spans} == {None, answered.id}


def test_text_that_a_caller_added_to_a_reply_comes_from_the_callers_call():
    begun = draw(A[0], [20], request=chat("q"), reply={"content": "x"})
    following = b()

    (record,) = build(begun, following)

    assert (record.spans[3].kind, record.spans[3].exchange_id) == ("text", following.id)
