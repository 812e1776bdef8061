"""The filters and orders, through REST, the client, the commands and the viewer."""

import html
import inspect
import json
import re

import pytest

import tokentape
from tests.support.exports import Store, index_of, manifest_of
from tests.support.searching import Shelf, call, said
from tests.support.servers import wait_until
from tests.support.toy import tool_call, user
from tokentape.api import parameters
from tokentape.api import trajectories as routes
from tokentape.capture_store.records import mark_stale
from tokentape.capture_store.trajectories import restart
from tokentape.cli.options import FilterOptions
from tokentape.cli.output import CommandError
from tokentape.client.rest.routes import Filters as ClientFilters
from tokentape.export.run import _FILTERS as EXPORT_FILTERS
from tokentape.model.trajectory import KEYED_FILTERS, Filters
from tokentape.viewer.pages import lists, source
from tokentape.viewer.query import _FILTERS as VIEWER_FILTERS
from tokentape.worker.indexer import Indexer
from tokentape.worker.reader import RecordReader

SELECTIONS = [
    ({"q": "RED coat"}, "a"),
    ({"q": "外套"}, "b"),
    ({"tool": "refund"}, "b"),
    ({"tool": "coat"}, ""),
    ({"user": "ann"}, "a"),
    ({"q": "ann"}, ""),
    ({"request_metadata": {"plan": "pro", "seats": 3}}, "a"),
    ({"request_metadata": {"plan": "free"}}, "b"),
    ({"metadata": {"plan": "pro"}}, "c"),
    ({"min_length": 20}, "ac"),
    ({"max_length": 20}, "bc"),
    ({"min_metric": {"correct": 1}}, "a"),
    ({"min_metric": {"f1.x": 0.25}, "max_metric": {"correct": 0}}, "b"),
    ({"min_metric": {"huge": 1e308}}, "c"),
    ({"q": "coat", "max_length": 25}, "c"),
]


@pytest.fixture
def shelf(database):
    shelf = Shelf(database)
    plan = {"plan": "pro", "seats": 3}
    first = call([user("My red coat")], tokens=30, user="ann", metadata=plan)
    shelf.add("a", first, reward=0.5, metrics={"correct": True}, group="g")
    refunds = said(None, tool_calls=[tool_call("1", name="refund")])
    second = call([user("红色外套")], refunds, tokens=10, metadata={"plan": "free"})
    shelf.add("b", second, reward=-1, metrics={"correct": False, "f1.x": 0.25})
    third = call([user("A blue coat")], tokens=20)
    shelf.add("c", third, metadata={"plan": "pro"}, metrics={"huge": 10**400})
    shelf.add("d", reward=0.5)  # It has no calls.
    return shelf


@pytest.fixture
def store(shelf, db_url, tmp_path):
    return Store(shelf.database, db_url, tmp_path)


def as_query(filters):
    keyed = {f"{n}.{k}": v for n, d in filters.items() if type(d) is dict for k, v in d.items()}
    return {name: value for name, value in filters.items() if type(value) is not dict} | keyed


def as_flags(filters):
    named = ((*name.partition("."), value) for name, value in as_query(filters).items())
    return [f"--{n.replace('_', '-')}={key}{'=' * bool(key)}{value}" for n, _, key, value in named]


def listed(page):
    assert page.status_code == 200, page.text
    return "".join(re.findall(r'<a href="[^"]*/trajectories/(\w)"', page.text))


def exported(run):
    return {entry["trajectory_id"]: entry["withdrawn"] for entry in index_of(run)}


def test_each_filter_selects_the_same_everywhere(store, tape_on_each_db):
    tape = tape_on_each_db
    with tokentape.Client(tape.url) as client:
        for filters, expected in SELECTIONS:
            assert "".join(info.id for info in client.trajectories(**filters)) == expected
            assert "".join(r.trajectory_id for r in client.records(**filters)) == expected
            assert len(list(client.groups(**filters))) == ("a" in expected)
            assert client.stats(**filters)["trajectories"] == len(expected)
            query = as_query(filters)
            assert listed(tape.get("/ui/trajectories", params=query)) == expected[::-1]
            printed = json.loads(store.command("list", "--json", *as_flags(filters)))
            assert "".join(item["id"] for item in printed) == expected[::-1]
    for path in ("/ui/", "/ui/groups"):
        assert tape.get(path, params={"q": "coat", "min_metric": "correct=1"}).status_code == 200


