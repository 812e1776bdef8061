import pytest

from tests.support.draws import A, B, draw
from tests.support.exports import index_of, rows_of
from tests.support.stored import delete_trajectory
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.capture_store.trajectories import claim, set_labels
from tokentape.export import run
from tokentape.model.capture import Capture

OPTIONS = ("--cursor=nightly", "--format=verl")


@pytest.fixture
def looked_at(monkeypatch):
    names, real = [], run.scan
    monkeypatch.setattr(run, "scan", lambda *a: (names.append(r.id) or r for r in real(*a)))
    return names


def test_a_run_looks_only_at_what_changed_and_its_group(store, looked_at):
    for name, run_name, group in ("arg", "brg", "csg", "drh", ("e", None, "g")):
        store.add(name, draw(*A), run=run_name, group=group, reward=0.0)
    store.export(*OPTIONS)
    looked_at.clear()

    store.add("a", reward=1.0)
    second = store.export(*OPTIONS)

    assert looked_at == [row["trajectory_id"] for row in rows_of(second)] == ["a", "b"]
    assert (store.export(*OPTIONS), looked_at[2:]) == (None, [])


@pytest.mark.parametrize("how", ["delete", "group", "run", "claim", "call"])
def test_a_member_that_leaves_unexported_still_moves_its_groups_advantages(sqlite_store, how):
    store, options = sqlite_store, (*OPTIONS, "--min-reward=1")
    store.add("a", draw(*A), group="g", reward=1.0)
    store.add("b", group="g", reward=0.0)
    before = store.export(*options)

    if how == "call":
        Ingester(store.database).ingest([Capture(draw(*B, trajectory_id="b"), run="other")])
    with store.database.writing() as write:
        if how == "delete":
            delete_trajectory(write, "b")
        elif how == "claim":
            claim(write, "b", "other")
        elif how != "call":
            set_labels(write, "b", {how: "other"})
    after = store.export(*options)

    assert [row["advantage"] for folder in (before, after) for row in rows_of(folder)] == [0.5, 0]
    assert [entry["trajectory_id"] for entry in index_of(after)] == ["a"]
