"""Calls to an upstream that reports only some ids, or none."""

import math

import numpy as np
import pytest

from tests.support.draws import A, B, draw, trained_ids
from tests.support.toy_tokenizer import TEMPLATE, a, b, chat, chat_model
from tokentape import TokenFlag
from tokentape.model.exchange import EvidenceProblem, Protocol
from tokentape.tokenization.composer import tokenize_messages
from tokentape.tokenization.records import build_records
from tokentape.tokenization.templates.catalog import Tokenizers

E, S, ASSISTANT, X, OUTPUT, C = (flag.value for flag in TokenFlag)
AO, NAN = ASSISTANT | OUTPUT, math.nan
NO_IDS = {
    "prompt_token_ids": None,
    "token_ids": None,
    "logprobs": None,
    "stop_tokens": 0,
    "evidence_problem": EvidenceProblem.TOKEN_IDS_MISSING,
}


def build(*exchanges):
    return build_records(exchanges, Tokenizers(chat_model()))


def scored(*pieces):
    """The first piece has the logprob -1, the second -2, and so on."""
    logprobs = -np.arange(1.0, len(pieces) + 1)
    return NO_IDS | {"pieces": [piece.decode("latin-1") for piece in pieces], "logprobs": logprobs}


def test_output_ids_are_kept_and_only_the_prompt_is_rendered():
    missing = {"prompt_token_ids": None, "evidence_problem": EvidenceProblem.PROMPT_IDS_MISSING}

    (record,) = build(a(generation=missing))

    assert record.token_ids.tolist() == [1, 10, 3, 20, 21, 2]
    assert record.flags.tolist() == [0, 0, 0, 23, 23, 31]
    assert record.logprobs[3:].tolist() == [-0.5] * 3
    assert record.attribution_failure == "token_ids_missing"


def test_prompt_ids_are_kept_and_only_the_output_is_rendered():
    (record,) = build(a(generation=NO_IDS | {"prompt_token_ids": np.array([1, 13, 3], np.int32)}))

    assert record.token_ids.tolist() == [1, 13, 3, 20, 21, 2]
    assert record.flags.tolist() == [E, E, E, AO, AO, AO | X]


@pytest.mark.parametrize(
    ("text", "pieces", "ids", "logprobs"),
    [
        pytest.param("xy", [b"x", b"y"], [20, 21], [-1, -2], id="canonical"),
        pytest.param("hello", [b"he", b"llo"], [40, 41], [-1, -2], id="other boundaries"),
        pytest.param("é", [b"\xc3", b"\xa9"], [50, 51], [-1, -2], id="split character"),
        pytest.param("è", [b"\xc3", b"\xa8"], [52], [NAN], id="split where we have one token"),
        pytest.param("xy", [b"w", b"x", b"y"], [20, 21], [-2, -3], id="one run"),
        pytest.param("x", [b"x", b"x"], [20], [NAN], id="two runs"),
        pytest.param("xy", [b"xy"], [20, 21], [NAN, NAN], id="a piece that is no token"),
        pytest.param("xyz", [b" x", b"y", b"z"], [20, 21, 22], [NAN, -2, -3], id="trimmed"),
        pytest.param("xy", [b"x", b"z"], [20, 21], [NAN, NAN], id="other text"),
        pytest.param("xy", [b"x", b"y", b"\xff"], [20, 21], [NAN, NAN], id="invalid bytes"),
    ],
)
def test_logprobs_are_recovered_only_where_that_is_proved(text, pieces, ids, logprobs):
    (record,) = build(a(reply={"content": text}, generation=scored(*pieces)))

    assert record.token_ids.tolist() == [1, 10, 3, *ids, 2]
    np.testing.assert_array_equal(record.logprobs, [NAN, NAN, NAN, *logprobs, NAN])
    assert record.flags.tolist() == [0, 0, 0, *[AO] * len(ids), AO | X]
    assert trained_ids(record) == []


def test_pieces_that_could_stand_in_two_places_of_the_turn_are_not_used():
    (record,) = build(a(reply={"reasoning": "x", "content": "x"}, generation=scored(b"x")))

    assert record.token_ids.tolist() == [1, 10, 3, 7, 20, 8, 20, 2]
    assert np.isnan(record.logprobs).all()


