"""Which sampled reply a message stands for, when several look alike."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from tests.support import toy_tokenizer
from tests.support.draws import draw
from tests.support.pictures import image_part, png
from tests.support.toy import tool_call, user
from tests.support.toy_engine import ids_of, rendered
from tokentape import TokenFlag
from tokentape.formats.openai_chat import chat_rows
from tokentape.formats.selection import Takes, TrajectoryData, Wanted
from tokentape.model.exchange import Document, EvidenceProblem, Status
from tokentape.tokenization.records import build_records
from tokentape.tokenization.templates.catalog import Tokenizers
from tokentape.viewer.conversations import main_conversation

GO, OK = user("Go"), user("ok")


def says(text, reasoning=None, *calls):
    fields = {"reasoning_content": reasoning, "tool_calls": list(calls)}
    return {"role": "assistant", "content": text} | {k: v for k, v in fields.items() if v}


def result(call):
    return {"role": "tool", "tool_call_id": call["id"], "content": "1"}


def sampled(reply):
    thought = reply.get("reasoning_content")
    calls = ("".join(call["function"].values()) for call in reply.get("tool_calls", []))
    return f"<think>{thought}</think>" * bool(thought) + reply["content"] + "".join(calls) + "<e>"


def call(messages, *replies, **request):
    prompt = rendered(messages)
    if request.get("continue_final_message"):
        prompt = prompt.removesuffix("<e><a>")
    outputs = [ids_of(sampled(reply)) for reply in replies]
    request |= {"model": "policy", "messages": messages}
    exchange = draw(ids_of(prompt), *outputs, request=request, engine="vllm")
    for generation, reply in zip(exchange.generations, replies, strict=True):
        generation.message = reply
    return exchange


def remove_ids(exchange):
    bare = exchange.generations[0]
    bare.token_ids = bare.prompt_token_ids = bare.logprobs = None
    bare.stop_tokens, bare.evidence_problem = 0, EvidenceProblem.TOKEN_IDS_MISSING


def records_of(calls):
    return build_records(calls, Tokenizers(toy_tokenizer.chat_model()))


def sources(calls, kind):
    """For each span of this kind in the last record: its call's number, and if it is an output."""
    record, ids = records_of(calls)[-1], [exchange.id for exchange in calls]
    return [
        (ids.index(span.exchange_id), bool(record.flags[span.end - 1] & TokenFlag.OUTPUT))
        for span in record.spans
        if span.kind == kind
    ]


def last_split(calls):
    reason = records_of(calls)[-1].split_reason
    return reason.kind, reason.remedy


def test_a_default_in_place_of_a_reply_is_no_output_though_the_model_said_it_before():
    turns = [GO, *[says("wait"), OK] * 3]
    calls = [
        call(turns[: 2 * n + 1], says(text)) for n, text in enumerate(["wait", "wait", "jmup"])
    ]
    calls.append(call(turns, says("end")))

    assert sources(calls, "text") == [(0, True), (1, True), (3, False), (3, True)]
    assert last_split(calls) == ("reply_edited", None)


def test_equal_calls_with_equally_shortened_reasoning_are_told_apart_by_their_ids():
    polls = [tool_call(f"call_9fK2mQ7x{n}", "{}") for n in range(4)]
    calls = []
    for now, poll in enumerate(polls):
        messages = [GO]
        for n, old in enumerate(polls[:now]):
            messages += [says("", f"Try {n}" if n == now - 1 else "short", old), result(old)]
        calls.append(call(messages, says("", f"Try {now}", poll)))

    assert sources(calls, "tool_call") == [(n, True) for n in range(4)]
    assert sources(calls, "reasoning") == [(2, False), (3, False), (2, True), (3, True)]
    assert last_split(calls) == ("reply_edited", None)


def test_calls_that_share_a_long_id_keep_their_sources_under_an_edited_task():
    messages, calls = [GO], []
    for n in range(3):
        asked = tool_call("call_000000001", f'{{"k": {n}}}')
        calls.append(call(messages[:], says("", None, asked)))
        messages += [says("", None, asked), result(asked)]
    calls.append(call([user("Go!"), *messages[1:]], says("end")))

    assert sources(calls, "tool_call") == [(n, True) for n in range(3)]


def test_equal_replies_keep_their_order_under_an_edited_task():
    turns = [says("wait"), OK] * 4
    calls = [call([GO, *turns[: 2 * n]], says("wait")) for n in range(4)]
    calls.append(call([user("Go!"), *turns], says("end")))

    # The first is short and follows a message that no reply has followed, so nothing proves it.
    assert sources(calls, "text") == [(4, False), *((n, True) for n in range(1, 5))]


@pytest.mark.parametrize("seed", range(10))
def test_a_sliding_window_over_a_game_keeps_each_moves_source(seed):
    rng, turns, calls = random.Random(seed), [], []
    for n in range(12):
        turns += [user(rng.choice("abc")), says(rng.choice("LR"))]
        calls.append(call([{"role": "system", "content": f"Move {n}"}, *turns[-10:-1]], turns[-1]))

    assert sources(calls, "text") == [(n, True) for n in range(7, 12)]


