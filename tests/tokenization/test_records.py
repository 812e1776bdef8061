import math

import numpy as np
import pytest

from tests.support.draws import A, B, draw, trained_ids
from tokentape.model.exchange import EvidenceProblem, Protocol, Status
from tokentape.tokenization.records import build_records


def test_appended_turns_are_one_record_with_the_flags_that_ids_prove():
    (record,) = build_records([draw(*A), draw(*B)])

    assert record.token_ids.tolist() == [1, 10, 3, 20, 21, 2, 1, 11, 3, 22, 2]
    assert record.flags.tolist() == [1, 1, 1, 23, 23, 31, 1, 1, 1, 23, 31]
    assert record.loss_mask.tolist() == [0, 0, 0, 1, 1, 1, 0, 0, 0, 1, 1]
    np.testing.assert_array_equal(record.logprobs, np.where(record.loss_mask, -0.5, math.nan))
    assert record.split_reason is None


@pytest.mark.parametrize(
    ("draws", "trained"),
    [
        pytest.param(
            [A, B, ([1, 10, 3, 20, 21, 2, 1, 12, 3], [23, 2])],
            [[20, 21, 2, 22, 2], [23, 2]],
            id="branch",
        ),
        pytest.param([A, ([1, 10, 3], [20, 24, 2])], [[20, 21, 2], [20, 24, 2]], id="retry"),
        pytest.param([A, A, B, B], [[20, 21, 2, 22, 2]] * 2, id="equal retries"),
        pytest.param([(*A, [20, 24, 2]), B], [[20, 21, 2, 22, 2], [20, 24, 2]], id="two choices"),
        pytest.param([A, ([1, 10, 3, 29, 2, 1, 11, 3], [22, 2])], [A[1], B[1]], id="retokenized"),
        pytest.param([(A[0], [7, 30, 8, *A[1]]), B], [[7, 30, 8, *A[1]], B[1]], id="no reasoning"),
        pytest.param([A, ([1, 13, 3], [22, 2])], [A[1], B[1]], id="edited"),
        pytest.param([A, ([9, *B[0][1:]], [22, 2])], [A[1], B[1]], id="first id differs"),
        pytest.param([([1, 10, 3], [20]), A, B], [[20], [20, 21, 2, 22, 2]], id="longest wins"),
    ],
)
def test_each_generation_is_trained_once_under_its_own_prompt(draws, trained):
    records = build_records([draw(*ids) for ids in draws])

    assert [trained_ids(record) for record in records] == trained


def test_a_branch_keeps_the_evidence_of_the_turns_that_it_shares():
    records = build_records([draw(*A), draw(*B), draw([*B[0][:-2], 12, 3], [23, 2])])

    assert records[1].flags.tolist() == [1, 1, 1, 23, 23, 31, 1, 1, 1, 23, 31]
    assert [generation.trained for generation in records[1].generations] == [False, True]


def test_a_record_holds_one_model():
    records = build_records([draw(*A), draw(*B, model="judge")])

    assert [(record.model, trained_ids(record)) for record in records] == [
        ("policy", A[1]),
        ("judge", B[1]),
    ]


@pytest.mark.parametrize("status", [Status.ERROR, Status.ABORTED, Status.DISCONNECTED])
def test_a_call_that_did_not_complete_is_never_trained_on(status):
    (record,) = build_records([draw(*A, status=status), draw(*B)])

    assert trained_ids(record) == B[1]


def test_ids_that_fail_their_check_are_not_trained_on():
    doubtful = draw(*A, generation={"evidence_problem": EvidenceProblem.TOKEN_COUNT_MISMATCH})

    assert [trained_ids(record) for record in build_records([doubtful, draw(*B)])] == [B[1]]


@pytest.mark.parametrize(
    ("reported", "expected"),
    [([-1.0], [math.nan] * 3), ([-1.0, -9999.0, -math.inf], [-1.0, math.nan, math.nan])],
)
def test_a_logprob_that_is_not_known_is_nan_and_the_ids_still_count(reported, expected):
    (record,) = build_records([draw(*A, generation={"logprobs": np.array(reported)})])

    np.testing.assert_array_equal(record.logprobs[3:], expected)
    assert trained_ids(record) == A[1]


def test_completions_have_no_assistant_turns_and_keep_an_echoed_prompts_scores():
    scored = {"prompt_logprobs": np.array([-9.0, -2.0])}

    (record,) = build_records(
        [draw([1, 10], [20], protocol=Protocol.COMPLETIONS, generation=scored)]
    )

    assert (record.flags.tolist(), record.logprobs.tolist()) == ([1, 1, 19], [-9, -2, -0.5])


def test_a_record_keeps_its_id_as_it_grows_and_in_any_order_of_arrival():
    first, second = draw(*A), draw(*B)

    assert build_records([first])[0].id == build_records([second, first])[0].id


@pytest.mark.parametrize(
    ("draws", "replaced"),
    [([A, A, B], [0]), ([A, A, A, B], [0, 1]), ([A, B, A], [2]), ([A, B, B], [1]), ([A, A], [0])],
)
@pytest.mark.parametrize("parent", [None, 0, -2])
def test_a_resent_call_whose_draws_are_equal_is_trained_once(draws, replaced, parent):
    exchanges = [draw(*one) for one in draws]
    if parent is not None and draws[-1] is B and draws[parent] is A:
        exchanges[-1].parent_id = exchanges[parent].id  # Grouping may take either draw.

    records = build_records(exchanges)

    unused = [r.generations[-1].exchange_id for r in records if r.purpose == "replaced_retry"]
    assert unused == [exchanges[at].id for at in replaced]
    assert [record.purpose for record in records].count(None) == 1


def test_equal_draws_that_were_made_side_by_side_are_both_trained():
    first = draw(*A)
    beside = draw(*A, started_at=first.started_at + 1)

    assert [record.purpose for record in build_records([first, beside, draw(*B)])] == [None, None]


def test_a_reply_that_a_retry_replaced_is_labelled():
    def purposes(*exchanges):
        return [record.purpose for record in build_records(exchanges)]

    assert purposes(draw(*A), draw(*B), draw(B[0], [23, 2])) == ["replaced_retry", None]
    assert purposes(draw(*A), draw(A[0], [24, 2]), draw(*B)) == [None, None]
    assert purposes(draw(*A), draw(*A, sampling={"seed": 1})) == [None, None]
