import json

import numpy as np
import pytest
from anthropic.types import TextBlock
from openai.types.chat import ChatCompletionMessage

import tokentape
from tests.support import toy_tokenizer
from tests.support.draws import A, B, trained_ids
from tests.support.wired import a_and_b, chat, completions, responses, said, turns
from tokentape import ChatHistory, HistoryError, Record, TokenFlag, Trajectory, TrajectoryGroup
from tokentape.tokenization.attribution.attributor import Attributor

TOY = {"tokenizer": toy_tokenizer.chat_model()}
AB = [1, 10, 3, 20, 21, 2, 1, 11, 3, 22, 2]


def a(reply="xy", ids=A[1], **request):
    return chat(turns("q"), (reply, ids), prompt=A[0], **request)


def b(question="r", prompt=B[0], reply=("z", B[1]), **request):
    return chat(turns("q", "xy", question), reply, prompt=prompt, **request)


def losses(*exchanges, **options):
    records = Trajectory(list(exchanges)).tokenize(multi_history=True, **TOY | options)
    return [trained_ids(record) for record in records]


@pytest.mark.parametrize("protocol", ["chat", "messages", "responses"])
def test_two_turns_are_one_record_with_its_trajectorys_labels(protocol):
    trajectory = Trajectory(a_and_b(protocol), reward=1, group="g", metrics={"turns": 2})

    record = trajectory.tokenize(**TOY)

    assert record.token_ids.tolist() == AB
    assert (record.flags & 127).tolist() == [1, 1, 1, 23, 23, 31, 1, 1, 1, 23, 31]
    assert record.content_mask().tolist() == [0, 1, 0, 1, 1, 1, 0, 1, 0, 1, 1]
    assert (record.reward, record.group, record.metrics) == (1, "g", {"turns": 2})
    assert trajectory.history().tokenize(**TOY).to_json() == record.to_json()
    assert Record.from_json(json.dumps(record.to_json(), allow_nan=False)).to_json() == (
        record.to_json()
    )


def test_each_way_to_part_trains_every_draw_once():
    both = chat(turns("q"), ("xy", A[1]), ("xv", [20, 24, 2]), prompt=A[0])
    branch = "s", [1, 10, 3, 20, 21, 2, 1, 12, 3], ("w", [23, 2])
    thought = {"content": "xy", "reasoning": "m"}

    assert losses(a(), b(), b(*branch)) == [[20, 21, 2, 22, 2], [23, 2]]
    assert losses(a(), a("xv", [20, 24, 2])) == [[20, 21, 2], [20, 24, 2]]
    assert losses(both, b()) == [[20, 21, 2, 22, 2], [20, 24, 2]]
    assert losses(a(), b(prompt=[1, 10, 3, 29, 2, 1, 11, 3])) == [[20, 21, 2], [22, 2]]
    assert losses(a(thought, [7, 30, 8, 20, 21, 2]), b()) == [[7, 30, 8, 20, 21, 2], [22, 2]]
    assert losses(a(), chat(turns("t"), ("z", B[1]), prompt=[1, 13, 3])) == [A[1], B[1]]


def test_a_reply_resent_without_its_reasoning_is_a_copy_with_no_logprobs():
    thought = a({"content": "xy", "reasoning": "m"}, [7, 30, 8, 20, 21, 2])

    _, second = Trajectory([thought, b()]).tokenize(multi_history=True, **TOY)

    copied = TokenFlag.EXACT | TokenFlag.ASSISTANT | TokenFlag.OUTPUT
    assert second.mask(copied)[3:6].all() and not second.mask(TokenFlag.SAMPLED)[3:6].any()
    assert np.isnan(second.logprobs[3:6]).all()


def test_first_occurrence_masks_train_what_draws_share_once():
    retries = Trajectory([a(), a("xv", [20, 24, 2]), a()]).tokenize(multi_history=True, **TOY)
    supplied, other = (Trajectory([call]).tokenize(**TOY) for call in (b(), a(model="other")))

    def kept(records, **options):
        masks = tokentape.first_occurrence_masks(records, **options)
        return [r.token_ids[mask == 1].tolist() for r, mask in zip(records, masks, strict=True)]

    assert kept([*retries, other]) == [A[1], [24, 2], [], A[1]]
    assert kept([supplied, retries[0]]) == [B[1], A[1]]
    assert kept([supplied, retries[0]], where=TokenFlag.ASSISTANT) == [[*A[1], *B[1]], []]


def test_tokenizing_one_history_attributes_no_other(monkeypatch):
    attributed = []
    monkeypatch.setattr(Attributor, "attribute", lambda _, r, history: attributed.append(r.id))

    records = [history.tokenize(**TOY) for history in Trajectory([a(), a(), a()]).histories()]

    assert attributed == [record.id for record in records]


