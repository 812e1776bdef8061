import pytest

from tests.support import recordings
from tests.support.responses import call, result, said
from tokentape.engines.base import Engine
from tokentape.engines.native import output_indices, read_responses
from tokentape.model.exchange import EvidenceProblem


def entry(prompt, ids, indices):
    tokens = [{"token_id": token_id, "logprob": -0.5} for token_id in ids]
    return {"prompt_token_ids": prompt, "output_tokens": tokens, "output_indices": indices}


FIRST = entry([1, 10, 3], [25, 2], [0])
SECOND = entry([1, 10, 3, 25, 2, 40, 3], [22, 2], [2])
SERVED = {"status": "completed", "output": [call("a"), result("a"), said("Done.")]}


def read(response):
    return read_responses(Engine(), {}, response)


def test_token_generations_are_read_in_order_each_with_its_own_items():
    response = SERVED | {"token_generations": [FIRST, SECOND], "usage": {"output_tokens": 4}}

    first, second = read(response)

    assert (first.token_ids.tolist(), second.token_ids.tolist()) == ([25, 2], [22, 2])
    assert second.prompt_token_ids.tolist() == SECOND["prompt_token_ids"]
    assert (first.finish_reason, second.finish_reason) == ("tool_calls", "stop")
    assert (first.message["tool_calls"][0]["id"], second.message["content"]) == ("a", "Done.")
    assert (first.evidence_problem, second.evidence_problem) == (None, None)
    assert output_indices(response) == [[0], [2]]


def test_an_entry_may_give_plain_lists_and_the_last_may_have_no_items():
    compact = {"prompt_token_ids": [1], "token_ids": [2], "compact_logprobs": [-0.25]}

    _, last = read({"output": [call("a"), result("a")], "token_generations": [FIRST, compact]})

    assert (last.token_ids.tolist(), last.logprobs.tolist()) == ([2], [-0.25])
    assert last.evidence_problem is None


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        ([], "choices_malformed"),
        ("x", "choices_malformed"),
        ([FIRST], "choices_malformed"),
        ([SECOND, FIRST], "choices_malformed"),
        ([FIRST, SECOND | {"output_indices": [0, 2]}], "choices_malformed"),
        ([FIRST, SECOND | {"output_indices": [2, 3]}], "choices_malformed"),
        ([FIRST, SECOND | {"output_indices": [[2]]}], "choices_malformed"),
        ([entry([1], [2], []), SECOND | {"output_indices": [0, 2]}], "choices_malformed"),
        ([FIRST, SECOND | {"token_ids": [23, 2]}], "ids_conflict"),
        ([FIRST, SECOND | {"output_tokens": [{"token_id": "x"}]}], "ids_malformed"),
        ([FIRST, SECOND | {"prompt_token_ids": []}], "prompt_ids_missing"),
    ],
)
def test_unsound_token_generations_are_not_trusted(entries, problem):
    last = read(SERVED | {"token_generations": entries})[-1]

    assert (last.evidence_problem, last.has_exact_ids) == (problem, False)


def test_vllms_ids_are_not_taken_for_one_draw_when_the_server_ran_a_tool():
    (response,) = recordings.load("vllm/qwen3_responses_hello").documents
    assert read(response)[0].evidence_problem is None

    (generation,) = read(response | {"output": [{"type": "mcp_call"}, *response["output"]]})

    assert generation.evidence_problem is EvidenceProblem.CHOICES_MALFORMED


@pytest.mark.parametrize(
    ("status", "finish"), [("incomplete", "length"), ("cancelled", "abort"), ("failed", "error")]
)
def test_a_status_becomes_chats_finish_reason(status, finish):
    assert read({"status": status, "output": []})[0].finish_reason == finish
