"""When a group is complete."""

from datetime import UTC, datetime, timedelta

import pytest

import tokentape
from tests.support.servers import wait_until
from tokentape.model import clock


@pytest.fixture(params=["r", None], ids=["in a run", "in no run"])
def run(request):
    return request.param


@pytest.fixture
def client(tape_on_each_db):
    with tokentape.Client(tape_on_each_db.url) as client:
        yield client


def finish(client, name, run, group="g", reward=1):
    client.update(name, run=run, group=group, reward=reward, finished=True)


def complete(client, **filters):
    return [(group.id, group.counted) for group in client.groups(complete=True, **filters)]


def test_a_group_is_not_complete_before_all_its_members_have_started(client, run):
    client.update_group("g", run=run, size=2)
    finish(client, "a", run)
    finish(client, "other", "another run")
    client.update("unrewarded", run=run, group="g", finished=True)
    client.update("unfinished", run=run, group="g", reward=1)
    assert complete(client) == []
    assert len(list(client.groups(complete=False))) == 2

    finish(client, "b", run)
    finish(client, "0 too many", run)

    assert complete(client) == [("g", ["a", "b"])]
    assert [group.run for group in client.groups(complete=False)] == ["another run"]


def test_the_feed_brings_a_group_when_only_its_size_or_the_time_completes_it(client, run):
    for name in "ab":
        finish(client, name, run, group=name)
    feed = client.groups(complete=True)
    assert list(feed) == []

    client.update_group("a", run=run, size=1)
    assert [group.id for group in feed] == ["a"]

    assert not client.update_group("b", run=run, size=2, deadline=3600).complete
    assert list(feed) == []
    client.update_group("b", run=run, deadline=0.3)
    (expired,) = wait_until(lambda: list(feed))
    assert (expired.id, expired.size, expired.counted) == ("b", 2, ["b"])
    assert list(feed) == []


def test_a_member_that_misses_the_deadline_counts_only_if_that_is_moved(client, run):
    finish(client, "early", run)
    deadline = client.update_group("g", run=run, size=3, deadline=0.05).deadline
    wait_until(lambda: clock.now() > deadline)
    finish(client, "late", run)
    client.update("early", reward=0)
    assert complete(client) == [("g", ["early"])]

    later = client.update_group("g", run=run, deadline=datetime.now(UTC) + timedelta(hours=1))

    assert (later.complete, later.counted) == (False, ["early", "late"])


def test_a_restart_opens_a_group_again(client):
    client.update_group("g", run="r", size=1)
    finish(client, "a", "r")
    client.restart("a")
    assert complete(client) == []


def test_pages_of_the_feed_hold_each_group_once(client, tape_on_each_db):
    keys = [(run, name) for run in ("r", "s", None) for name in "abc"]
    for number, (run, name) in enumerate(keys):
        finish(client, f"t{number}", run, group=name)
        if number % 3:
            last = client.update_group(name, run=run or "", deadline=1)
    wait_until(lambda: clock.now() > last.deadline)

    seen, page = [], {"next_cursor": "", "has_more": True}
    while page["has_more"]:
        page = tape_on_each_db.api("/groups", limit=2, cursor=page["next_cursor"])
        seen += [(group["run"], group["id"]) for group in page["data"]]

    assert sorted(seen, key=str) == sorted(keys, key=str)
    assert {group.run for group in client.groups(run="s", group="b")} == {"s"}


def test_a_group_can_be_read_before_it_has_a_member(tape):
    tape.patch("/api/v1/groups/a/b?run=r", json={"size": 4, "deadline": "2999-01-01"})
    group = tape.api("/groups/a/b")
    assert (group["run"], group["size"], group["complete"]) == ("r", 4, False)
    assert group["deadline"] == "2999-01-01T00:00:00.000000Z"
    assert tape.patch("/api/v1/groups/a/b", json={"size": None}).json()["size"] is None


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"size": 0}, "size"),
        ({"size": "8"}, "size"),
        ({"deadline": "soon"}, "ISO 8601"),
        ({"deadline": 1_800_000_000}, "seconds from now"),
        ({"members": 8}, "members"),
    ],
)
def test_bad_settings_are_refused(tape, body, cause):
    answer = tape.patch("/api/v1/groups/g?run=r", json=body)
    assert (answer.status_code, cause in answer.text) == (400, True)
    assert tape.get("/api/v1/groups/g").status_code == 404
