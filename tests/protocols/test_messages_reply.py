import json

import anthropic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import recordings
from tests.support.messages import (
    checked_events,
    checked_message,
    read_by_sdk,
    request,
    text,
    thinking,
    tool_use,
    without_nulls,
)
from tests.support.toy import chunk, user
from tokentape.protocols.chat import ChatAssembler
from tokentape.protocols.messages import MESSAGES

REAL_REPLIES = [
    case
    for case in recordings.all_for("/v1/chat/completions")
    if case.status == 200 and "error" not in case.name and case.request.get("n", 1) == 1
]


TEXT_DELTA = {"type": "text_delta"}


def start(**fields):
    return MESSAGES.translate(request(user("Hi"), **fields), None)


def call(index, arguments, name=None):
    named = {"id": f"c{index}"} if name else {}
    function = {"name": name, "arguments": arguments}
    return chunk(tool_calls=[{"index": index, "function": function} | named])


def translated(chunks, error=None, **fields):
    """Return the stream and the whole response."""
    translation, assembler = start(**fields), ChatAssembler({})
    stream = b""
    for each in chunks:
        assembler.add(each)
        stream += translation.events(each)
    assert b"message_delta" not in stream
    stream += translation.last_events(assembler.response(), error)
    return stream, translation.response(assembler.response(), error)


def assembled(events):
    assembler = MESSAGES.assembler({})
    for event in events:
        assembler.add(event)
    return assembler


def said(message):
    return [
        "".join(block.get(kind, "") for block in message["content"]).strip()
        for kind in ("thinking", "text")
    ] + [(block["id"], block["name"]) for block in message["content"] if "input" in block]


@pytest.mark.parametrize("case", REAL_REPLIES, ids=lambda case: case.name)
def test_every_real_chat_reply_becomes_a_valid_message_that_says_the_same(case):
    if case.is_stream:
        stream, message = translated(case.documents)
        assert without_nulls(assembled(checked_events(stream)).response()) == without_nulls(message)
    else:
        message = start().response(case.documents[0], None)

    parts = [c.get("delta", c.get("message")) for d in case.documents for c in d["choices"]]
    reasoning = "".join(p.get("reasoning") or p.get("reasoning_content") or "" for p in parts)
    calls = [c for part in parts for c in part.get("tool_calls") or [] if c.get("id")]
    assert said(checked_message(message)) == [
        reasoning.strip(),
        "".join(part.get("content") or "" for part in parts).strip(),
        *[(c["id"], c["function"]["name"]) for c in calls],
    ]


def cut(draw, whole):
    cuts = sorted(draw(st.lists(st.integers(0, len(whole)), max_size=3)))
    return [whole[a:b] for a, b in zip([0, *cuts], [*cuts, len(whole)], strict=True)]


WORDS = st.text('a \n"\\\u2028🦩', max_size=6)


@given(st.data(), WORDS, WORDS, st.lists(st.dictionaries(st.just("k"), WORDS), max_size=3))
def test_the_sdk_reads_the_same_reply_however_it_is_cut_or_interleaved(data, hm, words, inputs):
    chunks = [chunk(reasoning=piece) for piece in cut(data.draw, hm)]
    chunks += [chunk(content=piece) for piece in cut(data.draw, words)]
    chunks += [call(index, "", "look") for index in range(len(inputs))]
    pieces = [cut(data.draw, json.dumps(arguments, ensure_ascii=False)) for arguments in inputs]
    order = data.draw(st.permutations([n for n, each in enumerate(pieces) for _ in each]))
    chunks += [call(index, pieces[index].pop(0)) for index in order]

    stream, message = translated([*chunks, chunk("stop")])

    assert message["content"] == [
        *([thinking(hm)] if hm else []),
        *([text(words)] if words.strip() else []),
        *[tool_use(f"c{index}", **arguments) for index, arguments in enumerate(inputs)],
    ]
    assert message["stop_reason"] == ("tool_use" if inputs else "end_turn")
    assert checked_events(stream)
    assert read_by_sdk(stream) == without_nulls(message)


def test_each_piece_is_sent_as_it_arrives_but_for_what_closes_a_call():
    translation = start()
    arriving = [
        (chunk(reasoning_content="Hm"), b'"thinking":"Hm"'),
        (chunk(content="Hi"), b'"text":"Hi"'),
        (call(0, "{", "look"), b'"partial_json":"{"'),
        (call(0, '"a": 1}'), b'"partial_json":"\\"a\\": 1"'),
        (call(1, "{", "look"), b'"partial_json":"}"'),
        (call(1, " "), b'"partial_json":" "'),
    ]

    for each, expected in arriving:
        assert expected in translation.events(each)


