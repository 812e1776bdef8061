import copy
from dataclasses import replace

import numpy as np
import pytest

from tests.support import toy_tokenizer
from tests.support.draws import A, B, trained_ids
from tests.support.wired import a_and_b, chat, completions, messages, responses, said, turns
from tokentape import (
    HistoryError,
    PromptSpan,
    Source,
    StringCompletionsHistory,
    TokenCompletionsHistory,
    TokenFlag,
    Trajectory,
)

TOY = {"tokenizer": toy_tokenizer.chat_model()}
each_protocol = pytest.mark.parametrize("protocol", ["chat", "messages", "responses"])


def items(history):
    return history.input if hasattr(history, "input") else history.messages


def history_of(*exchanges):
    return Trajectory(list(exchanges)).history()


@each_protocol
def test_an_item_keeps_the_source_where_it_first_appeared(protocol):
    first, second = a_and_b(protocol)

    sources = history_of(first, second).sources

    assert [(s.exchange, s.request_index, s.generation) for s in sources] == [
        (first, 0, None),
        (first, None, first.generations[0]),
        (second, 2, None),
        (second, None, second.generations[0]),
    ]


def test_equal_answers_keep_their_own_logprobs():
    first = chat(turns("q"), ("z", [22, 2]), prompt=A[0], logprob=-1)
    second = chat(turns("q", "z", "q"), ("z", [22, 2]), prompt=[*A[0], 22, 2, *A[0]], logprob=-2)
    history = history_of(first, second)
    history.replace(0, turns("s")[0])

    record = history.tokenize(**TOY)

    assert record.logprobs[record.loss_mask == 1].tolist() == [-1, -1, -2, -2]


@each_protocol
def test_an_item_that_contradicts_its_source_fails_and_leaves_the_exchange_alone(protocol):
    trajectory = Trajectory(a_and_b(protocol))
    before = trajectory.to_json()
    history = trajectory.history()

    items(history)[1]["content"] = "yx"

    with pytest.raises(HistoryError, match=r"Item 1 differs from Source.*set sources\[1\] to None"):
        history.tokenize(**TOY)
    assert trajectory.to_json() == before


@each_protocol
def test_an_edited_item_is_rendered_and_marks_the_record(protocol):
    trajectory = Trajectory(a_and_b(protocol), reward=1)
    history = trajectory.history()
    items(history)[2]["content"], history.sources[2] = "s", None

    record = history.tokenize(**TOY)

    assert record.token_ids.tolist() == [1, 10, 3, 20, 21, 2, 1, 12, 3, 22, 2]
    assert record.mask(TokenFlag.EXACT).tolist() == [1, 1, 1, 1, 1, 1, 0, 0, 0, 1, 1]
    assert record.logprobs[record.loss_mask == 1].tolist() == [-0.5] * 5
    assert (history.edited, record.edited, record.reward) == (True, True, 1)
    assert trajectory.to_rows("verl", records=[record]).left_out == {"edited": 1}
    assert len(trajectory.to_rows("trl-sft", records=[record])) == 1


@each_protocol
def test_a_source_that_cannot_be_right_fails(protocol):
    history = history_of(*a_and_b(protocol))
    asked, answered = history.sources[2:]
    wrong = [
        (2, replace(asked, request_index=9), "out of range"),
        (2, replace(asked, request_index=-1), "out of range"),
        (2, replace(asked, choice_index=0), "conflict"),
        (3, replace(answered, choice_index=5), "out of range"),
        (3, replace(answered, prompt_index=0), "conflict"),
        (3, Source(answered.exchange), "out of range"),
    ]
    for index, source, cause in wrong:
        broken = copy.copy(history)
        broken.sources = [*history.sources[:index], source, *history.sources[index + 1 :]]
        with pytest.raises(HistoryError, match=cause):
            broken.tokenize(**TOY)

    with pytest.raises(HistoryError, match="history of 'policy', not of 'other'"):
        history.tokenize(model="other")
    history.model = "other"
    with pytest.raises(HistoryError, match="of the model 'policy', not of 'other'"):
        history.tokenize()
    history.sources.pop()
    with pytest.raises(HistoryError, match="4 items but 3 sources"):
        history.tokenize()


def test_every_kind_of_change_is_an_edit_but_a_respelling_is_none():
    def edited_by(change):
        history = history_of(*a_and_b("chat"))
        change(history)
        return history.tokenize(**TOY).edited

    assert edited_by(lambda h: h.pop(0))
    assert edited_by(lambda h: h.append(turns("s")[0]))
    assert edited_by(
        lambda h: setattr(h, "tools", [{"type": "function", "function": {"name": "f"}}])
    )
    assert edited_by(lambda h: setattr(h, "chat_template_kwargs", {"enable_thinking": False}))
    assert not edited_by(
        lambda h: h.messages[1].update(refusal=None, tool_calls=[], annotations=[])
    )


