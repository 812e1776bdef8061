import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

import tokentape
from tests.support import toy
from tests.support.servers import in_thread, wait_until
from tests.support.toy import user
from tokentape.capture_store.controls import set_controls
from tokentape.capture_store.database import Database

HELLO = [user("Hello")]


def spans(tape, reply):
    (generation,) = tape.exchanges(reply)[0]["generations"]
    ends = {len(generation["token_ids"]): "end"}
    found = generation["weight_versions"]
    return [(s["version"], s["start"], ends.get(s["end"], s["end"])) for s in found]


def meanwhile(upstream, action):
    upstream.answer = toy.answering(lambda _: action() or {"content": "a"})


def signs_of_a_pause(tape):
    families = text_string_to_metric_families(tape.get("/metrics").text)
    gauges = {family.name: family.samples[0].value for family in families if family.samples}
    return {
        tape.api("/control")["paused"],
        tape.get("/readyz").raise_for_status().json()["paused"],
        gauges["tokentape_paused"] == 1,
        gauges["tokentape_pause_seconds"] > 0,
        *("Paused since" in tape.get(f"/ui/{page}").text for page in ("", "groups")),
    }


@pytest.fixture
def client(tape):
    with tokentape.Client(tape.url) as opened:
        opened.set_weight_version(1)
        yield opened


def test_a_call_that_is_left_running_has_every_version_and_no_boundary(tape, upstream, client):
    def update_twice():
        for version in (2, 3):
            client.pause(drain=False)
            client.resume(version)

    meanwhile(upstream, update_twice)

    assert spans(tape, tape.chat(HELLO)) == [("1", 0, None), ("2", None, None), ("3", None, "end")]


def test_a_call_that_ends_before_the_new_weights_are_named_says_so(tape, upstream, client):
    meanwhile(upstream, lambda: client.pause(drain=False))

    reply = tape.chat(HELLO)
    client.resume(2)

    assert spans(tape, reply) == [("1", 0, None), (None, None, "end")]


def test_draining_later_does_not_make_the_weights_certain(tape, upstream, client):
    def pause_twice():
        client.pause(drain=False)
        assert tape.post("/api/v1/pause", json={"timeout": 0}).status_code == 503

    meanwhile(upstream, pause_twice)

    assert spans(tape, tape.chat(HELLO)) == [("1", 0, None), (None, None, "end")]


def test_a_pause_without_an_update_leaves_one_version(tape, upstream, client):
    meanwhile(upstream, lambda: client.pause(drain=False) or client.resume())

    assert spans(tape, tape.chat(HELLO)) == [("1", 0, "end")]


def test_a_pause_shows_everywhere_also_after_a_restart(upstream, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tokentape")
    settings = {"inline": True, "upstream": upstream.url, "data_dir": tmp_path}
    with in_thread(**settings) as tape:
        assert signs_of_a_pause(tape) == {False}
        since = tape.post("/api/v1/pause").json()["pause"]["since"]
        assert signs_of_a_pause(tape) == {True}

    with in_thread(**settings) as tape:
        assert signs_of_a_pause(tape) == {True}
        tape.post("/api/v1/resume")
        assert signs_of_a_pause(tape) == {False}

    assert caplog.text.count(f"Paused since {since}") == 2
    assert caplog.text.count("The pause is over") == 1


def test_a_pause_that_an_earlier_release_stored_still_holds(upstream, start_tape, db_url):
    with closing(Database(db_url)) as database, database.writing() as write:
        set_controls(write, {"paused": True})

    tape = start_tape(upstream=upstream.url, db=db_url)

    assert tape.get("/readyz").json()["paused"]
    assert "<strong>Paused.</strong>" in tape.get("/ui/").text
    assert tape.api("/control")["pause"] == {"since": None, "expires_at": None}


@pytest.mark.parametrize("naming", ["resume", "set_weight_version"])
def test_after_an_expiry_calls_go_on_without_a_version_until_one_is_named(
    tape, upstream, client, start_tape, caplog, naming
):
    # On a loaded machine it may expire before this returns.
    tape.post("/api/v1/pause", json={"expires_in": 0.3})

    held = tape.chat(HELLO, "/t/held")
    restarted = start_tape(upstream=upstream.url)
    unnamed = restarted.chat(HELLO, "/t/unnamed")
    assert signs_of_a_pause(tape) == signs_of_a_pause(restarted) == {False}
    getattr(client, naming)(2)

    for reply in (held, unnamed):
        assert tape.exchanges(reply)[0]["generations"][0]["weight_versions"] is None
    assert "A pause has expired" in caplog.text
    for replica in (tape, restarted, start_tape(upstream=upstream.url)):
        assert spans(tape, replica.chat(HELLO)) == [("2", 0, "end")]


def test_pausing_again_replaces_the_expiry_and_keeps_the_beginning(tape, client):
    client.pause(expires_in=600)
    first = client.control()["pause"]
    client.pause()

    assert first["since"] < first["expires_at"]
    assert client.control()["pause"] == first | {"expires_at": None}


def test_a_pause_that_expires_while_it_drains_is_an_error(tape, upstream, client):
    release = threading.Event()
    meanwhile(upstream, lambda: release.wait(60) and None)

    with ThreadPoolExecutor() as threads:
        threads.submit(tape.chat, HELLO)
        wait_until(lambda: upstream.seen)
        with pytest.raises(tokentape.ApiError, match="expired before"):
            client.pause(expires_in=0.2)
        release.set()


@pytest.mark.parametrize("body", [{"expires_in": 0}, {"expires_in": "1"}, {"drain": "no"}])
def test_a_malformed_pause_is_refused(tape, body):
    refused = tape.post("/api/v1/pause", json=body)

    assert next(iter(body)) in refused.json()["error"]["message"]
    assert not tape.api("/control")["paused"]