def test_an_option_that_cannot_be_used_raises(tmp_path):
    trajectory = Trajectory([a(), b()])

    for call in (trajectory.tokenize, lambda **options: trajectory.to_rows("verl", **options)):
        with pytest.raises(HistoryError, match="There is no folder"):
            call(base_model=tmp_path / "missing")
        with pytest.raises(HistoryError, match="cannot be applied: template_error"):
            call(**TOY, chat_template="{% if")
        with pytest.raises(
            HistoryError, match=r"cannot be applied: no_tokenizer.*Pass base_model="
        ):
            call(chat_template_kwargs={"enable_thinking": False})
    with pytest.raises(tokentape.AttributionError, match=r"no_tokenizer.*Pass base_model="):
        trajectory.tokenize().content_mask()


def test_plain_messages_may_hold_the_sdks_objects_and_are_copied():
    given = [*turns("q"), ChatCompletionMessage(role="assistant", content="xy")]
    history = ChatHistory(given)
    history.append(turns("r")[0])
    blocks = tokentape.MessagesHistory(turns("q", [TextBlock(type="text", text="xy")]))

    assert (history.messages, len(given)) == (turns("q", "xy", "r"), 2)
    assert blocks.tokenize(model="policy", **TOY).token_ids.tolist() == AB[:6]
    history.messages[2] = "r"
    with pytest.raises(HistoryError, match="Item 2 is a str, not a dict"):
        history.tokenize(model="policy", **TOY)


def test_one_history_is_required_unless_all_are_asked_for():
    with pytest.raises(HistoryError, match=r"has 2 histories\. Pass multi_history=True"):
        Trajectory([a(), a()]).tokenize()
    with pytest.raises(HistoryError, match="has 0 histories"):
        Trajectory().history()
    with pytest.raises(HistoryError, match=r"has 0 histories\. Its calls: 1 complete chat"):
        Trajectory([a()]).history("messages")
    with pytest.raises(ValueError, match="'chats' is not one of: chat, completions"):
        Trajectory().histories("chats")
    assert Trajectory().tokenize(multi_history=True) == []


def test_the_model_must_resolve_to_exactly_one():
    calls = [a(model="policy@1"), a("z", B[1], model="judge")]

    with pytest.raises(HistoryError, match=r"2 models, \['policy@1', 'judge'\]"):
        losses(*calls)
    assert losses(*calls, model="policy@*") == [A[1]]
    with pytest.raises(HistoryError, match="2 models"):
        losses(*calls, a(model="policy@2"), model="policy@*")
    with pytest.raises(HistoryError, match=r"No model matches 'Policy@\*'"):
        losses(*calls, model="Policy@*")
    assert losses(*calls, a("w", [23, 2], model="*"), model="*") == [[23, 2]]


def test_mixed_protocols_fail_unless_one_is_named():
    mixed = Trajectory([a(), a_and_b("messages")[1]])

    for generic in (mixed.tokenize, mixed.histories):
        with pytest.raises(HistoryError, match=r"protocols \['chat', 'messages'\]"):
            generic()
    assert trained_ids(mixed.history("chat").tokenize()) == A[1]
    assert trained_ids(mixed.history("messages").tokenize()) == B[1]
    mixed.exchanges[1].model = "judge"
    assert trained_ids(mixed.tokenize(model="judge")) == B[1]


def test_a_group_maps_over_its_members_in_order():
    members = [Trajectory([a(), a()], reward=1), Trajectory([b()], metadata={"seed": 2})]
    group = TrajectoryGroup(members, id="task")

    records = group.tokenize(multi_history=True)

    labels = [(r.trajectory_id, r.group, r.reward, r.metadata, r.record_count) for r in records]
    assert labels == [(members[0].id, "task", 1, {}, 2)] * 2 + [
        (members[1].id, "task", None, {"seed": 2}, 1)
    ]
    with pytest.raises(HistoryError, match=f"{members[0].id}' has 2 histories"):
        group.tokenize()
    with pytest.raises(HistoryError, match="2 models"):
        TrajectoryGroup([Trajectory([a()]), Trajectory([a(model="other")])]).tokenize()


def test_a_content_mask_is_never_unproved_or_empty():
    unproved = Trajectory([a(), b("s")]).tokenize(**TOY)
    empty = ChatHistory(turns("")).tokenize(model="policy", **TOY)

    with pytest.raises(tokentape.AttributionError, match="not proved: prompt_mismatch"):
        unproved.content_mask()
    assert trained_ids(unproved) == [20, 21, 2, 22, 2]
    with pytest.raises(tokentape.AttributionError, match="No token"):
        empty.content_mask()


def test_plain_messages_need_a_model():
    history = ChatHistory(turns("q", "xy"))

    with pytest.raises(HistoryError, match="Pass model="):
        history.tokenize(**TOY)
    record = history.tokenize(model="policy", **TOY)

    assert record.token_ids.tolist() == [1, 10, 3, 20, 21, 2]
    assert record.mask(TokenFlag.ASSISTANT).tolist() == [0, 0, 0, 1, 1, 1]
    assert not (record.edited or record.loss_mask.any() or record.mask(TokenFlag.EXACT).any())


