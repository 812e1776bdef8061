import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokentape.protocols import sse


def parse(pieces):
    parser = sse.Parser()
    return [event for piece in pieces for event in parser.feed(piece)] + parser.close()


def payloads(pieces):
    return [(event.name, event.data) for event in parse(pieces) if event.data is not None]


@pytest.mark.parametrize(
    ("stream", "expected"),
    [
        (b"data: a\n\ndata: b\n\n", [(None, b"a"), (None, b"b")]),
        (b"data:a\r\n\r\ndata:b\r\rdata:  c\n\n", [(None, b"a"), (None, b"b"), (None, b" c")]),
        (b"event: x\r\ndata: a\r\ndata: b\r\n\r\n", [(b"x", b"a\nb")]),
        (b": keep-alive\n\ndata: a\n\n", [(None, b"a")]),
        (b"\xef\xbb\xbfdata: a\n\n", [(None, b"a")]),
        ("data: é\u2028\x85\x0c\n\n".encode(), [(None, "é\u2028\x85\x0c".encode())]),
        (b"data: unfinished", [(None, b"unfinished")]),
    ],
)
def test_a_stream_reads_the_same_whole_and_byte_by_byte(stream, expected):
    assert payloads([stream]) == expected
    assert payloads([bytes([byte]) for byte in stream]) == expected


@given(st.lists(st.sampled_from([b"data:", b"event:", b" ", b"x", b":", b"\n", b"\r", b"\xc3"])))
def test_any_split_gives_the_same_events_and_loses_no_byte(pieces):
    assert payloads(pieces) == payloads([b"".join(pieces)])
    assert b"".join(event.raw for event in parse(pieces)) == b"".join(pieces)
