import json
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.support.draws import A, B, draw
from tests.support.toy import user
from tokentape.formats.registry import Format, FormatOptions, Shaper, json_parts
from tokentape.formats.selection import Baseline, FormatError, Include, TrajectoryData
from tokentape.model.exchange import EvidenceProblem, Protocol
from tokentape.model.trajectory import TrajectoryInfo
from tokentape.tokenization.records import build_records

TOKENS = [1, 10, 3, 20, 21, 2, 1, 11, 3, 22, 2]
MASK = [0, 0, 0, 1, 1, 1, 0, 0, 0, 1, 1]
LOGPROBS = [-0.5 * bit for bit in MASK]
RL = [format for format in Format if format.is_rl]


def source_of(*exchanges, **labels):
    info = TrajectoryInfo(**{"id": "t", "run": "r", "group": "g", "reward": 1.0} | labels)
    return TrajectoryData(info, build_records(exchanges), {e.id: e for e in exchanges}, 0.25)


def shape(format, source, **options):
    shaped = Shaper(FormatOptions(Format(format), **options)).shape(source)
    return [json.loads(b"".join(json_parts(row))) for row in shaped.rows], dict(shaped.left_out)


def row_of(format, **fields):
    (row,), left_out = shape(format, source_of(draw(*A, **fields), draw(*B, **fields)))
    assert not left_out
    return row


def labelled(row):
    return [token for token in row["labels"] if token != -100]


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        ("records", {"token_ids": TOKENS, "loss_mask": MASK}),
        ("trl-sft", {"input_ids": TOKENS}),
        ("trl-sft", {"labels": [-100, -100, -100, 20, 21, 2, -100, -100, -100, 22, 2]}),
        ("trl-grpo", {"prompt_ids": TOKENS[:3], "completion_ids": TOKENS[3:]}),
        ("trl-grpo", {"logprobs": LOGPROBS[3:], "env_mask": MASK[3:], "advantage": 0.25}),
        ("verl", {"prompt_ids": TOKENS[:3], "response_ids": TOKENS[3:], "reward_score": 1}),
        ("verl", {"response_mask": MASK[3:], "response_logprobs": LOGPROBS[3:]}),
        ("slime", {"tokens": TOKENS, "response_length": 8, "loss_mask": MASK[3:]}),
        ("slime", {"rollout_log_probs": LOGPROBS[3:], "status": "completed"}),
        ("tinker", {"model_input": {"chunks": [{"type": "encoded_text", "tokens": TOKENS[:-1]}]}}),
    ],
)
def test_two_turns_take_each_trainers_shape(format, expected):
    row = row_of(format)

    assert {name: row[name] for name in expected} == expected


def test_tinkers_inputs_are_shifted_by_one():
    inputs = row_of("tinker")["loss_fn_inputs"]

    assert {name: tensor["data"] for name, tensor in inputs.items()} == {
        "target_tokens": TOKENS[1:],
        "logprobs": LOGPROBS[1:],
        "advantages": [0.25 * bit for bit in MASK[1:]],
    }


@pytest.mark.parametrize(
    ("protocol", "kind", "sdk_type"),
    [
        (Protocol.CHAT, "chat_completions", ChatCompletion),
        (Protocol.MESSAGES, "chat_completions", ChatCompletion),
        (Protocol.COMPLETIONS, "completions", Completion),
    ],
)
def test_arts_calls_are_the_sdks_types_with_ids(protocol, kind, sdk_type):
    calls = row_of("art", protocol=protocol)["exchanges"][kind]

    choices = [sdk_type.model_validate(call["response"]).choices[0] for call in calls]
    assert [(choice.prompt_token_ids, choice.token_ids) for choice in choices] == [A, B]


def test_art_sees_a_reply_that_was_sent_back_with_nulls_as_the_same_message():
    resent = {"role": "assistant", "content": "A", "refusal": None, "tool_calls": []}
    first = draw(*A, request={"messages": [user("Go")]}, reply={"content": "A", "audio": None})
    second = draw(*B, request={"messages": [user("Go"), resent, user("More")]})

    (row,), _ = shape("art", source_of(first, second))

    one, two = row["exchanges"]["chat_completions"]
    assert two["request"]["messages"][1] == one["response"]["choices"][0]["message"]


