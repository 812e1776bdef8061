import tracemalloc

import pytest

from tokentape.protocols.chat import ChatAssembler
from tokentape.protocols.choices import choice_count


def message_from(*deltas):
    assembler = ChatAssembler({})
    for delta in deltas:
        assembler.add({"choices": [{"index": 0, "delta": delta}]})
    return assembler.response()["choices"][0]["message"]


def fragment(arguments, name=None, **fields):
    return {"function": {"name": name, "arguments": arguments}} | fields


def calls(message):
    return [(call["id"], *call["function"].values()) for call in message["tool_calls"]]


def test_content_reasoning_and_refusal_are_joined():
    message = message_from(
        {"role": "assistant", "reasoning": "a", "content": None},
        {"role": "assistant", "reasoning": "b", "content": "c", "refusal": "n"},
        {"content": "c", "refusal": "o"},
    )

    assert message == {"role": "assistant", "reasoning": "ab", "content": "cc", "refusal": "no"}


def test_two_fragments_of_one_call_in_one_chunk_are_both_kept():
    first = [fragment("{", "f", index=0, id="a"), fragment('"x"', index=0)]
    second = [fragment("{}", "g", index=1, id="b"), fragment(":1}", "f", index=0, id="a")]

    message = message_from({"tool_calls": first}, {"tool_calls": second})

    assert calls(message) == [("a", "f", '{"x":1}'), ("b", "g", "{}")]


def test_calls_without_an_index_are_told_apart_by_id():
    fragments = [fragment("{", "f", id="a"), fragment("}"), fragment("{}", "f", id="b")]

    message = message_from(*({"tool_calls": [piece]} for piece in fragments))

    assert calls(message) == [("a", "f", "{}"), ("b", "f", "{}")]


def test_a_reply_is_finished_only_when_every_choice_is():
    assembler = ChatAssembler({"n": 2})
    states = []
    for index in (1, 0):
        assembler.add({"choices": [{"index": index, "delta": {}, "finish_reason": "stop"}]})
        states.append(assembler.finished)

    assert states == [False, True]


def test_a_long_reply_keeps_every_logprob_in_little_memory():
    def chunk(n):
        entry = {"token": f"t{n}", "logprob": -n / 7, "bytes": [116, n % 256], "top_logprobs": []}
        return {"choices": [{"delta": {"content": "t"}, "logprobs": {"content": [entry]}}]}

    assembler, count = ChatAssembler({}), 10_000
    tracemalloc.start()
    for n in range(count):
        assembler.add(chunk(n))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    entries = assembler.response()["choices"][0]["logprobs"]["content"]
    assert entries == [chunk(n)["choices"][0]["logprobs"]["content"][0] for n in range(count)]
    assert held / count < 200


@pytest.mark.parametrize(
    ("n", "count"), [(2, 2), (2.0, 2), ("2", 2), (None, 1), (0, 1), ("two", 1), ("nan", 1)]
)
def test_choices_are_counted_as_an_engine_reads_n(n, count):
    assert choice_count({"n": n}) == count