def test_every_front_end_declares_every_filter():
    names = set(Filters.__slots__)
    of_rest = inspect.signature(parameters._filters).parameters.keys() - {"request"}

    assert of_rest == VIEWER_FILTERS.keys() == names - set(KEYED_FILTERS)
    assert FilterOptions.model_fields.keys() == ClientFilters.__annotations__.keys() == names
    assert EXPORT_FILTERS.dump(Filters()).keys() == names


def test_every_order_pages_through_each_trajectory_once(store, tape_on_each_db, monkeypatch):
    monkeypatch.setattr(lists, "PAGE_SIZE", 1)
    tape = tape_on_each_db
    orders = {"length": "bcad", "-length": "acbd", "reward": "badc", "-reward": "dabc"}
    for sort, expected in (orders | {"time": "abcd", "-time": "dcba"}).items():
        found, page = "", {"has_more": True, "next_cursor": ""}
        while page["has_more"]:
            page = tape.api("/trajectories", sort=sort, limit=1, cursor=page["next_cursor"])
            found += page["data"][0]["id"]
        shown, link = "", f"/ui/trajectories?sort={sort}"
        while link:
            shown += listed(response := tape.get(html.unescape(link)))
            link = "".join(re.findall(r'href="([^"]*)" rel="next"', response.text))
        assert found == shown == expected

    printed = json.loads(store.command("list", "--json", "--sort", "-length"))
    assert [item["token_count"] for item in printed] == [30, 20, 10, 0]
    with tokentape.Client(tape.url) as client:
        assert [info.id for info in client.trajectories(sort="-reward", q="coat")] == ["a", "c"]
    cursor = tape.api("/trajectories", sort="reward", limit=1)["next_cursor"]
    for sort in ("time", "-reward"):
        assert tape.get(f"/api/v1/trajectories?sort={sort}&cursor={cursor}").status_code == 400


def test_the_order_by_length_holds_during_a_rebuild(shelf, tape_on_each_db, monkeypatch):
    shelf.find(min_length=0)
    with shelf.database.writing() as write:
        mark_stale(write)

    with monkeypatch.context() as hurried:
        hurried.setattr(routes, "PREPARE_SECONDS", 0)
        assert tape_on_each_db.api("/trajectories", sort="length")["pending"] == 4
    assert [found["id"] for found in tape_on_each_db.trajectories(sort="length")] == list("bcad")


def test_bad_filters_are_refused_with_their_cause(tape):
    for query, cause in {
        "q=%E2%80%8B": "no word or sign",
        f"q={'a+' * 101}": "at most 100 words",
        "min_metric.a=nan": "not a finite number",
        "min_length=-1": "min_length",
        "sort=luck": "sort",
        "request.plan=pro": "request_metadata.KEY",
    }.items():
        for path in ("/api/v1/trajectories", "/ui/trajectories"):
            response = tape.get(f"{path}?{query}")
            assert (response.status_code, cause in response.text) == (400, True), query


def test_the_client_names_a_filter_that_holds_a_lone_surrogate(tape):
    with tokentape.Client(tape.url) as client:
        for name, filters in {
            "'q'": {"q": "a\ud800"},
            "'metadata.key'": {"metadata": {"key": "\udc80"}},
            "'min_metric.": {"min_metric": {"\udfff": 1}},
        }.items():
            with pytest.raises(ValueError, match=f"^{name}.* has a lone surrogate"):
                client.stats(**filters)


@pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)
def test_an_empty_phrase_prunes_nothing(store):
    with pytest.raises(CommandError, match="--q: the phrase has no word"):
        store.command("prune", "--older-than=0s", "--q=")

    assert "Deleted 2 " in store.command("prune", "--older-than=0s", "--q=coat")


def test_a_restart_takes_the_metrics_along(shelf):
    with shelf.database.writing() as write:
        aside = restart(write, "a", "failed")

    assert shelf.find(min_metric=(("correct", 1),)) == [aside]


def test_the_user_is_read_in_each_protocol(tape):
    messages = {"max_tokens": 9, "messages": [user("hi")], "metadata": {"user_id": "ann"}}
    responses = {"input": "hi", "safety_identifier": "bob", "metadata": {"plan": "pro"}}
    for route, body in {"messages": messages, "responses": responses}.items():
        tape.post(f"/t/{route}/v1/{route}", json={"model": "policy"} | body).raise_for_status()

    for filters, expected in (
        ({"user": "ann"}, ["messages"]),
        ({"user": "bob", "request_metadata.plan": "pro"}, ["responses"]),
        ({"q": "hi"}, ["messages", "responses"]),
        ({"metadata.plan": "pro"}, []),
    ):
        assert [found["id"] for found in tape.trajectories(**filters)] == expected


