import pytest

from tests.support.postgres import Postgres
from tests.support.toy import prompt_ids, user

FIRST = [user("Go")]
SECOND = [*FIRST, {"role": "assistant", "content": "OK."}, user("On")]


@pytest.fixture
def tape(tape_on_each_db):
    return tape_on_each_db


def pages(tape, path, cursor="", **params):
    """Return all items and the last cursor."""
    items = []
    while True:
        page = tape.api(path, cursor=cursor, **params)
        items, cursor = items + page["data"], page["next_cursor"]
        if not page["has_more"]:
            return items, cursor


def test_records_are_there_the_moment_a_call_ends_even_with_no_worker(tape):
    tape.chat(FIRST, "/r/r/g/g/t/a", temperature=0.5)
    before = tape.records("a")[0]
    tape.chat(SECOND, "/t/a")
    tape.label("a", reward=0.5)

    (record,) = tape.records("a")

    assert record["token_ids"] == [*prompt_ids(SECOND), 89, 85, 56, 2]
    assert [record[key] for key in ("id", "run", "group", "reward")] == [
        before["id"],
        "r",
        "g",
        0.5,
    ]
    assert record["revision"] > before["revision"]
    assert record["generations"][0]["sampling"] == {"temperature": 0.5}
    assert [value is not None for value in record["logprobs"]] == record["loss_mask"]
    (history,) = tape.api("/trajectories/a/histories")["data"]
    assert [message["content"] for message in history["messages"]] == ["Go", "OK.", "On", "OK."]


def test_an_exchange_is_found_by_either_id_and_shows_what_went_upstream(tape, upstream):
    response = tape.chat(FIRST)

    exchange = tape.api(f"/exchanges/{response.json()['id']}")

    assert exchange == tape.api(f"/exchanges/{exchange['id']}")
    assert exchange["response"] == response.json()
    assert exchange["upstream_request"] == upstream.seen[0].json


def test_a_reward_for_a_mistyped_id_is_stored_and_shows(tape):
    tape.chat(FIRST, "/r/1/t/meant")
    path, if_there = "/api/v1/trajectories", {"json": {"reward": 1}, "headers": {"if-match": "*"}}

    assert [tape.label(n, reward=1)["created"] for n in ("meant", "menat", "menat")] == [0, 1, 0]
    assert tape.label("unrewarded", group="g")["created"]
    assert tape.api("/stats")["trajectories_rewarded_without_calls"] == 1
    assert tape.patch(f"{path}/meant?run=1", **if_there).status_code == 200
    for missing in ("maent", "meant?run=2"):
        assert tape.patch(f"{path}/{missing}", **if_there).status_code == 412
    assert len(tape.trajectories()) == 3
    assert tape.patch(f"{path}/meant?run=2", json={"reward": 1}).json()["created"]


def test_every_filter_selects(tape):
    tape.chat(FIRST, "/r/1/g/x/t/a")
    tape.chat(FIRST, "/r/2/g/y/t/b", model="judge")
    tape.label("a", reward=0, finished=True, metadata={"level": 3, "odd\x00": "'; --"})
    middle = tape.label("b", reward=1, metadata={"level": "easy"})["created_at"]

    for expected, filters in [
        ("b", {"model": "judge"}),
        ("a", {"run": "1"}),
        ("b", {"group": "y"}),
        ("b", {"since": middle}),
        ("a", {"until": middle}),
        ("b", {"min_reward": 0.5}),
        ("a", {"max_reward": 0}),
        ("a", {"finished": True}),
        ("b", {"finished": False}),
        ("a", {"metadata.level": 3, "metadata.odd\x00": "'; --"}),
        ("", {"metadata.level": "easy", "run": "1"}),
        ("", {"run": "\x00"}),
    ]:
        assert "".join(t["id"] for t in tape.trajectories(**filters)) == expected, filters


def test_patch_creates_merges_and_clears(tape):
    tape.label("new", reward=1, metrics={"steps": 2}, metadata={"a": 1, "b": 2})

    changed = tape.label("new", reward=None, metadata={"a": None, "c": 3})

    assert (changed["reward"], changed["metrics"]) == (None, {"steps": 2})
    assert changed["metadata"] == {"b": 2, "c": 3}
    assert tape.label("new", metadata={"c": 3})["revision"] == changed["revision"]


