"""One name in several runs, and restarts."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import pytest

import tokentape
from tests.support import toy
from tests.support.draws import A, draw
from tests.support.exports import Store, latest
from tests.support.stored import delete_trajectory
from tests.support.toy import user
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.capture_store.ingest.journal import Journal
from tokentape.capture_store.queries import list_trajectories
from tokentape.cli.output import CommandError
from tokentape.formats.registry import Format
from tokentape.model.capture import Capture
from tokentape.model.names import MAX_NAME_LENGTH, check_name, id_in_run, name_in
from tokentape.model.trajectory import Filters

PATH = "/api/v1/trajectories/a"
GO = [user("Go")]
ON = [*GO, {"role": "assistant", "content": "OK."}, user("On")]


@pytest.fixture
def tape(tape_on_each_db):
    return tape_on_each_db


@pytest.fixture
def store(database, db_url, tmp_path):
    return Store(database, db_url, tmp_path)


def in_two_runs(tape):
    for run, messages in (("s1", GO), ("s2", GO), ("s2", ON)):
        assert tape.chat(messages, f"/r/{run}/g/task/t/a").headers["x-trajectory-id"] == "a"


def by_run(tape, field="exchange_count"):
    found = [trajectory for trajectory in tape.trajectories() if not trajectory["set_aside"]]
    assert len({trajectory["run"] for trajectory in found}) == len(found)
    return {trajectory["run"]: trajectory[field] for trajectory in found}


def write(path, *rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


@pytest.mark.parametrize("name", ["a", "a~b", "é" * MAX_NAME_LENGTH])
def test_an_id_in_a_run_is_a_valid_id_of_its_own(name):
    ids = {check_name("trajectory", id_in_run(name, run)) for run in (None, "s1", "x/y")}

    assert len(ids) == 3
    assert {name_in(key) for key in ids} == {name if len(name) < MAX_NAME_LENGTH else None}
    assert name_in(name) is name_in("a~0123456789abcdef") is None


def test_the_ids_that_are_stored_stay_as_they_are():
    assert id_in_run("a", "s2") == "a~6200bf95df23a7eb"


@pytest.mark.parametrize(
    ("base", "headers"),
    [("/t/a", {}), ("", {"x-trajectory-id": "a"}), ("", {"x-claude-code-session-id": "a"})],
)
def test_two_runs_never_share_a_trajectory_on_any_replica(
    tape, start_tape, upstream, db_url, tmp_path, base, headers
):
    other = start_tape(upstream=upstream.url, db=db_url, data_dir=tmp_path / "other")
    calls = [(tape, "s1", GO), (other, "s2", GO), (other, "s1", ON), (tape, "s2", ON)]
    for replica, run, messages in [*calls, (tape, "s3", GO)]:
        assert replica.chat(messages, f"/r/{run}{base}", headers).status_code == 200

    assert by_run(tape) == {"s1": 2, "s2": 2, "s3": 1}
    assert set(by_run(other, "name").values()) == {"a"}
    assert len(set(by_run(other, "id").values())) == 3


def test_a_response_that_is_continued_in_another_run_stays_in_its_own(tape):
    body = {"model": "policy", "input": "Go"}
    first = tape.post("/r/s1/v1/responses", json=body).json()
    second = tape.post("/r/s2/v1/responses", json=body | {"previous_response_id": first["id"]})

    assert second.status_code == 200
    assert by_run(tape) == {"s1": 1, "s2": 1}


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_call_that_names_only_a_response_stays_in_that_ones_run(
    tape, start_tape, upstream, db_url, tmp_path, elsewhere
):
    other = tape
    if elsewhere:
        other = start_tape(upstream=upstream.url, db=db_url, data_dir=tmp_path / "other")
    body = {"model": "policy", "input": "Go"}
    firsts = [tape.post(f"/r/{run}/t/a/v1/responses", json=body).json() for run in ("s1", "s2")]

    for first in firsts:
        other.post("/v1/responses", json=body | {"previous_response_id": first["id"]})

    assert by_run(tape) == {"s1": 2, "s2": 2}


def test_a_call_that_names_only_its_run_joins_that_runs_trajectory(tape):
    for base in ("/r/s1/t/a", "/r/s2/t/a"):
        tape.chat(GO, base)
    tape.chat(ON, "/r/s2")

    assert by_run(tape) == {"s1": 1, "s2": 2}


@pytest.mark.parametrize("together", [True, False])
def test_calls_are_kept_apart_in_any_order_and_a_replay_revives_none(database, together):
    def stored(name):
        with database.reading() as connection:
            found = list_trajectories(connection, Filters())
        return {info.run: info for info in found if info.name == name}

    ingester = Ingester(database)
    for number, runs in enumerate(sorted(set(permutations(["s1", "s1", "s2", "s3"])))):
        name = f"t{number}"
        calls = [Capture(draw(*A, trajectory_id=name), run) for run in runs]
        for batch in [calls] if together else [[call] for call in calls]:
            ingester.ingest(batch)
        counts = {run: info.exchange_count for run, info in stored(name).items()}
        assert counts == {"s1": 2, "s2": 1, "s3": 1}

        with database.writing() as writing:
            for run in ("s1", "s2"):
                delete_trajectory(writing, stored(name)[run].id)
        waiting = Capture(draw(*A, trajectory_id=name), "s4")
        assert ingester.ingest([*calls, waiting]) == 1
        assert stored(name).keys() == {"s3", "s4"}
        assert stored(name)["s4"].id != name


def test_every_route_needs_the_run_of_a_shared_name(start_tape, upstream, db_url):
    tape = start_tape(upstream=upstream.url, db=db_url, admin_key="secret-key")
    tape.headers["authorization"] = "Bearer secret-key"
    in_two_runs(tape)
    routes = [
        (method, path.replace("{id}", "a"))
        for path, methods in tape.get("/openapi.json").json()["paths"].items()
        for method in methods
        if "/trajectories/{id}" in path
    ]
    assert len(routes) >= 9

    for method, path in sorted(routes, key=lambda route: route[0] == "delete"):
        refused = tape.request(method, path, json={})
        assert (refused.status_code, refused.json()["error"]["type"]) == (409, "conflict"), path
        assert "('s1', 's2')" in refused.json()["error"]["message"]
        assert tape.request(method, path, json={}, params={"run": "s2"}).is_success, path

    assert tape.get(PATH, params={"run": "s2"}).status_code == 404
    assert tape.get(PATH, params={"run": "\0"}).status_code == 400
    assert (tape.api("/trajectories/a")["run"], len(tape.exchanges("a"))) == ("s1", 1)


def test_each_runs_reward_reaches_its_own_rows(tape, store):
    in_two_runs(tape)
    tape.patch(PATH, params={"run": "s1"}, json={"reward": 1, "finished": True})
    store.export("--cursor=c")
    tape.label("a", run="s2", reward=2, finished=True)
    tape.patch(PATH, params={"run": "s3"}, json={"reward": 3})
    store.export("--cursor=c")

    assert by_run(tape, "reward") == {"s1": 1, "s2": 2, "s3": 3}
    rows = [(row["run"], row["reward"], len(row["generations"])) for row in latest(store.out)]
    assert rows == [("s1", 1, 1), ("s2", 2, 2)]


def test_a_name_that_is_used_once_needs_no_run_anywhere(tape):
    tape.label("a", reward=1, finished=True)
    tape.chat(GO, "/r/s1/t/a")
    tape.chat(ON, "/t/a")
    tape.label("a", run="renamed")
    tape.chat(ON, "/r/s1/t/a")

    (only,) = tape.trajectories()
    assert (only["id"], only["run"], only["reward"], only["exchange_count"]) == (
        "a",
        "renamed",
        1,
        3,
    )


def test_a_label_cannot_bring_two_runs_calls_together(tape):
    tape.chat(GO, "/r/s1/t/a")
    tape.label("a", run="s2")
    tape.chat(GO, "/r/s2/t/a")

    assert by_run(tape) == {"s1": 1, "s2": 1}
    assert tape.patch(PATH, params={"run": "s1"}, json={"run": "s2"}).status_code == 400


def test_a_call_with_no_run_joins_none_of_several(tape):
    in_two_runs(tape)
    tape.chat(GO, "/t/a")
    tape.chat(ON, "/t/a")

    assert by_run(tape) == {"s1": 1, "s2": 2, None: 2}
    assert tape.api("/trajectories/a", run="")["run"] is None


@pytest.mark.parametrize("result", [{"finished": True}, {"reward": 0}])
def test_a_finished_rollout_with_no_run_is_not_taken_over_by_one(tape, result):
    tape.chat(GO, "/t/a")
    tape.label("a", **result)
    tape.chat(GO, "/r/s2/t/a")

    assert by_run(tape) == {None: 1, "s2": 1}


@pytest.mark.parametrize("base", ["/r/s1/t/a", None])
@pytest.mark.parametrize("result", [{"finished": True}, {"reward": 0}])
def test_the_next_runs_labels_never_land_on_a_rollout_with_a_result(tape, base, result):
    tape.label("a", run="s1", group="one")
    if base:
        tape.chat(GO, base)
    tape.label("a", run="s1", **result)
    (before,) = tape.trajectories()
    labels = {"run": "s2", "group": "two", "reward": 2}

    refused = tape.patch(PATH, json=labels)
    assert (refused.status_code, "?run=" in refused.json()["error"]["message"]) == (409, True)
    with tokentape.Client(tape.url) as client:
        client.update("a", in_run="s2", **labels)
    tape.chat(ON, "/r/s2/t/a")

    assert by_run(tape) == {"s1": 1 if base else 0, "s2": 1}
    assert by_run(tape, "reward") == {"s1": before["reward"], "s2": 2}
    assert by_run(tape, "group") == {"s1": "one", "s2": "two"}


def test_a_rewarded_rollout_can_still_be_moved_to_another_run(tape):
    tape.chat(GO, "/r/s1/t/a")
    tape.label("a", run="first", reward=1)
    tape.label("a", run="first", reward=2)
    tape.label("a", run="second")
    tape.patch(PATH, params={"run": "s1"}, json={"run": "third", "reward": 3})

    assert by_run(tape, "reward") == {"third": 3}


def test_calls_take_up_a_trajectory_that_was_only_labelled_with_another_run(tape):
    tape.label("a", run="exp-7", group="g")
    tape.chat(GO, "/r/s1/t/a")
    tape.chat(ON, "/r/s1/t/a")
    tape.label("a", reward=1)
    tape.label("a", run="exp-7", reward=2)

    assert (by_run(tape), by_run(tape, "reward")) == ({"exp-7": 2}, {"exp-7": 2})


@pytest.mark.parametrize("is_labelled_first", [False, True])
def test_calls_leave_a_trajectory_that_the_query_gave_another_run(tape, is_labelled_first):
    if is_labelled_first:
        tape.label("a", run="s1")
    tape.patch(PATH, params={"run": "s1"}, json={"group": "g"})
    tape.chat(GO, "/r/s2/t/a")

    assert by_run(tape) == {"s1": 0, "s2": 1}


def test_calls_leave_another_runs_rollout_that_was_rewarded_without_any(tape):
    tape.label("a", run="s1", reward=0)
    tape.chat(GO, "/r/s2/t/a")

    assert by_run(tape, "reward") == {"s1": 0, "s2": None}


@pytest.mark.parametrize(("method", "route"), [("PATCH", ""), ("POST", "/restart")])
def test_a_query_never_picks_a_trajectory_labelled_with_another_run(tape, method, route):
    tape.label("a", run="s1", group="g")
    tape.request(method, f"{PATH}{route}?run=s2", json={})

    assert by_run(tape, "group") == {"s1": "g", "s2": None}


@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.parametrize("name", ["a", "a" * MAX_NAME_LENGTH], ids=["short", "long"])
def test_a_response_from_before_a_restart_is_continued_in_the_live_trajectory(
    tape, start_tape, upstream, db_url, tmp_path, elsewhere, name
):
    body = {"model": "policy", "input": "Go"}
    first = tape.post(f"/r/s1/t/{name}/v1/responses", json=body).json()
    tape.post(f"/api/v1/trajectories/{name}/restart").raise_for_status()
    other = tape
    if elsewhere:
        other = start_tape(upstream=upstream.url, db=db_url, data_dir=tmp_path / "other")

    reply = other.post("/v1/responses", json=body | {"previous_response_id": first["id"]})

    assert (reply.headers["x-trajectory-id"], by_run(tape)) == (name, {"s1": 1})


def test_a_gap_is_marked_in_its_own_run(tape, monkeypatch):
    def full(*_):
        raise OSError("The disk is full")

    tape.chat(GO, "/r/s1/t/a")
    monkeypatch.setattr(Journal, "append", full)
    assert tape.chat(GO, "/t/a", {"x-trajectory-run": "s/2"}).status_code == 200

    assert by_run(tape, "has_gap") == {"s1": False, "s/2": True}


def test_pins_hold_in_their_own_run(tape):
    def seeds():
        replies = [tape.chat(GO, f"/r/{run}/t/a").json()["id"] for run in ("s1", "s2", "s3")]
        return [tape.api(f"/exchanges/{reply}")["overrides"].get("seed") for reply in replies]

    def pin(pins, **params):
        assert tape.put(f"{PATH}/pins", json=pins, params=params).status_code == 200

    pin({"seed": 9})
    pin({"seed": 1}, run="s1")
    pin({"seed": 2}, run="s2")
    assert seeds() == [1, 2, 9]
    pin({}, run="s3")
    pin({"seed": 4}, run="s2")
    assert seeds() == [1, 4, None]
    for run in ("s1", "s2"):
        tape.delete(PATH, params={"run": run})
    assert seeds() == [None, None, None]


def test_the_client_keeps_each_runs_rollout_apart(start_tape, upstream, db_url):
    tape = start_tape(upstream=upstream.url, db=db_url, admin_key="secret-key")
    with tokentape.Client(tape.url, admin_key="secret-key") as client:
        rollouts = [client.rollout("a", run=f"s{n}", group="g", pins={"seed": n}) for n in (0, 1)]
        for number, rollout in enumerate(rollouts):
            key = {"authorization": f"Bearer {rollout.api_key}"}
            assert tape.chat(GO, rollout.anthropic_base_url, key).status_code == 200
            assert tape.chat(ON, "", key).status_code == 200
            rollout.finish(reward=number)

        for number, rollout in enumerate(rollouts):
            (member,) = client.group("g", rollout.run)
            assert member == rollout.trajectory() == client.trajectory("a", run=rollout.run)
            assert [e.overrides["seed"] for e in member.exchanges] == [number] * 2
            (row,) = client.rows("verl", run=rollout.run)
            assert (row["trajectory_id"], row["reward"], rollout.name) == (rollout.id, number, "a")
            for read in (client.records, client.histories):
                assert len(list(read("a", run=rollout.run))) == 1
        with pytest.raises(tokentape.ApiError, match="2 runs have a trajectory 'a'"):
            client.update("a", reward=5)
        assert client.update("a", in_run="s1", reward=5).id == rollouts[1].id
        client.delete("a", run="s0")
        assert client.info("a").reward == 5


def test_the_viewer_shows_and_rewards_each_runs_own(tape):
    in_two_runs(tape)
    second = by_run(tape, "id")["s2"]

    for page, target in (("a", "a?run=s1"), ("a?run=s2", f"{second}?run=s2"), (second, second)):
        assert (
            f'data-url="/api/v1/trajectories/{target}' in tape.get(f"/ui/trajectories/{page}").text
        )
    assert tape.get("/ui/trajectories/a?run=s3").status_code == 404


def test_a_file_of_rewards_needs_the_run_of_a_shared_name(tape, store, tmp_path):
    def reward(*rows):
        store.command("reward", write(tmp_path / "rewards.jsonl", *rows))

    tape.chat(GO, "/r/s1/t/a")
    reward({"trajectory_id": "a", "run": "s2", "reward": 3})
    assert by_run(tape, "reward") == {"s1": 3}  # A run that nothing has is some other column.
    tape.chat(GO, "/r/s2/t/b")
    with pytest.raises(CommandError, match="no trajectory 'a' in the run 's2'"):
        reward({"trajectory_id": "a", "run": "s2", "reward": 2})
    tape.delete("/api/v1/trajectories/b")
    in_two_runs(tape)
    with pytest.raises(CommandError, match="Add the column run"):
        reward({"trajectory_id": "a", "reward": 1})
    reward(*({"trajectory_id": "a", "run": f"s{n}", "reward": n} for n in (1, 2)))

    assert by_run(tape, "reward") == {"s1": 1, "s2": 2}


def test_equal_chats_of_two_runs_are_imported_apart_and_once(tape, store, tmp_path):
    chat = {"trajectory_id": "a", "messages": ON[:2]}
    file = write(tmp_path / "chats.jsonl", *(chat | {"run": f"s{n}", "reward": n} for n in (1, 2)))
    for _ in range(2):
        store.command("import", file)

    assert by_run(tape) == {"s1": 1, "s2": 1}
    assert by_run(tape, "reward") == {"s1": 1, "s2": 2}


@pytest.mark.parametrize("order", [1, -1])
def test_a_dump_keeps_ids_names_and_what_was_set_aside(tape, start_tape, upstream, tmp_path, order):
    def described(server):
        fields = ("id", "name", "run", "exchange_count", "set_aside")
        return {tuple(found[name] for name in fields) for found in server.trajectories()}

    in_two_runs(tape)
    tape.post(f"{PATH}/restart?run=s1", json={"reason": "crashed"})
    tape.chat(GO, "/r/s1/t/a")
    before = described(tape)
    lines = list(map(json.dumps, tape.api("/records", format="exchanges")["data"]))[::order]
    other = start_tape(upstream=upstream.url, data_dir=tmp_path / "other")

    for server in (other, other, tape):
        assert server.post("/api/v1/import", content="\n".join(lines)).status_code == 200
        assert described(server) == before
    assert len(before) == 3


def test_a_dump_of_another_stores_run_joins_no_trajectory_here(
    tape, start_tape, upstream, tmp_path
):
    other = start_tape(upstream=upstream.url, data_dir=tmp_path / "other")
    tape.chat(GO, "/r/s1/t/a")
    other.chat(GO, "/r/s2/t/a")

    tape.post("/api/v1/import", json=other.api("/records", format="exchanges")["data"][0])

    assert by_run(tape) == {"s1": 1, "s2": 1}


def test_a_restart_sets_the_earlier_calls_aside_with_its_reason(tape, store):
    with tokentape.Client(tape.url) as client:
        rollout = client.rollout("a", run="s1", group="g", metadata={"task": 7})
        tape.chat(GO, "/r/s1/t/a", say={"content": "Wrong."})
        rollout.finish(reward=-1, metrics={"crashes": 1})
        store.export("--cursor=c")

        earlier = rollout.restart("<b>the sandbox died</b>")

        info = client.info("a")
        assert (info.exchange_count, info.reward, info.metrics, info.finished) == (
            0,
            None,
            {},
            False,
        )
        reply = tape.chat(GO, "/r/s1/t/a")
        rollout.finish(reward=1)
        assert (earlier.set_aside, earlier.exchange_count) == ("<b>the sandbox died</b>", 1)
        assert (earlier.reward, earlier.metadata, earlier.group) == (-1, {"task": 7}, None)
        assert [e.response_id for e in client.exchanges("a")] == [reply.json()["id"]]
        assert [member.id for member in client.group("g")] == ["a"]
        for format in sorted(set(Format) - {Format.EXCHANGES, Format.DPO, Format.ATIF}):
            rows = client.rows(format)
            assert [(row["trajectory_id"], row["reward"]) for row in rows] == [("a", 1)]
            assert rows.left_out == {"set_aside": 1}
        assert client.trajectory(earlier.id).to_rows("verl").left_out == {"set_aside": 1}
        with pytest.raises(tokentape.ApiError, match="cannot be restarted"):
            client.restart(earlier.id)
    store.export("--cursor=c")
    assert [(row["trajectory_id"], row["reward"]) for row in latest(store.out)] == [("a", 1)]
    assert "&lt;b&gt;the sandbox died" in tape.get(f"/ui/trajectories/{earlier.id}").text
    assert "the sandbox died" in store.command("show", earlier.id)


@pytest.mark.parametrize("base", ["/t/a", "/r/s1/g/task/t/a"])
def test_a_call_that_is_running_at_the_restart_is_set_aside_too(tape, upstream, base):
    arrived, restarted, answer = threading.Event(), threading.Event(), toy.answering()

    def slowly(*arguments):
        arrived.set()
        restarted.wait(60)
        return answer(*arguments)

    upstream.answer = slowly
    with ThreadPoolExecutor() as pool:
        running = pool.submit(tape.chat, GO, base)
        assert arrived.wait(60)
        earlier = tape.post(f"{PATH}/restart").json()["earlier"]
        restarted.set()
        late = running.result()
    fresh = tape.chat(GO, base)

    assert [e["response_id"] for e in tape.exchanges(earlier)] == [late.json()["id"]]
    assert [e["response_id"] for e in tape.exchanges("a")] == [fresh.json()["id"]]
    aside = tape.api(f"/trajectories/{earlier['id']}")
    assert (aside["set_aside"], aside["group"]) == ("restarted", None)