@pytest.mark.parametrize("protocol", ["chat", "messages"])
def test_a_prefill_and_its_reply_stay_one_turn_through_an_edit(protocol):
    sent, prompt = turns("q", "x"), [*A[0], 20]
    if protocol == "chat":
        first = chat(sent, ("y", [21, 2]), prompt=prompt, continue_final_message=True)
    else:
        first = messages(sent, "y", prompt, [21, 2])
    history = history_of(first, a_and_b(protocol)[1])
    history.replace(0, turns("s")[0])

    record = history.tokenize(**TOY)

    assert record.token_ids.tolist() == [1, 12, 3, 20, 21, 2, 1, 11, 3, 22, 2]
    assert trained_ids(record) == [21, 2, 22, 2]


def test_a_prefill_without_ids_is_rendered_as_prompt():
    call = chat(turns("q", "x"), ("y", None), prompt=None, continue_final_message=True)

    record = history_of(call).tokenize(**TOY)

    assert record.token_ids.tolist() == [*A[0], *A[1]]
    assert [(placed.start, placed.end) for placed in record.generations] == [(4, 6)]


def thinking():
    return chat(turns("q"), ({"content": "xy", "reasoning": "m"}, [7, 30, 8, *A[1]]), prompt=A[0])


def test_reasoning_may_be_removed_but_not_changed():
    history = history_of(thinking())

    history.messages[1]["reasoning"] = "q"
    with pytest.raises(HistoryError, match="Item 1 differs"):
        history.tokenize(**TOY)
    del history.messages[1]["reasoning"]
    record = history.tokenize(**TOY)

    assert (record.token_ids.tolist(), record.edited) == ([*A[0], *A[1]], True)
    assert trained_ids(record) == []


def test_a_copy_in_another_history_names_its_draw_but_is_never_trained_there():
    first = thinking()
    _, second = Trajectory([first, a_and_b("chat")[1]]).histories()

    assert second.sources[1].generation is first.generations[0]
    assert trained_ids(second.tokenize(**TOY)) == B[1]
    second.replace(2, turns("s")[0])
    assert trained_ids(second.tokenize(**TOY)) == B[1]


def test_an_edited_branch_still_leaves_the_shared_turn_to_the_first_record():
    trunk = a_and_b("chat")
    branch = chat(turns("q", "xy", "s"), ("w", [23, 2]), prompt=[*B[0][:7], 12, 3])
    _, history = Trajectory([*trunk, branch]).histories()

    history.replace(2, turns("t")[0])

    assert trained_ids(history.tokenize(**TOY)) == [23, 2]


@pytest.mark.parametrize("protocol", ["messages", "responses"])
def test_conversion_keeps_all_evidence(protocol):
    history = history_of(*a_and_b(protocol))

    converted = history.to_chat()

    assert converted.messages == turns("q", "xy", "r", "z")
    assert converted.tokenize(**TOY).to_json() == history.tokenize(**TOY).to_json()
    converted.messages[2]["content"] = "s"
    with pytest.raises(HistoryError, match="Item 2 differs"):
        converted.tokenize(**TOY)
    converted.sources[2] = None
    assert trained_ids(converted.tokenize(**TOY)) == [*A[1], *B[1]]


def test_messages_convert_block_by_block():
    uses = [{"type": "tool_use", "id": name, "name": "f", "input": {"a": 1}} for name in "cd"]
    results = [{"type": "tool_result", "tool_use_id": name, "content": name} for name in "cd"]
    reply = [{"type": "thinking", "thinking": "m", "signature": "s"}, *uses]
    request = {
        "system": "Be brief.",
        "tools": [{"name": "f", "input_schema": {"type": "object"}}],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    }
    first = messages(turns("q"), reply, *A, **request)
    second = messages(turns("q", uses, results), "z", *B, **request)
    history = history_of(first, second)

    converted = history.to_chat()

    roles = [message["role"] for message in converted.messages]
    assert roles == ["system", "user", "assistant", "tool", "tool", "assistant"]
    assert converted.messages[2]["reasoning_content"] == "m"
    assert converted.messages[2]["tool_calls"][1]["function"]["arguments"] == '{"a": 1}'
    assert converted.sources[3:5] == [Source(second, request_index=2)] * 2
    assert converted.tools[0]["function"]["parameters"] == {"type": "object"}
    assert converted.chat_template_kwargs["enable_thinking"] is True
    assert not converted.tokenize().edited

    history.system = "Be long."
    with pytest.raises(HistoryError, match="set system_source to None"):
        history.to_chat()
    history.system_source = None
    assert history.to_chat().edited


def call(name):
    return {"type": "function_call", "call_id": name, "name": "f", "arguments": "{}"}


THOUGHT = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "m"}]}


def test_a_converted_message_names_every_output_index_and_one_generation():
    output = [THOUGHT, call("c"), call("d"), call("e")]
    exchange = responses("q", output, (*A, [0, 1, 2]), (*B, [3]), instructions="Be brief.")

    converted = history_of(exchange).to_chat()

    assert converted.messages[0] == {"role": "system", "content": "Be brief."}
    places = [(source.output_indices, source.generation_index) for source in converted.sources[2:]]
    assert places == [((0, 1, 2), 0), ((3,), 1)]
    assert trained_ids(converted.tokenize()) == [*A[1], *B[1]]
    converted.sources[2] = replace(converted.sources[2], output_indices=(0, 1, 3))
    with pytest.raises(HistoryError, match="conflict or are out of range"):
        converted.tokenize()