def test_a_keep_alive_opens_the_message_once():
    translation = start()

    stream = translation.keep_alive() + translation.keep_alive()
    stream += translation.last_events({"choices": [{"finish_reason": "stop"}]}, None)

    assert stream.count(b"event: ping\n") == 2
    assert len(checked_events(stream)) == 3


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"finish_reason": "stop", "stop_reason": "END"}, ("stop_sequence", "END")),
        ({"finish_reason": "stop", "matched_stop": "END"}, ("stop_sequence", "END")),
        ({"finish_reason": "stop", "matched_stop": 151645}, ("end_turn", None)),
        ({"finish_reason": "length"}, ("max_tokens", None)),
        ({"finish_reason": "content_filter"}, ("refusal", None)),
    ],
)
def test_stop_reasons(choice, expected):
    message = start(stop_sequences=["END"]).response({"choices": [choice]}, None)

    assert (message["stop_reason"], message["stop_sequence"]) == expected


def test_a_call_cut_by_the_limit_keeps_its_text_and_is_not_reported_as_tool_use():
    _, message = translated([call(0, '{"a": ', "look"), chunk("length")])

    assert message["stop_reason"] == "max_tokens"
    assert message["content"] == [tool_use("c0", INVALID_JSON='{"a": ')]


def test_cached_tokens_are_not_counted_twice():
    usage = {"prompt_tokens": 10, "completion_tokens": 3, "reasoning_tokens": 2}
    usage["prompt_tokens_details"] = {"cached_tokens": 8}

    stream, _ = translated([chunk("stop", content="Hi"), {"choices": [], "usage": usage}])

    assert read_by_sdk(stream)["usage"] == {
        "input_tokens": 2,
        "cache_read_input_tokens": 8,
        "cache_creation_input_tokens": 0,
        "output_tokens": 3,
        "output_tokens_details": {"thinking_tokens": 2},
    }


@pytest.mark.parametrize(
    ("last", "error", "kind"),
    [
        (chunk("abort"), None, "overloaded_error"),
        (chunk("error"), None, "api_error"),
        (chunk(), None, "api_error"),
        (chunk("stop"), "Broken", "api_error"),
        ({"error": {"message": "Too long", "code": 400}}, "Too long", "invalid_request_error"),
    ],
)
def test_a_failed_reply_ends_in_an_error_and_its_call_is_never_closed(last, error, kind):
    stream, message = translated([call(0, "{}", "look"), last], error)

    events = checked_events(stream)
    assert [event["type"] for event in events[-2:]] == ["content_block_delta", "error"]
    assert (events[-1]["error"]["type"], message["stop_reason"]) == (kind, None)
    with pytest.raises(anthropic.APIStatusError):
        read_by_sdk(stream)


def test_a_native_stream_with_citations_and_server_tools_is_rebuilt_as_the_sdk_does():
    citation = {"type": "char_location", "cited_text": "x", "document_index": 0}
    citation |= {"start_char_index": 0, "end_char_index": 1}
    search = tool_use("s", "web_search") | {"type": "server_tool_use"}
    blocks = [
        (search, [{"type": "input_json_delta", "partial_json": p} for p in ('{"q"', ": 1}")]),
        ({"type": "redacted_thinking", "data": "x"}, []),
        (text(""), [{"type": "citations_delta", "citation": citation}, text("Hi") | TEXT_DELTA]),
    ]
    opening, *ending = checked_events(translated([chunk("stop")])[0])
    events = [opening]
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    stream = "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events + ending)

    assert not assembled(events).finished
    assert without_nulls(assembled(events + ending).response()) == read_by_sdk(stream.encode())


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("null", {"INVALID_JSON": "null"}),
        (' ["é"]', {"INVALID_JSON": ' ["é"]'}),
        (' {"a": 1}', {"a": 1}),
        (" ", {}),
    ],
)
def test_the_sdk_reads_an_object_from_a_stream_whatever_the_model_wrote(arguments, expected):
    pieces = [call(0, character) for character in arguments]

    stream, whole = translated([call(0, "", "look"), *pieces, call(1, "{}", "look"), chunk("stop")])

    assert read_by_sdk(stream)["content"] == whole["content"]
    assert [block["input"] for block in whole["content"]] == [expected, {}]


@pytest.mark.parametrize(
    ("prefill", "expected"),
    [("High tide is at", text(" noon.")), ("<think>\nIt is", thinking(" noon."))],
)
def test_a_prefills_continuation_is_of_the_prefills_kind(prefill, expected):
    asked = [user("When?"), {"role": "assistant", "content": prefill}]
    chunks = [chunk(reasoning_content=" no"), chunk("stop", reasoning_content="on.")]

    stream, message = translated(chunks, messages=asked)

    assert read_by_sdk(stream)["content"] == message["content"] == [expected]
