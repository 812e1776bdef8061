"""No agent may run a call that the model did not finish, even if a parser has closed its JSON."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import messages, responses
from tests.support.toy import chunk, user
from tokentape.protocols.chat import ChatAssembler
from tokentape.protocols.messages import MESSAGES
from tokentape.protocols.responses import RESPONSES

WHOLE = '{"path": "a"}'
ARGUMENTS = st.sampled_from(
    ["", "{}", '{"text": "half"}', '{"text": "f() {}"}\n', '{"a": [{"b": 1}] }', '{"text": "ha']
)
ENDINGS = st.sampled_from(
    [
        {"finish_reason": "length"},
        {"finish_reason": "repetition"},
        {"finish_reason": "content_filter"},
        {"finish_reason": "tool_calls", "matched_stop": "END"},
        {"finish_reason": "stop", "stop_reason": "END"},
    ]
)
SIZES = st.integers(1, 30)
TOOLS = [responses.PATCH_TOOL, {"type": "tool_search", "execution": "client"}]


def two_calls(name, arguments, size, ending):
    def fragment(index, text, name=None):
        return chunk(tool_calls=[{"index": index, "function": {"name": name, "arguments": text}}])

    pieces = [fragment(1, arguments[at : at + size]) for at in range(0, len(arguments), size)]
    last = {"choices": [{"index": 0, "delta": {}} | ending]}
    return [fragment(0, WHOLE, "look"), fragment(1, "", name), *pieces, chunk(content="\n"), last]


def translated(wire, request, chunks):
    """Return the stream, and the response of the same call unstreamed."""
    translation, assembler = wire.translate(request, None), ChatAssembler({})
    for each in chunks:
        assembler.add(each)
    stream = b"".join(map(translation.events, chunks))
    translation.response(assembler.response(), None)
    stream += translation.last_events(assembler.response(), None)
    return stream, wire.translate(request, None).response(assembler.response(), None)


def assert_broken(arguments):
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments or "{}")


@given(ARGUMENTS, SIZES, ENDINGS)
def test_messages(arguments, size, ending):
    asked = messages.request(user("Hi"), stop_sequences=["END"])

    stream, whole = translated(MESSAGES, asked, two_calls("write", arguments, size, ending))

    deltas = [e for e in messages.checked_events(stream) if e["type"] == "content_block_delta"]
    first, last = (
        "".join(e["delta"]["partial_json"] for e in deltas if e["index"] == n) for n in (0, 1)
    )
    assert first == WHOLE
    assert_broken(last)
    assert [list(block["input"]) for block in whole["content"]] == [["path"], ["INVALID_JSON"]]


def test_a_stop_sequence_inside_the_only_call_is_not_reported_as_tool_use():
    asked = messages.request(user("Hi"), stop_sequences=["END"])
    ending = {"finish_reason": "tool_calls", "matched_stop": "END"}

    stream, whole = translated(MESSAGES, asked, two_calls("write", WHOLE, 30, ending)[1:])

    assert messages.read_by_sdk(stream)["stop_reason"] == whole["stop_reason"] == "stop_sequence"


@given(ARGUMENTS, SIZES, ENDINGS)
def test_a_function_call_of_responses(arguments, size, ending):
    chunks = two_calls("write", arguments, size, ending)

    stream, whole = translated(RESPONSES, {"input": "Hi"}, chunks)

    events = responses.checked_events(stream)
    done = [e["item"] for e in events if e["type"] == "response.output_item.done"]
    for first, last in (done, events[-1]["response"]["output"], whole["output"]):
        assert (first["status"], first["arguments"]) == ("completed", WHOLE)
        assert last["status"] == "incomplete"
        assert_broken(last["arguments"])
    assert "".join(e.get("delta", "") for e in events) == WHOLE + done[1]["arguments"]


@given(st.sampled_from(["patch", "tool_search"]), SIZES, ENDINGS)
def test_a_call_of_responses_that_has_no_json_to_break_is_withheld(name, size, ending):
    chunks = two_calls(name, '{"input": "rm -r build/"}', size, ending)

    stream, whole = translated(RESPONSES, {"input": "Hi", "tools": TOOLS}, chunks)

    events = responses.checked_events(stream)
    assert {e["output_index"] for e in events if e["type"].endswith(".done")} == {0}
    for output in (events[-1]["response"]["output"], whole["output"]):
        assert [item["name"] for item in output] == ["look"]


def test_a_call_that_text_follows_is_whole():
    chunks = two_calls("write", WHOLE, 30, {"finish_reason": "length"})
    chunks.insert(-1, chunk(content="And then"))

    stream, _ = translated(MESSAGES, messages.request(user("Hi")), chunks)

    assert messages.read_by_sdk(stream)["content"][1]["input"] == {"path": "a"}
