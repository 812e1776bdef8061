import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import recordings
from tokentape.protocols.chat import ChatAssembler
from tokentape.protocols.choices import ChoicesAssembler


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


def assembled(chunks, add):
    assembler = ChatAssembler({})
    try:
        for chunk in json.loads(json.dumps(chunks)):
            add(assembler, chunk)
            for choice in chunk["choices"]:  # As the relay does, to hide the evidence.
                choice["logprobs"] = choice["token_ids"] = None
        return assembler.response(), assembler.finished
    except (TypeError, AttributeError) as error:
        return type(error)


def some_of(**fields):
    return st.fixed_dictionaries({}, optional=fields)


TEXTS = st.sampled_from(["a", "b", "", None])
LISTS = st.sampled_from([[1], [2, 3], [], None, "", 7])
CALLS = some_of(
    index=st.integers(0, 1),
    id=TEXTS,
    function=some_of(name=TEXTS, arguments=TEXTS),
    custom=some_of(input=TEXTS),
)
CHOICES = some_of(
    index=st.integers(0, 1),
    delta=some_of(
        role=TEXTS, content=TEXTS, reasoning=TEXTS, tool_calls=st.lists(CALLS, max_size=2)
    ),
    logprobs=st.none() | some_of(content=LISTS, refusal=LISTS),
    token_ids=LISTS,
    response_token_ids=LISTS,
    finish_reason=st.sampled_from([None, "stop"]),
)


@settings(max_examples=1000, derandomize=True, deadline=None)
@given(st.lists(CHOICES, min_size=1, max_size=2), st.lists(st.integers(0, 1), max_size=6))
def test_the_short_way_for_repeating_chunks_gives_what_the_long_way_does(kinds, order):
    chunks = [{"choices": [kinds[n % len(kinds)]]} for n in [0, 0, 0, *order]]

    assert assembled(chunks, ChatAssembler.add) == assembled(chunks, ChoicesAssembler.add)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_real_chunks_take_the_short_way_to_the_same_response(engine, monkeypatch):
    chunks = recordings.load(f"{engine}/qwen3_chat_tool_turn1_stream").documents
    expected = assembled(chunks, long_way := ChoicesAssembler.add)
    long = []
    monkeypatch.setattr(ChoicesAssembler, "add", lambda *both: long.append(long_way(*both)))

    assert assembled(chunks, ChatAssembler.add) == expected
    assert len(long) < len(chunks)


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
