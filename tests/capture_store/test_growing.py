import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.draws import A, draw
from tokentape.capture_store.encoding.parsed_request import ParsedRequest
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.capture_store.queries import list_exchanges
from tokentape.model.capture import Capture
from tokentape.model.jsonio import Document

TEXTS = st.sampled_from(["", "é🦩", '"messages":[', "]}", "\ud800"])
VALUES = st.recursive(
    TEXTS | st.integers(0, 20),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("messages") | TEXTS, inner),
    max_leaves=4,
)
FIELDS = st.dictionaries(st.sampled_from("abc"), VALUES, max_size=2)
MESSAGES = st.lists(VALUES, max_size=3)


@given(FIELDS, MESSAGES, FIELDS, MESSAGES, FIELDS, st.sampled_from([None, 1]), st.booleans())
def test_an_edit_parses_as_the_whole_body_would(before, sent, after, added, then, indent, escapes):
    old, new = (
        json.dumps(
            before | {"messages": messages} | rest, indent=indent, ensure_ascii=escapes
        ).encode(errors="replace")
        for messages, rest in ((sent, after), (sent + added, then))
    )
    head = next(
        (at for at, pair in enumerate(zip(old, new, strict=False)) if len(set(pair)) > 1), 0
    )

    first = ParsedRequest.of(old)
    second = first and first.edited(head, new[head:-1], 1)

    for request, raw in ((first, old), (second, new)):
        assert request is None or json.dumps(request.value) == json.dumps(json.loads(raw))


@pytest.mark.parametrize(
    "raw", [b'{"messages":[1],"messages":[2]}', b'{"a":{"messages":[1]}}', b'{"messages":[1', b"[]"]
)
def test_a_body_of_another_shape_is_left_to_the_plain_parser(raw):
    assert ParsedRequest.of(raw) is None


def test_stored_requests_share_the_messages_that_they_repeat(database):
    messages = [{"role": "user", "content": f"Message {n} " * 9} for n in range(5)]
    sent = [{"model": "m", "messages": messages[:n], "seed": n} for n in (1, 2, 3)]
    sent += [{"messages": messages[1:n]} for n in (4, 5)]
    calls = [draw(*A, request_body=Document(json.dumps(body).encode())) for body in sent]
    Ingester(database).ingest([Capture(call) for call in calls])

    with database.reading() as connection:
        read = [exchange.request for exchange in list_exchanges(connection, "t")]

    assert read == sent
    assert read[2]["messages"][0] is read[0]["messages"][0]