def test_short_moves_keep_their_source_when_even_the_first_observation_is_cleared():
    moves, calls = ["north", "open", "take", "read", "east", "climb"], []
    for now, move in enumerate(moves):
        seen = [user(f"Room {n}" if n >= now - 1 else "[cleared]") for n in range(now + 1)]
        turns = [message for n, m in enumerate(seen) for message in (m, says(moves[n]))]
        calls.append(call([{"role": "system", "content": "Play"}, *turns[:-1]], says(move)))

    assert sources(calls, "text") == [(n, True) for n in range(6)]


def test_a_reply_of_the_agents_own_does_not_tie_an_edit_to_the_discarded_attempt():
    calls = [call([GO], says("bad json")), call([GO], says("good json"))]
    calls.append(call([GO, says("good json, tidied"), OK, says("Noted."), OK], says("end")))

    assert main_conversation(calls).steps[1].text == "good json"


def test_an_edit_is_of_the_attempt_with_the_same_answer():
    calls = [call([GO], says("left", "Hm")), call([GO], says("right", "Ah"))]
    calls.append(call([GO, says("left", "short"), OK], says("end")))

    assert sources(calls, "text") == [(0, True), (2, True)]


def test_rewritten_arguments_are_of_the_choice_that_called_the_same_tool():
    kept, other = tool_call("call_0", '{"k": 1}', "f"), tool_call("call_0", '{"z": 2}', "g")
    sent = tool_call("call_0", '{"k": 1, "unit": 0}', "f")
    calls = [call([GO], says("", None, kept), says("", None, other))]
    calls.append(call([GO, says("", None, sent), result(sent)], says("end")))

    assert last_split(calls) == ("arguments_rewritten", "preserve_and_restore")


def test_a_call_without_ids_between_two_others_is_no_branch():
    turns = [GO, says("a"), OK, says("b"), OK, says("c")]
    calls = [call(turns[:n], turns[n]) for n in (1, 3, 5)]
    remove_ids(calls[1])

    assert last_split(calls) == ("token_ids_missing", None)


def test_a_branch_without_ids_stays_one_when_it_goes_on():
    left, right = ([GO, says("a"), user(way)] for way in "xy")
    calls = [call(m, says(text, "Hm")) for m, text in [([GO], "a"), (left, "b"), (right, "c")]]
    calls.append(call([*right, says("c"), OK], says("d")))
    for exchange in calls:
        remove_ids(exchange)

    assert records_of(calls)[2].split_reason.kind == "branch"


@pytest.mark.parametrize(("first", "remedy"), [(GO, "preserve"), (GO | {"name": "Ann"}, None)])
def test_preserving_is_advised_only_if_the_earlier_messages_are_the_same(first, remedy):
    calls = [call([first], says("a", "Hm")), call([GO, says("a"), OK], says("b"))]

    assert last_split(calls) == ("reasoning_dropped", remedy)


def test_preserving_is_not_advised_if_the_servers_arguments_remove_history():
    calls = [call([GO], says("a", "Hm")), call([GO, says("a"), OK], says("b"))]
    removal = {"preserve_thinking": False}

    records = build_records(
        calls, Tokenizers(toy_tokenizer.chat_model(), chat_template_kwargs=removal)
    )

    assert (records[-1].split_reason.kind, records[-1].split_reason.remedy) == (
        "reasoning_dropped",
        None,
    )


@pytest.mark.parametrize(
    ("part", "notes", "remedy"),
    [
        (image_part(png(1)), {}, "preserve_over_tokens"),
        (image_part(png(1)), {"token_route_images": {"added": [[1, 2]]}}, "preserve"),
        (image_part(png(1)), {"preserve_history": {"reason": "media"}}, "note"),
        (image_part(png(1)) | {"uuid": "a"}, {}, None),
        ({"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}, {}, None),
        ({"type": "audio_url", "audio_url": {"url": "data:,"}}, {}, None),
    ],
)
def test_with_media_only_what_would_preserve_them_is_advised(part, notes, remedy):
    first, second = call([GO], says("a", "Hm")), call([GO, says("a"), OK], says("b"))
    request = second.request | {"messages": [GO, says("a"), user([part])]}
    second = replace(second, request_body=Document.of(request), notes=notes)

    assert last_split([first, second]) == ("reasoning_dropped", remedy)


def test_a_reply_that_came_back_trimmed_says_so():
    calls = [call([GO], says("a \n")), call([GO, says("a"), OK], says("b"))]

    assert main_conversation(calls).steps[1].origin == "sent back with other whitespace"


def test_a_failed_call_with_deeply_nested_arguments_costs_no_record():
    deep = says("", None, tool_call("c", "[" * 600 + "]" * 600))
    failed = draw([1], request={"messages": [GO, deep, OK]}, status=Status.ERROR)

    assert len(records_of([call([GO], says("a")), failed])) == 1


def test_a_prefilled_reply_that_came_back_whole_is_trained_in_one_chat_row():
    prefill = {"continue_final_message": True, "add_generation_prompt": False}
    calls = [call([GO, says("")], says("one"), **prefill), call([GO, says("one"), OK], says("two"))]
    source = TrajectoryData(None, (), {exchange.id: exchange for exchange in calls})

    rows = chat_rows(source, Wanted(Takes.CALLS, None, None, frozenset()), Counter())

    trained = [m["content"] for row in rows for m in row["messages"] if m.get("weight")]
    assert trained == ["one", "two"]