def test_equal_answers_keep_their_own_logprobs():
    first = a(reply={"content": "x"}, generation=scored(b"x"))
    again = scored(b"x") | {"logprobs": np.array([-7.0])}
    second = b(request=chat("q", "x", "r"), reply={"content": "x"}, generation=again)

    (record,) = build(first, second)

    assert record.logprobs[record.token_ids == 20].tolist() == [-1, -7]


def test_a_turn_without_ids_continues_one_that_has_them():
    (record,) = build(a(), b(generation=NO_IDS))

    assert record.token_ids.tolist() == B[0] + B[1]
    assert record.flags.tolist() == [E, E, E, 23, 23, 31, 0, 0, 0, AO, AO | X]
    assert (trained_ids(record), record.content_attribution_complete) == (A[1], False)


def test_a_turn_without_ids_never_costs_an_earlier_draw_its_loss():
    otherwise = np.array([1, 13, 3, 20, 21, 2, 1, 11, 3, 22, 2, 1, 12, 3], np.int32)
    first, second = a(), b(generation=NO_IDS)
    third = draw(
        *A,
        request=chat("q", "xy", "r", "z", "s"),
        reply={"content": "w"},
        generation=NO_IDS | {"prompt_token_ids": otherwise},
    )

    records = build(first, second, third)

    assert [token for record in records for token in trained_ids(record)] == A[1]


def test_an_edited_answer_starts_another_record():
    _, record = build(a(generation=NO_IDS), b(request=chat("q", "w", "r"), generation=NO_IDS))

    assert record.token_ids.tolist() == [1, 10, 3, 23, 2, 1, 11, 3, 22, 2]
    assert record.split_reason.kind == "reply_edited"


def test_a_reply_that_was_cut_off_gets_no_terminator():
    (record,) = build(a(generation=NO_IDS | {"finish_reason": "length"}))

    assert record.token_ids.tolist() == [1, 10, 3, 20, 21]


@pytest.mark.parametrize("problem", [EvidenceProblem.IDS_MALFORMED, EvidenceProblem.IDS_CONFLICT])
def test_bad_ids_are_not_replaced_by_a_guess(problem):
    assert build(a(generation=NO_IDS | {"evidence_problem": problem})) == []


def test_a_completion_is_output_but_neither_assistant_nor_content():
    fields = {"request": {"prompt": "q"}, "reply": {"content": "xy"}}

    (record,) = build(
        draw(*A, protocol=Protocol.COMPLETIONS, generation=scored(b"x", b"y"), **fields)
    )

    assert (record.token_ids.tolist(), record.flags.tolist()) == ([10, 20, 21], [0, OUTPUT, OUTPUT])
    assert record.logprobs[1:].tolist() == [-1, -2]
    assert record.attribution_failure == "raw_completions"


def test_a_plain_message_list_has_content_but_no_evidence():
    record = tokenize_messages(chat("q", "xy"), {}, Tokenizers(chat_model()), model="toy")

    assert record.token_ids.tolist() == A[0] + A[1]
    assert record.flags.tolist() == [0, C, 0, ASSISTANT | C, ASSISTANT | C, ASSISTANT | X | C]


def test_logprobs_outlast_a_template_that_trims_the_reply():
    trimming = chat_model(TEMPLATE.replace("{{ m.content }}", "{{ m.content | trim }}"))
    call = a(reply={"content": "xy\n"}, generation=scored(b"x", b"y", b"\n"))

    (record,) = build_records([call], Tokenizers(trimming))

    assert record.token_ids[3:].tolist() == [20, 21, 2]
    assert record.logprobs[3:5].tolist() == [-1, -2]


def test_a_refusal_beside_content_is_kept_with_its_logprobs():
    (record,) = build(a(reply={"content": "x", "refusal": "y"}, generation=scored(b"x", b"y")))

    assert record.token_ids[3:].tolist() == [20, 21, 2]
    assert record.logprobs[3:5].tolist() == [-1, -2]