def test_items_that_an_agent_drops_on_resending_do_not_shift_the_sources():
    result = {"type": "function_call_output", "call_id": "c", "output": "r"}
    first = responses("q", [THOUGHT, call("c")], (*A, [0, 1]))
    second = responses([*turns("q"), call("c"), result], [said("z")], (*B, [0]))

    history = history_of(first, second)

    assert history.input == [*turns("q"), THOUGHT, call("c"), result, said("z")]
    assert history.sources[3] == Source(second, request_index=2)


@pytest.mark.parametrize("link", ["previous_response_id", "conversation"])
def test_a_named_response_comes_first_without_its_instructions(link):
    opening = {"conversation": "one"} if link == "conversation" else {}
    first = responses("q", [said("xy")], (*A, [0]), id="one", instructions="Hi", **opening)
    second = responses("r", [said("z")], (*B, [0]), **{link: "one"})

    history = history_of(first, second)

    assert history.input == [*turns("q"), said("xy"), *turns("r"), said("z")]
    assert history.instructions is None
    # A conversation may hold items from before the first call that was captured.
    assert history.previous_response_id == opening.get("conversation")
    assert trained_ids(history.tokenize()) == [*A[1], *B[1]]


IMAGE = {"type": "image", "source": {"type": "url", "url": "http://127.0.0.1/a.png"}}
SEALED = {"type": "reasoning", "encrypted_content": "x", "summary": [{"text": "In short"}]}


@pytest.mark.parametrize(
    ("exchange", "cause"),
    [
        (responses("r", [said("z")], (*B, [0]), previous_response_id="gone"), "previous_response"),
        (responses("r", [SEALED, said("z")], (*B, [0, 1])), "encrypted"),
        (responses("r", [{"type": "web_search_call"}, said("z")], (*B, [0, 1])), "web_search_call"),
        (messages(turns([IMAGE]), "z", *B), "image"),
        (messages(turns("r"), [{"type": "redacted_thinking", "data": "x"}], *B), "redacted"),
    ],
)
def test_what_is_opaque_tokenizes_by_its_ids_and_never_converts(exchange, cause):
    history = history_of(exchange)

    assert trained_ids(history.tokenize(**TOY)) == B[1]
    with pytest.raises(HistoryError, match=cause):
        history.to_chat()
    history.append(turns("s")[0])
    with pytest.raises(HistoryError, match=cause):
        history.tokenize(**TOY)


def test_an_unknown_response_without_ids_fails():
    with pytest.raises(HistoryError, match="cannot be rendered"):
        history_of(responses("r", [said("z")], previous_response_id="gone")).tokenize(**TOY)


def scored(ids):
    return {"token_ids": ids, "logprobs": {"token_logprobs": [-0.5] * len(ids)}}


def test_a_token_prompt_is_tiled_by_its_sources_through_an_edit():
    first, second = completions(A[0], scored(A[1])), completions(B[0], scored(B[1]))
    history = history_of(first, second)

    assert isinstance(history, TokenCompletionsHistory)
    assert [(s.start, s.end) for s in history.sampled_spans] == [(3, 6), (9, 11)]
    assert history.spans[2] == PromptSpan(6, 9, Source(second, prompt_index=0), offset=6)

    history.prompt[7] = 12
    with pytest.raises(HistoryError, match=r"prompt\[6:9\] differs"):
        history.tokenize(**TOY)
    history.replace(7, 8, [12, 13])
    record = history.tokenize()

    assert record.token_ids.tolist() == [1, 10, 3, 20, 21, 2, 1, 12, 13, 3, 22, 2]
    assert (trained_ids(record), record.edited) == ([*A[1], *B[1]], True)
    assert not record.mask(TokenFlag.ASSISTANT).any()
    history.replace(4, 5, [])
    assert trained_ids(history.tokenize(**TOY)) == B[1]
    history.prompt.append(1)
    with pytest.raises(HistoryError, match="do not tile"):
        history.tokenize(**TOY)


def test_completions_without_ids_are_text_that_keeps_what_ids_there_are():
    first = completions("q", {"text": "xy", "prompt_token_ids": [10]} | scored([20, 21]))
    history = history_of(first, completions("qxyr", {"text": "z"}))

    assert isinstance(history, StringCompletionsHistory)
    assert history.prompt == "qxyrz"
    assert history.tokenize(**TOY).token_ids.tolist() == [10, 20, 21, 11, 22]
    history.replace(3, 4, "s")
    record = history.tokenize(**TOY)

    assert record.token_ids.tolist() == [10, 20, 21, 12, 22]
    np.testing.assert_array_equal(record.logprobs, [np.nan, -0.5, -0.5, np.nan, np.nan])