@pytest.mark.parametrize("format", sorted(set(Format) - {Format.DPO, Format.ATIF}))
def test_every_row_names_its_trajectory_and_group(format):
    (row,), _ = shape(format, source_of(draw(*A), revision=7))

    names = ("trajectory_id", "run", "group", "reward", "revision")
    assert [row[name] for name in names] == ["t", "r", "g", 1, 7]


def test_slime_tells_rollouts_and_groups_apart_and_marks_a_cut_reply():
    cut = draw(A[0], [20, 21], [20, 22], generation={"finish_reason": "length"})

    rows = [
        *shape("slime", source_of(cut))[0],
        *shape("slime", source_of(draw(*A), id="u"))[0],
        *shape("slime", source_of(draw(*A), id="v", run="other"))[0],
    ]

    def pattern(name):
        values = [row[name] for row in rows]
        return list(map(values.index, values))

    assert pattern("index") == [0, 1, 2, 3]
    assert pattern("rollout_id") == [0, 0, 2, 3]
    assert pattern("group_index") == [0, 0, 0, 3]
    assert [row["status"] for row in rows] == ["truncated"] * 2 + ["completed"] * 2


def test_a_row_whose_turns_differ_in_policy_says_so():
    def sampled(turn, version, mode, temperature):
        versions = {"weight_versions": [{"version": version, "start": 0, "end": len(turn[1])}]}
        sampling = {"temperature": temperature}
        return draw(*turn, generation=versions, logprobs_mode=mode, sampling=sampling)

    source = source_of(sampled(A, "1", "raw", 1), sampled(B, "2", "processed", 0.5))
    (row,), _ = shape("trl-grpo", source)

    assert row["weight_versions"] == ["1", "2"]
    assert row["logprobs_mode"] == "unknown"
    assert row["sampling"] == [{"temperature": 1}, {"temperature": 0.5}]


def _edited():
    source = source_of(draw(*A))
    source.records[0].edited = True
    return source


def _rendered():
    source = source_of(draw(*A))
    source.records[0].flags[1] = 0
    return source


def _unscored():
    lacking = {"logprobs": None, "evidence_problem": EvidenceProblem.LOGPROBS_MISSING}
    return source_of(draw(*A, generation=lacking))


@pytest.mark.parametrize(
    ("reason", "make"),
    [
        ("gap", lambda: source_of(draw(*A), has_gap=True)),
        ("edited", _edited),
        ("inexact", _rendered),
        ("logprobs_missing", _unscored),
    ],
)
def test_what_is_not_on_policy_is_left_to_sft(reason, make):
    for format in RL:
        assert shape(format, make()) == ([], {reason: 1})
    assert list(map(labelled, shape("trl-sft", make())[0])) == [A[1]]


@pytest.mark.parametrize("format", [*RL, Format.TRL_SFT])
@pytest.mark.parametrize(
    ("reason", "include", "odd"),
    [
        ("side_call", Include.SIDE_CALLS, lambda: draw([1, 12, 3], [30, 2], purpose="title")),
        ("replaced_retry", Include.RETRIES, lambda: draw(A[0], [30, 2])),
    ],
)
def test_the_unwanted_is_left_out_unless_asked_for(format, reason, include, odd):
    source = source_of(odd(), draw(*A))

    def count(rows):
        return len(rows[0]["exchanges"]["chat_completions"] if format == "art" else rows)

    rows, left_out = shape(format, source)
    assert (count(rows), left_out) == (1, {reason: 1})
    rows, left_out = shape(format, source, include=frozenset([include]))
    assert (count(rows), left_out) == (2, {})


