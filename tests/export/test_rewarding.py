import pytest

from tests.support.draws import A, draw
from tests.support.exports import rows_of
from tests.support.toy import user
from tokentape.cli.output import CommandError


@pytest.fixture
def reward(store, tmp_path):
    def run(text, *options):
        (tmp_path / "rewards.csv").write_text(text)
        return store.command("reward", tmp_path / "rewards.csv", *options)

    return run


def rewards_in(store):
    return {row["trajectory_id"]: row["reward"] for row in rows_of(store.export())}


def test_rewards_are_set_by_either_id_and_a_repeat_changes_nothing(tape_on_each_db, reward):
    tape = tape_on_each_db
    replies = [tape.chat([user("Go")], f"/t/{name}").json()["id"] for name in "abc"]
    text = f"trajectory_id,response_id,reward\na,,0\n,{replies[1]},0.5\nc,,\n"

    printed = reward(text, "--finish")

    stored = tape.trajectories()
    assert [(t["reward"], t["finished"]) for t in stored] == [(0, True), (0.5, True), (None, False)]
    assert printed == "Set the reward of 2 trajectories.\nPassed over 1 row with a blank reward.\n"
    reward(text, "--finish")
    assert tape.trajectories() == stored


def test_one_bad_row_sets_no_reward(store, reward):
    store.add("a", draw(*A, response_id="same"), draw(*A, response_id="own"))
    store.add("b", draw(*A, response_id="same"))

    for row, message in [
        ("typo,1", "line 3: there is no trajectory or response 'typo'"),
        ("own,2", "line 3: line 2 gives the trajectory 'a' another reward"),
        ("same,1", "line 3: several trajectories have a response 'same'"),
    ]:
        with pytest.raises(CommandError, match=f"rewards.csv: {message}") as refusal:
            reward(f"id,reward\na,1\n{row}")
        assert refusal.value.status == 2

    assert rewards_in(store) == {"a": None, "b": None}


def test_unknown_ids_can_be_passed_over_and_create_nothing(store, reward):
    store.add("a", draw(*A))

    printed = reward("id,reward\na,1\ntypo,1\nnul\0,1", "--skip-unknown")

    assert "2 rows with an unknown id" in printed
    assert rewards_in(store) == {"a": 1}
    assert "from 1 trajectory" in store.command("export", store.out)


def test_an_accented_id_matches_in_either_unicode_form(store, reward):
    store.add("caf\xe9", draw(*A))
    store.add("nai\u0308ve", draw(*A))

    reward("id,reward\ncafe\u0301,1\nna\xefve,2")

    assert rewards_in(store) == {"caf\xe9": 1, "nai\u0308ve": 2}