def test_a_call_argument_beats_the_request_and_template_arguments_merge_by_key():
    template = "{{ one }}{{ two }}" + toy_tokenizer.TEMPLATE
    served = chat(
        turns("q"),
        ("xy", A[1]),
        prompt=[12, 13, 1, 10, 3],
        chat_template=template,
        chat_template_kwargs={"one": "s", "two": "t"},
    )

    same = Trajectory([served]).tokenize(**TOY, chat_template_kwargs={"two": "t"})
    other = Trajectory([served]).tokenize(**TOY, chat_template_kwargs={"two": "r"})

    assert (same.token_ids[:2].tolist(), same.edited) == ([12, 13], False)
    assert (other.token_ids.tolist(), other.edited) == ([12, 11, 1, 10, 3, 20, 21, 2], True)
    with pytest.raises(TypeError, match="'template' is no option"):
        Trajectory([served]).tokenize(template=template)


def test_calls_without_ids_are_rendered_or_say_what_they_need():
    calls = [chat(turns("q"), ("xy", None), prompt=None), b(prompt=None, reply=("z", None))]

    record = Trajectory(calls).tokenize(**TOY)

    assert record.token_ids.tolist() == AB
    assert not record.mask(TokenFlag.EXACT).any()
    assert len(Trajectory(calls).history().messages) == 4
    with pytest.raises(HistoryError, match=r"no_tokenizer.*Pass base_model="):
        Trajectory(calls).tokenize()


CALL = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
RESULT = {"type": "function_call_output", "call_id": "c", "output": "ok"}
AFTER_THE_TOOL = [1, 10, 3, 25, 2, 40, 3], [22, 2]


def test_the_generations_of_one_response_form_one_record():
    exchange = responses(
        "q", [CALL, RESULT, said("z")], (A[0], [25, 2], [0]), (*AFTER_THE_TOOL, [2])
    )

    record = Trajectory([exchange]).tokenize(**TOY)
    history = Trajectory([exchange]).history()

    assert record.token_ids.tolist() == [1, 10, 3, 25, 2, 40, 3, 22, 2]
    assert trained_ids(record) == [25, 2, 22, 2]
    places = [(source.output_index, source.generation_index) for source in history.sources]
    assert places == [(None, None), (0, 0), (1, None), (2, 1)]
    assert [m["role"] for m in history.to_chat().messages] == [
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    assert history.to_chat().tokenize(**TOY).to_json()["flags"] == record.flags.tolist()


def test_reasoning_that_the_next_generation_did_not_see_splits_a_response():
    output = [{"type": "reasoning", "summary": []}, CALL, RESULT, said("z")]
    exchange = responses("q", output, (A[0], [7, 30, 8, 25, 2], [0, 1]), (*AFTER_THE_TOOL, [3]))

    assert losses(exchange) == [[7, 30, 8, 25, 2], [22, 2]]
    assert [trained_ids(h.tokenize()) for h in Trajectory([exchange]).histories()] == losses(
        exchange
    )


def test_each_prompt_and_choice_of_a_batch_is_a_history():
    choices = [{"token_ids": [token]} for token in (20, 21, 22, 23)]
    batch = Trajectory([completions([[1, 10], [1, 11]], *choices, n=2)])
    short = Trajectory([completions([[1, 10], [1, 11]], *choices[:3], n=2)])
    expected = [[1, 10, 20], [1, 10, 21], [1, 11, 22], [1, 11, 23]]

    assert [r.token_ids.tolist() for r in batch.tokenize(multi_history=True)] == expected
    assert [history.prompt for history in batch.histories()] == expected
    for call in (short.tokenize, short.histories):
        with pytest.raises(HistoryError, match="choices_malformed"):
            call()
    with pytest.raises(HistoryError, match="not_a_sample"):
        Trajectory([completions([1], choices[0], suffix="x")]).tokenize()


@pytest.mark.parametrize("first", [-9, None])
def test_an_echo_keeps_the_prompts_logprobs_and_trains_only_the_sample(first):
    choice = {"token_ids": [20], "logprobs": {"token_logprobs": [first, -2, -0.5]}}

    record = Trajectory([completions([1, 10], choice, echo=True)]).tokenize()

    assert (record.token_ids.tolist(), trained_ids(record)) == ([1, 10, 20], [20])
    np.testing.assert_array_equal(record.logprobs, [first or np.nan, -2, -0.5])


def test_a_hundred_turns_of_fifty_thousand_tokens_are_one_record():
    ids, calls = [], []
    for turn in range(100):
        prompt = [*ids, *[10 + turn] * 490]
        calls.append(completions(prompt, {"token_ids": [20] * 10}))
        ids = [*prompt, *[20] * 10]

    record = Trajectory(calls).tokenize()

    assert (record.token_ids.tolist(), record.loss_mask.sum()) == (ids, 1000)
