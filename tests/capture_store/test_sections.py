import hashlib
import random
from itertools import islice

import numpy as np
import pytest
import sqlalchemy as sa
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from tests.support.searching import Shelf, call, said
from tests.support.stored import delete_trajectory
from tests.support.toy import user
from tokentape.capture_store import queries
from tokentape.capture_store.database import batches
from tokentape.capture_store.encoding import own
from tokentape.capture_store.encoding.bodies import BodyReader
from tokentape.capture_store.encoding.sections import apply_patch, compress, make_patch, pack
from tokentape.capture_store.schema import exchange_bodies
from tokentape.model.jsonio import Document

BLOCKS = [random.Random(n).randbytes(size) for n, size in enumerate((1, 31, 33, 3000, 9000))]
texts = st.lists(st.sampled_from(BLOCKS), max_size=6).map(b"".join)


@given(texts, texts, texts)
def test_a_patch_turns_any_version_into_any_other(old, new, primer):
    buffer = bytearray(old)

    apply_patch(buffer, make_patch(old, new, primer), lambda: primer)

    assert buffer == new


def test_changes_at_both_ends_of_a_long_text_cost_little():
    body = random.Random(0).randbytes(2_000_000)

    assert len(make_patch(b"10:00" + body, b"10:01" + body[1000:] + b"more")) < 20_000


def test_a_patch_is_not_read_with_another_primer():
    patch = make_patch(b"", BLOCKS[3], BLOCKS[3])

    with pytest.raises(zstandard.ZstdError, match="checksum"):
        apply_patch(bytearray(), patch, lambda: BLOCKS[3][::-1])


@given(texts, st.lists(st.floats()), st.lists(st.integers(0, 1 << 20)))
def test_own_sections_come_back_also_as_earlier_schemas_stored_them(head, logprobs, ids):
    arrays = {"logprobs": np.array(logprobs, "<f8"), "token_ids": np.array(ids, "<i4")}
    sections = {name: values.tobytes() for name, values in arrays.items()} | {"head": head}

    assert own.decode_own(own.encode_own(sections)) == sections
    assert own.decode_own(compress(pack(sections))) == sections


def test_what_stored_data_is_compressed_against_stays_as_it_is():
    sections = {"head": b'{"id":"a","generations":[1]}', "token_ids": b"ids"}
    names = ("response_body", "request_body", "chat_body", "prompt_token_ids", "routed_experts")
    primers = b"|".join([own._HEAD, *(own.primer_of(name, sections) for name in names)])

    assert hashlib.sha256(primers).hexdigest()[:16] == "453f761dfe871790"


def long_replies(*, are_resent=True):
    rng, calls, messages, ids = np.random.default_rng(0), [], [], np.zeros(1, np.int32)
    while True:
        reply, sampled = said(rng.bytes(4000).hex()), rng.integers(1 << 31, size=1000, dtype="i4")
        calls.append(one := call(messages := [*messages, user("go on")], reply))
        one.parent_id = calls[-2].id if calls[1:] else None
        one.response_body = Document.of({"choices": [{"message": reply}]})
        (generation,) = one.generations
        generation.prompt_token_ids, generation.token_ids = ids, sampled
        generation.logprobs = np.zeros(1000)
        if are_resent:
            messages, ids = [*messages, reply], np.concatenate([ids, sampled])
        yield one


def assert_stored(database, name, calls):
    with database.reading() as connection:
        alone = [queries.get_exchange(connection, one.id) for one in calls]
        for found in (alone, queries.list_exchanges(connection, name)):
            for got, sent in zip(found, calls, strict=True):
                assert (got.request, got.response) == (sent.request, sent.response)
                assert got.request_body.raw == sent.request_body.raw
                (ours,), (theirs,) = got.generations, sent.generations
                assert ours.prompt_token_ids.tolist() == theirs.prompt_token_ids.tolist()


@pytest.mark.parametrize("at_once", [1, 6])
def test_a_reply_is_stored_once_though_three_bodies_hold_it(database, at_once):
    calls = list(islice(long_replies(), 6))
    for batch in batches(calls, at_once):
        Shelf(database).add("a", *batch)

    size = sa.func.length(exchange_bodies.c.own) + sa.func.length(exchange_bodies.c.patches)
    with database.reading() as connection:
        assert connection.scalar(sa.select(sa.func.sum(size))) < 6 * 8000 * 1.2
    assert_stored(database, "a", calls)


def test_calls_outlive_those_whose_replies_primed_them(database):
    calls = list(islice(long_replies(), 8))
    for name, pair in zip("abab", batches(calls, 2), strict=True):
        Shelf(database).add(name, *pair)

    with database.writing() as write:
        delete_trajectory(write, "a")

    assert_stored(database, "b", calls[2:4] + calls[6:])


def test_a_short_request_is_not_read_through_every_long_reply_before_it(database):
    calls = list(islice(long_replies(are_resent=False), 100))
    Shelf(database).add("a", *calls)

    with database.reading() as connection:
        assert len(BodyReader(connection, [calls[-1].id])._rows) < 40