def test_an_integer_beyond_64_bits_is_found_as_it_was_sent(tape):
    for name, number in {"a": 2**64, "b": 2**64 + 1, "c": -(2**63) - 1}.items():
        body = {"model": "policy", "messages": [user("hi")], "max_tokens": 9}
        chat = body | {"user": number, "metadata": {"order": number, "all": {"of": [number]}}}
        tape.post(f"/t/{name}/v1/chat/completions", json=chat).raise_for_status()
        messages = body | {"metadata": {"user_id": number}}
        tape.post(f"/t/{name}2/v1/messages", json=messages).raise_for_status()

    with tokentape.Client(tape.url) as client:
        for filters, expected in (
            ({"user": str(2**64)}, ["a", "a2"]),
            ({"user": str(-(2**63) - 1)}, ["c", "c2"]),
            ({"request_metadata": {"order": 2**64 + 1}}, ["b"]),
            ({"request_metadata": {"all": {"of": [2**64 + 1]}}}, ["b"]),
        ):
            assert [info.id for info in client.trajectories(**filters)] == expected


@pytest.mark.parametrize("db_url", ["sqlite"], indirect=True)
def test_a_list_says_how_many_it_could_not_search(shelf, tape_on_each_db, monkeypatch):
    tape = tape_on_each_db
    monkeypatch.setattr(routes, "PREPARE_SECONDS", 0)
    monkeypatch.setattr(source, "_CATCH_UP_SECONDS", 0)

    assert tape.api("/trajectories", q="coat")["pending"] == 3
    assert tape.api("/trajectories", q="coat", group="g")["pending"] == 1
    assert tape.api("/trajectories", sort="length")["pending"] == 3
    assert tape.api("/trajectories")["pending"] == 0
    assert tape.api("/stats")["trajectories_unindexed"] == 3
    assert "Not indexed or built yet: 3" in tape.get("/ui/trajectories?q=coat").text
    with tokentape.Client(tape.url) as client, pytest.warns(UserWarning, match="3 are not indexed"):
        assert list(client.trajectories(q="coat")) == []
    monkeypatch.setattr(Indexer, "index_some", lambda *_, **__: False)
    for feed in ("records", "groups"):
        assert tape.get(f"/api/v1/{feed}?q=coat").status_code == 503


def after_preparing(monkeypatch, action):
    """Have something happen once, just after a read has brought the index up to date."""
    prepare, once = RecordReader.prepare_fully, [action]

    def late(*arguments):
        revision = prepare(*arguments)
        while once:
            once.pop()()
        return revision

    monkeypatch.setattr(RecordReader, "prepare_fully", late)


def test_a_feed_does_not_pass_one_that_is_not_indexed(shelf, tape_on_each_db, monkeypatch):
    def change():
        shelf.add("e", call([user("a late coat")]), group="late")
        shelf.add("a", reward=1)

    after_preparing(monkeypatch, change)
    first = tape_on_each_db.api("/records", q="coat")
    second = tape_on_each_db.api("/records", q="coat", cursor=first["next_cursor"])

    assert [row["trajectory_id"] for row in first["data"] + second["data"]] == ["c", "e", "a"]


def test_a_cursor_with_a_phrase_misses_nothing(shelf, store, monkeypatch):
    options = ("--cursor=nightly", "--idle=0", "--q=coat", "--min-length=1")
    after_preparing(monkeypatch, lambda: shelf.add("b", call([user("and a coat")])))

    first = store.export(*options)

    assert exported(first) == {"a": None, "c": None}
    assert manifest_of(first)["filters"] == {"q": "coat", "min_length": 1}
    assert exported(store.export(*options)) == {"b": None}
    assert store.export(*options) is None
    with pytest.raises(CommandError, match="was made with filters"):
        store.export(*options, "--tool=refund")


@pytest.mark.worker_process
def test_the_worker_indexes_by_itself(upstream, start_tape):
    tape = start_tape(upstream=upstream.url, no_worker=False, build_after=0)
    tape.chat([user("hello")]).raise_for_status()

    wait_until(lambda: tape.api("/stats")["trajectories_unindexed"] == 0)

    assert len(tape.trajectories(q="hello")) == 1