def test_lists_page_without_gaps_or_repeats(tape):
    for name in "abcde":
        tape.chat(FIRST, f"/t/{name}")
        tape.chat(FIRST, "/t/a")

    for path in (
        "/trajectories",
        "/records",
        *(f"/trajectories/a/{part}" for part in ("exchanges", "records", "histories")),
    ):
        assert pages(tape, path, limit=2)[0] == tape.api(path)["data"]
    assert len(tape.api("/records")["data"]) == 10


@pytest.mark.parametrize(("path", "key"), [("/records", "group"), ("/groups", "id")])
def test_a_feed_can_be_polled_for_what_has_changed(tape, path, key):
    for group in "xy":
        tape.chat(FIRST, f"/g/{group}/t/{group}1")
    everything, cursor = pages(tape, path, limit=1)

    nothing, cursor = pages(tape, path, cursor)
    tape.label("x1", reward=1)
    changed, _ = pages(tape, path, cursor)

    assert [[item[key] for item in found] for found in (everything, nothing, changed)] == [
        ["x", "y"],
        [],
        ["x"],
    ]


def test_a_group_name_can_be_reused_across_runs(tape):
    for run, name in ("1a", "1b", "2c"):
        tape.label(name, run=run, group="set/7")

    members = tape.api("/groups/set/7", run="1")["trajectories"]

    assert [member["id"] for member in members] == ["a", "b"]
    assert "run=" in tape.get("/api/v1/groups/set/7").json()["error"]["message"]


def test_delete_removes_a_trajectory_from_every_route(tape):
    response_id = tape.chat(FIRST, "/t/a").json()["id"]
    tape.chat(FIRST, "/t/b")
    tape.records("a")

    assert tape.delete("/api/v1/trajectories/a").status_code == 204
    assert tape.get(f"/api/v1/exchanges/{response_id}").status_code == 404
    assert [record["trajectory_id"] for record in tape.api("/records")["data"]] == ["b"]


def test_stats_count_calls_records_and_splits(tape):
    tape.chat(FIRST, "/t/a")
    tape.chat(FIRST, "/t/a")

    stats = tape.api("/stats")

    assert (stats["exchanges_by_status"], stats["splits"]) == ({"complete": 2}, {"retry": 1})
    assert (stats["records_per_trajectory"], stats["loss_tokens"]) == (2, 8)
    assert 'tokentape_calls_total{protocol="chat",status="complete"} 2' in tape.get("/metrics").text


def test_bad_input_gets_an_error_that_names_the_cause(tape):
    for method, path, body, status, cause in [
        ("GET", "/trajectories/none", None, 404, "'none'"),
        ("GET", "/trajectories/%00/records", None, 404, "trajectory"),
        ("GET", "/trajectories?limit=0", None, 400, "limit"),
        ("GET", "/trajectories?cursor=%C3%A9", None, 400, "cursor"),
        ("GET", "/trajectories?since=yesterday", None, 400, "ISO 8601"),
        ("GET", "/records?rnu=1", None, 400, "'rnu'"),
        ("PATCH", "/trajectories/a", '{"reward": "high"}', 400, "reward"),
        ("PATCH", "/trajectories/a", '{"reward": NaN}', 400, "finite"),
        ("PATCH", "/trajectories/a", '{"rewrad": 1}', 400, "rewrad"),
        ("PATCH", "/trajectories/a", '{"group": "a\\u0000"}', 400, "group"),
        ("PATCH", "/trajectories/a", "{", 400, "JSON"),
    ]:
        headers = {"content-type": "application/json"}
        response = tape.request(method, f"/api/v1{path}", content=body, headers=headers)

        assert response.status_code == status, path
        assert cause in response.json()["error"]["message"]
    assert tape.trajectories() == []


def test_with_the_database_away_calls_are_served_and_reads_say_so(upstream, start_tape):
    with Postgres() as server:
        url = server.new_database()
        server.stop()
        tape = start_tape(upstream=upstream.url, db=url)

        statuses = tape.chat(FIRST).status_code, tape.get("/api/v1/trajectories").status_code
        server.start()

        assert statuses == (200, 503)
        assert len(tape.trajectories()) == 1
