"""Each image is stored once, comes back exactly, and goes with the last call that uses it."""

import hashlib
import json
import random

import pytest
import sqlalchemy as sa

from tests.images import seeing
from tests.images.seeing import A, B, C, call, rollout, shows
from tests.support.exports import Store
from tests.support.pictures import encoded, image_part
from tests.support.screenshots import AGENTS
from tests.support.stored import delete_trajectory
from tests.support.vocabularies import folder
from tokentape import Client, NotFoundError
from tokentape.capture_store import queries
from tokentape.capture_store.encoding.cutouts import Cutter
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.capture_store.schema import exchange_bodies, image_uses, images
from tokentape.capture_store.trajectories import restart
from tokentape.model.capture import Capture
from tokentape.model.jsonio import Document

NOISE = [A + random.Random(seed).randbytes(30_000) for seed in range(3)]


def sha256(picture):
    return hashlib.sha256(picture).hexdigest()


def stored(database):
    with database.reading() as connection:
        return sorted(connection.scalars(sa.select(images.c.data)))


def read(database, name):
    with database.reading() as connection:
        return queries.list_exchanges(connection, name)


@pytest.fixture
def store(database, db_url, tmp_path):
    return Store(database, db_url, tmp_path)


def test_every_protocol_keeps_an_image_once_and_gives_the_same_record(
    upstream, start_tape, db_url, database
):
    upstream.answer = seeing.answer
    tape = start_tape(upstream=upstream.url, db=db_url, tokenizer=[str(folder("qwen3.5"))])

    for name, agent in AGENTS.items():
        agent("policy").run(tape, name, NOISE, ["One", "Two", "Three"])

    for name in AGENTS:
        (record,) = tape.records(name)
        assert [(i["sha256"], i["end"] - i["start"]) for i in record["images"]] == [
            (sha256(picture), 4) for picture in NOISE
        ]
        assert all(encoded(p) in json.dumps(tape.exchanges(name)[-1]["request"]) for p in NOISE)
    assert stored(database) == sorted(NOISE)
    with database.reading() as connection:
        rest = connection.scalar(sa.select(sa.func.sum(sa.func.length(exchange_bodies.c.patches))))
        uses = connection.scalar(sa.select(sa.func.count()).select_from(image_uses))
    assert (rest < len(NOISE[0]), uses) == (True, 9)


def body(url, words="Go"):
    part = {"type": "image_url", "image_url": {"url": url}}
    return json.dumps({"messages": [shows(part, words)]}).encode()


URL = image_part(NOISE[0])["image_url"]["url"]
MARKED = "\x07\x00\x06\x01" + sha256(NOISE[0]) + "0"


@pytest.mark.parametrize(
    ("raw", "is_cut"),
    [
        (body(URL), True),
        (body(URL).replace(b"/", rb"\/"), True),
        (body(URL).replace(b"+", rb"\u002B"), True),
        (body(URL, f"As text: {URL}"), True),
        (json.dumps({URL: 1, "messages": []}).encode(), True),
        (body(URL)[:-20], True),
        (body(URL, MARKED), False),
        (body(f"{URL[:99]}\n{URL[99:]}"), False),
        (body(URL[:-3]), False),
        (body(f"{URL}\ud800"), False),
        (body("data:audio/wav;base64,UklGRgAAAABXQVZF"), False),
    ],
    ids=range(11),
)
def test_a_request_comes_back_byte_for_byte_however_its_image_is_spelled(raw, is_cut, store):
    calls = [call(shows("Go"), request_body=Document(raw)) for _ in range(2)]

    store.add("t", *calls)

    assert stored(store.database) == [NOISE[0]] * is_cut
    for exchange in read(store.database, "t"):
        assert exchange.request_body.raw == raw
    assert read(store.database, "t")[0].request == Document(raw).value
    for _ in range(2):  # The second time, from what it has kept.
        assert Ingester(store.database).sections_of(calls[1].id)["request_body"] == raw


def test_an_image_goes_with_the_last_trajectory_that_uses_it(store):
    store.add("one", *rollout(shows(A), shows(B)))
    store.add("two", *rollout(shows(B), shows(C)))

    with store.database.writing() as write:
        delete_trajectory(write, "one")
    assert stored(store.database) == sorted([B, C])

    store.command("prune", "--older-than=0s")
    assert stored(store.database) == []


