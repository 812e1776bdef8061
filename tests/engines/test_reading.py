import math

import numpy as np
import pytest

from tests.support import recordings
from tokentape.engines.base import Engine
from tokentape.engines.reading import read_generations
from tokentape.engines.registry import ENGINES
from tokentape.model.exchange import Protocol


def entries(*logprobs, tokens=None):
    names = tokens or ["x"] * len(logprobs)
    return {"content": [{"token": t, "logprob": p} for t, p in zip(names, logprobs, strict=True)]}


def read_chat(usage=(3, 2), prompt=(1, 10, 3), **changes):
    choice = {"index": 0, "token_ids": [20, 2], "logprobs": entries(-1, -2)} | changes
    response = {"choices": [choice], "prompt_token_ids": list(prompt)}
    if usage:
        response["usage"] = {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
    return read_generations(Engine(), Protocol.CHAT, {}, response)[0]


def read_completions(request, *choices):
    numbered = [{"index": index} | choice for index, choice in enumerate(choices)]
    return read_generations(Engine(), Protocol.COMPLETIONS, request, {"choices": numbered})


@pytest.mark.parametrize(
    ("changes", "problem", "has_exact_ids"),
    [
        ({}, None, True),
        ({"token_ids": None}, "token_ids_missing", False),
        ({"token_ids": []}, "token_ids_missing", False),
        ({"prompt": []}, "prompt_ids_missing", False),
        *(
            ({"token_ids": ids}, "ids_malformed", False)
            for ids in ([20, True], [20, 2.0], [20, -1], [20, "2"], [20, 2**40], "ab")
        ),
        ({"logprobs": entries(-1, tokens=["token_id:x"])}, "ids_malformed", False),
        (
            {"logprobs": entries(-1, -2, tokens=["token_id:20", "token_id:3"])},
            "ids_conflict",
            False,
        ),
        ({"prompt_token_ids": [1, 11, 3]}, "ids_conflict", False),
        ({"usage": (3, 5)}, "token_count_mismatch", False),
        ({"usage": (4, 2)}, "prompt_count_mismatch", False),
        ({"usage": None, "logprobs": entries(-1)}, "token_count_mismatch", False),
        ({"index": -1}, "choices_malformed", False),
        ({"logprobs": entries(-1)}, "logprob_count_mismatch", True),
        ({"logprobs": None}, "logprobs_missing", True),
        *(
            ({"logprobs": entries(-1, value)}, "logprobs_not_finite", True)
            for value in (None, math.nan, -math.inf, -9999.0)
        ),
    ],
)
def test_ids_and_logprobs_are_judged_apart(changes, problem, has_exact_ids):
    generation = read_chat(**changes)

    assert (generation.evidence_problem, generation.has_exact_ids) == (problem, has_exact_ids)


def test_ids_are_read_from_the_logprob_entries_where_there_is_no_list():
    generation = read_chat(
        token_ids=None, logprobs=entries(-1, -2, tokens=["token_id:20", "token_id:22"])
    )

    assert generation.token_ids.tolist() == [20, 22]
    assert generation.evidence_problem is None


@pytest.mark.parametrize(
    ("case", "stop_tokens"),
    [
        ("vllm/smol_chat_evidence", 1),
        ("vllm/smol_chat_length", 0),
        ("vllm/smol_chat_stop", 2),  # "ance is" reaches over " France" and " is".
        ("sglang/qwen3_chat_sglext", 1),
        ("sglang/qwen3_chat_stop", 2),
        ("sglang/qwen3_chat_length", 0),
    ],
)
def test_a_stop_is_marked_only_where_the_engine_proves_it(case, stop_tokens):
    recording = recordings.load(case)
    engine = ENGINES[recording.engine]()

    (generation,) = read_generations(engine, Protocol.CHAT, recording.request, *recording.documents)

    assert generation.stop_tokens == stop_tokens


def test_an_unknown_engine_may_have_left_out_the_eos():
    assert read_chat(finish_reason="stop").stop_tokens == 0


def test_each_choice_of_a_batch_gets_its_own_prompt():
    choices = [{"token_ids": [n]} for n in (20, 21, 22, 23)]
    request = {"prompt": [[1, 10], [1, 11]], "n": 2}

    found = read_completions(request, *choices)

    assert [[*g.prompt_token_ids, *g.token_ids] for g in found] == [
        [1, 10, 20],
        [1, 10, 21],
        [1, 11, 22],
        [1, 11, 23],
    ]
    short = read_completions(request, *choices[:3])
    assert {generation.evidence_problem for generation in short} == {"choices_malformed"}


@pytest.mark.parametrize(("token_ids", "first"), [([20], -9), ([20], None), ([1, 10, 20], None)])
def test_an_echoed_prompt_is_scored_but_not_sampled(token_ids, first):
    choice = {"token_ids": token_ids, "logprobs": {"token_logprobs": [first, -2, -0.5]}}

    (generation,) = read_completions({"prompt": [1, 10], "echo": True}, choice)

    assert (generation.token_ids.tolist(), generation.logprobs.tolist()) == ([20], [-0.5])
    np.testing.assert_array_equal(generation.prompt_logprobs, [first or math.nan, -2])


def test_an_output_that_begins_like_its_prompt_is_not_cut():
    choice = {"token_ids": [1, 10, 20], "logprobs": {"token_logprobs": [None, -2, -1, -1, -1]}}

    (generation,) = read_completions({"prompt": [1, 10], "echo": True}, choice)

    assert generation.token_ids.tolist() == [1, 10, 20]