def test_a_side_call_at_the_end_of_a_record_gets_no_loss():
    (row,), _ = shape("trl-grpo", source_of(draw(*A), draw(*B, purpose="compaction")))

    assert row["env_mask"] == [1, 1, 1, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("format", RL)
def test_rl_rows_are_of_one_model(format):
    source = source_of(draw(*A), draw([1, 12, 3], [30, 2], model="judge"))

    with pytest.raises(FormatError, match="'policy' and 'judge'"):
        shape(format, source)
    rows, left_out = shape(format, source, model="judge")
    assert ([row["model"] for row in rows], left_out) == (["judge"], {"other_model": 1})


def test_tinker_needs_an_advantage():
    source = source_of(draw(*A))
    source.advantage = None

    assert shape("tinker", source) == ([], {"no_advantage": 1})


def test_a_long_record_is_left_out_whole_and_passes_its_shared_turn_on():
    source = source_of(draw(*A), draw(B[0], [23] * 9 + [2], B[1]))

    rows, left_out = shape("trl-sft", source, max_tokens=len(TOKENS))

    assert list(map(labelled, rows)) == [A[1] + B[1]]
    assert left_out == {"too_long": 1}


@given(st.lists(st.integers(0, 20), min_size=1, max_size=8), st.integers(4, 30))
def test_under_any_limit_each_generation_that_fits_is_trained_once(parents, limit):
    contexts, exchanges = [[]], []
    for number, parent in enumerate(parents, 100):
        prompt = [*contexts[parent % len(contexts)], 1, number + 100, 3]
        exchanges.append(draw(prompt, [number, 2]))
        contexts.append([*prompt, number, 2])
    source = source_of(*exchanges)

    rows, left_out = shape("trl-sft", source, max_tokens=limit)

    fitting = [r.token_ids.tolist() for r in source.records if len(r.token_ids) <= limit]
    assert [row["input_ids"] for row in rows] == fitting
    assert left_out.get("too_long", 0) == len(source.records) - len(fitting)
    trained = Counter(token for row in rows for token in labelled(row) if token != 2)
    assert trained == {token: 1 for ids in fitting for token in ids if 100 <= token < 200}


def test_top_logprobs_follow_the_trained_tokens():
    def with_top(prompt, *outputs):
        exchange = draw(prompt, *outputs)
        for generation in exchange.generations:
            generation.top_token_ids = np.stack([generation.token_ids] * 2, axis=1)
            generation.top_logprobs = -generation.top_token_ids / 100
        return exchange

    rows, _ = shape("trl-sft", source_of(with_top(*A), with_top(B[0], B[1], [23, 2])))

    assert list(map(labelled, rows)) == [A[1] + B[1], [23, 2]]
    for row in rows:
        assert row["top_token_ids"] == [[token] * 2 for token in labelled(row)]
        assert row["top_logprobs"] == [[-token / 100] * 2 for token in labelled(row)]


def test_chat_rows_weigh_each_reply_once():
    def said(text, **more):
        return {"role": "assistant", "content": text} | more

    def call(number, messages, text):
        request = {"messages": messages, "tools": [{"type": "function"}]}
        return draw([1, number, 3], [20, 2], request=request, reply={"content": text})

    opening = [user("Example"), said("Given"), user("Go")]
    source = source_of(
        call(10, opening, "A"),
        call(11, [*opening, said("A"), user("Left")], "B"),
        call(12, [*opening, said("A"), user("Right")], "C"),
    )

    rows, _ = shape("openai", source)

    start = [user("Example"), said("Given", weight=0), user("Go")]
    assert [row["messages"] for row in rows] == [
        [*start, said("A", weight=1), user("Left"), said("B", weight=1)],
        [*start, said("A", weight=0), user("Right"), said("C", weight=1)],
    ]
    assert rows[0]["tools"] == [{"type": "function"}]
    assert shape("openai", source, max_tokens=4) == ([], {"too_long": 2})


def test_advantages_are_rewards_less_the_mean_and_may_be_scaled():
    baseline = Baseline.of([0.0, 2.0, 4.0])

    assert baseline.advantage(0.0) == -2
    assert baseline.advantage(0.0, scaled=True) == pytest.approx(-1, abs=1e-5)
    assert Baseline.of([0.1] * 3).advantage(0.1, scaled=True) == 0


@pytest.mark.parametrize("signs", [(1, -1), (1, *[-1] * 9)], ids=["deviation", "advantage"])
def test_rewards_whose_spread_no_float_holds_have_no_baseline(signs):
    assert Baseline.of([sign * sys.float_info.max for sign in signs]) is None
    assert Baseline.of([sign * 1e307 for sign in signs]).advantage(1e307) >= 1e307


def test_tinker_leaves_out_an_advantage_that_its_tensor_cannot_hold():
    source = source_of(draw(*A))
    source.advantage = -1e39

    assert shape("tinker", source) == ([], {"no_advantage": 1})
    assert shape("verl", source)[0][0]["advantage"] == -1e39