def test_a_call_keeps_its_images_when_the_one_that_brought_them_is_deleted(store):
    first, second = rollout(shows(A), shows(B))
    store.add("t", first)
    with store.database.writing() as write:
        aside = restart(write, "t", "again")
    second.parent_id, second.started_at = first.id, 2**62
    store.add("t", second)

    with store.database.writing() as write:
        delete_trajectory(write, aside)

    assert [exchange.request for exchange in read(store.database, "t")] == [second.request]
    with store.database.writing() as write:
        delete_trajectory(write, "t")
    assert stored(store.database) == []


def test_an_image_that_goes_while_a_call_is_being_encoded_is_stored_again(store, monkeypatch):
    store.add("old", call(shows(A)))
    cut = Cutter.cut

    def cut_and_delete(self, bodies):
        with store.database.writing() as write:
            delete_trajectory(write, "old")
        return cut(self, bodies)

    monkeypatch.setattr(Cutter, "cut", cut_and_delete)
    Ingester(store.database).ingest([Capture(exchange := call(shows(A)))])

    assert read(store.database, "t")[0].request == exchange.request


def test_calls_that_were_stored_with_their_images_inside_give_them_up_on_rebuild(
    store, monkeypatch
):
    *old, new = calls = rollout(shows(A), shows(B), shows(C))
    with monkeypatch.context() as patch:
        patch.setattr(Cutter, "cut", lambda _, bodies: (bodies, {}))
        store.add("t", *old)
    assert stored(store.database) == []

    store.command("rebuild")
    assert stored(store.database) == sorted([A, B])

    store.add("t", new)
    assert [e.request for e in read(store.database, "t")] == [e.request for e in calls]
    store.command("prune", "--older-than=0s")
    assert stored(store.database) == []


def test_an_image_is_served_inert_and_only_to_the_admin(upstream, start_tape):
    upstream.answer = seeing.answer
    tape = start_tape(upstream=upstream.url, admin_key="admin-key-1234567")
    svg = b'<svg xmlns="http://www.w3.org/2000/svg"><script>alert(1)</script></svg>'
    part = {"type": "image_url", "image_url": {"url": f"data:image/svg+xml;base64,{encoded(svg)}"}}
    reply = tape.chat([shows(A, part)])
    client, admin = Client(tape.url, admin_key="admin-key-1234567"), ("", "admin-key-1234567")
    (record,) = client.records(reply.headers["x-trajectory-id"])

    png, other = (tape.get(f"/api/v1/images/{i.sha256}", auth=admin) for i in record.images)

    assert [client.image(image.sha256) for image in record.images] == [A, svg]
    assert png.headers["content-type"] == "image/png"
    assert other.headers["content-type"] == "application/octet-stream"
    assert other.headers["x-content-type-options"] == "nosniff"
    assert "sandbox" in other.headers["content-security-policy"]
    assert tape.get(f"/api/v1/images/{sha256(A)}").status_code == 401
    assert tape.get("/api/v1/images/nothex", auth=admin).status_code == 400
    with pytest.raises(NotFoundError):
        client.image(sha256(B))


def test_a_bad_image_gets_the_engines_answer_and_no_address_is_fetched(tape, upstream):
    refusal = {"error": {"message": "cannot identify image file"}}
    upstream.answer = lambda seen, reply: reply.send(refusal, 400)
    huge = A[:16] + b"\x7f\xff\xff\xff" * 2 + A[24:]
    urls = ["data:image/png;base64,%%%", f"data:image/png;base64,{encoded(huge)}"]
    urls.append(f"{upstream.url}/picture.png")

    for url in urls:
        reply = tape.chat([shows({"type": "image_url", "image_url": {"url": url}})], "/t/bad")
        assert (reply.status_code, reply.json()) == (400, refusal)

    sent = [e["request"]["messages"][0]["content"][0] for e in tape.exchanges("bad")]
    assert [part["image_url"]["url"] for part in sent] == urls
    assert tape.get("/ui/trajectories/bad").status_code == 200
    assert {seen.path for seen in upstream.seen} == {"/v1/chat/completions"}
