"""Rewards for single turns, and what else a row says of its trajectory."""

import json

import pyarrow.parquet as pq
import pytest

import tokentape
from tests.support import toy
from tests.support.servers import run
from tests.support.toy import user

OK = {"role": "assistant", "content": "OK."}


@pytest.fixture
def command(tmp_path):
    return lambda *arguments: run(*arguments, f"--data-dir={tmp_path / 'data'}")


def two_turns(tape):
    """Return the response ids."""
    turns = ([user("One")], [user("One"), OK, user("Two")])
    return [tape.chat(messages, "/t/a").json()["id"] for messages in turns]


def rows(tape, **options):
    return tape.api("/records", format="verl", **options)["data"]


def test_a_row_has_each_turns_reward_with_its_tokens(tape_on_each_db):
    tape = tape_on_each_db
    first, _ = two_turns(tape)
    tape.label("a", metadata={"task": 7}, metrics={"steps": 2})
    cursor = tape.api("/records")["next_cursor"]

    tape.patch(f"/api/v1/exchanges/{first}", json={"reward": 0, "metadata": {"a": 1, "b": 2}})
    key = tape.exchanges("a")[0]["id"]
    answer = tape.patch(f"/api/v1/exchanges/{key}", json={"metadata": {"a": None}}).json()

    assert answer == {"id": key, "trajectory_id": "a", "reward": 0, "metadata": {"b": 2}}
    (row,) = rows(tape, cursor=cursor)
    (turn,) = row["turn_rewards"]
    assert (turn["exchange_id"], turn["reward"], turn["metadata"]) == (key, 0, {"b": 2})
    sampled = tape.exchanges("a")[0]["generations"][0]["token_ids"]
    assert (row["prompt_ids"] + row["response_ids"])[turn["start"] : turn["end"]] == sampled
    assert (row["trajectory_metadata"], row["trajectory_metrics"]) == ({"task": 7}, {"steps": 2})
    assert (row["reward"], row["truncated"]) == (None, False)
    assert [g["reward"] for g in tape.records("a")[0]["generations"]] == [0, None]


def test_a_turn_that_two_rows_share_is_rewarded_in_one(tape):
    first, _ = two_turns(tape)
    tape.chat([user("One"), OK, user("Or two")], "/t/a")
    tape.patch(f"/api/v1/exchanges/{first}", json={"reward": 1})
    assert [len(row["turn_rewards"]) for row in rows(tape)] == [1, 0]


@pytest.mark.parametrize("how", ["length", "refusal"])
def test_every_row_says_that_the_rollout_was_cut_short(upstream, tape, how):
    two_turns(tape)
    upstream.answer = lambda seen, reply: (
        reply.send(toy.completion(seen.json, OK, "length"))
        if how == "length"
        else reply.send({"error": {"message": "The context is full."}}, 400)
    )
    tape.chat([user("Last")], "/t/a")
    assert {row["truncated"] for row in rows(tape)} == {True}


def test_the_library_keeps_them_through_json_and_an_upload(tape, start_tape, upstream, tmp_path):
    first, _ = two_turns(tape)
    other = start_tape(upstream=upstream.url, data_dir=tmp_path / "other")
    with tokentape.Client(tape.url) as client, tokentape.Client(other.url) as copy:
        client.update_exchange(first, reward=0.5, metadata={"judge": "tests"})
        trajectory = tokentape.Trajectory.from_json(client.trajectory("a").to_json())
        trajectory.exchanges[1].reward = -1
        copy.upload(trajectory)

    (local,), (uploaded,) = trajectory.to_rows("verl"), rows(other)
    assert local["turn_rewards"] == uploaded["turn_rewards"]
    labels = [(turn["reward"], turn["metadata"]) for turn in local["turn_rewards"]]
    assert labels == [(0.5, {"judge": "tests"}), (-1, {})]


def test_bad_labels_and_unclear_ids_are_refused(upstream, tape):
    upstream.answer = lambda seen, reply: reply.send(toy.completion(seen.json, OK) | {"id": "same"})
    two_turns(tape)
    key = tape.exchanges("a")[0]["id"]
    asked = [("same", "{}"), ("none", "{}"), (key, '{"reward": NaN}'), (key, '{"finished": true}')]
    answers = [tape.patch(f"/api/v1/exchanges/{id}", content=body) for id, body in asked]
    assert [answer.status_code for answer in answers] == [409, 404, 400, 400]


@pytest.mark.parametrize(
    "text",
    [
        'trajectory_id;Response ID;reward;metadata\r\na;{0};0,5;\r\na;{1};;"{{""n"": 1}}"\r\n',
        '{{"id": "{0}", "reward": 0.5}}\n{{"id": "{1}", "reward": null, "metadata": {{"n": 1}}}}',
    ],
    ids=["csv", "jsonl"],
)
def test_they_come_from_a_file(tape, command, tmp_path, text):
    (path := tmp_path / "turns").write_text(text.format(*two_turns(tape)))

    assert command("reward", path, "--turns").stdout == "Set the reward of 2 turns.\n"

    assert [(e["reward"], e["metadata"]) for e in tape.exchanges("a")] == [
        (0.5, {}),
        (None, {"n": 1}),
    ]
    assert tape.api("/trajectories/a")["reward"] is None


@pytest.mark.parametrize(
    ("last", "cause"),
    [("{0},2,", "another reward"), ("{1},1,note", "no JSON object"), ("a,1,", "no exchange")],
)
def test_a_bad_line_sets_nothing(tape, command, tmp_path, last, cause):
    text = f"id,reward,metadata\n{{0}},1,\n{last}\n".format(*two_turns(tape))
    (path := tmp_path / "turns.csv").write_text(text)
    done = command("reward", path, "--turns")
    assert (done.returncode, "line 3" in done.stderr, cause in done.stderr) == (2, True, True)
    assert tape.exchanges("a")[0]["reward"] is None


def test_a_run_of_loras_is_exported_as_one_with_each_groups_rows_together(
    tape_on_each_db, db_url, command, tmp_path
):
    tape = tape_on_each_db
    for number, model in enumerate(["p_@1", "p_@1", "p_@2", "p_@2", "P_@1", "px@1"]):
        first = tape.chat([user("Hi")], f"/g/{'ab'[number % 2]}/t/{number}", model=model).json()
    tape.patch(f"/api/v1/exchanges/{first['id']}", json={"metadata": {"n": 1}})
    options = ["--format=verl", f"--db={db_url}"]
    assert "'policy*'" in " ".join(command("export", tmp_path / "all", *options).stderr.split())

    command("export", tmp_path / "one", *options, "--model=p_@*")
    command("export", tmp_path / "last", *options, "--model=px*")

    one, (last,) = (
        pq.read_table(next(tmp_path.glob(f"{name}/*/*.parquet"))).to_pylist()
        for name in ("one", "last")
    )
    assert [row["trajectory_id"] for row in one] == ["0", "2", "1", "3"]
    assert json.loads(last["turn_rewards"][0]["metadata"]) == {"n": 1}
    with tokentape.Client(tape.url) as client:
        assert len(client.group("a").to_rows("verl", model="p_@*")) == 2
