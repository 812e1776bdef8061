import threading

import pytest

from tests.export.test_cursors import NIGHTLY, export_while
from tests.support.draws import A, draw
from tests.support.exports import latest
from tokentape.capture_store import pruning
from tokentape.capture_store.schema import trajectories
from tokentape.model import clock
from tokentape.model.trajectory import Filters

GRPO = (NIGHTLY, "--format=trl-grpo")


def age(store, names):
    with store.database.writing() as write:
        old = trajectories.update().where(trajectories.c.id.in_(names))
        write.connection.execute(old.values(updated_at=1))


def test_what_was_exported_outlives_a_prune(store):
    store.add("a", draw(*A))
    store.add("b", draw(*A))
    store.export(NIGHTLY)
    age(store, ["a"])

    assert "Deleted 1 trajectory " in store.command("prune", "--older-than=30d")

    assert store.export(NIGHTLY) is None
    assert [row["trajectory_id"] for row in latest(store.out)] == ["a", "b"]


@pytest.mark.parametrize("run", ["r", None])
def test_a_prune_changes_no_advantage_unless_it_is_told_to(store, monkeypatch, run):
    monkeypatch.setattr(pruning, "_BATCH", 1)
    rewards = {"a": 0.0, "b": 4.0, "c": None, "d": 1.0, "e": 3.0}
    for name, reward in rewards.items():
        store.add(name, draw(*A), run=run, group="g" if name < "d" else "h", reward=reward)
    store.add("f", draw(*A), run="later", group="h", reward=1.0)
    store.export(*GRPO)
    age(store, list("acde"))

    for options in (["--dry-run"], []):
        printed = store.command("prune", "--older-than=30d", *options)
        assert " 3 trajectories " in printed and "Kept 1 " in printed

    assert store.export(*GRPO) is None
    assert [row["advantage"] for row in latest(store.out)] == [-2, 2, None, -1, 1, 0]
    assert "Deleted 0 " in store.command("prune", "--older-than=0s", "--max-reward=0")
    assert "Deleted 1 " in store.command("prune", "--older-than=30d", "--split-groups")


def test_a_prune_waits_for_a_running_export(store):
    store.add("a", draw(*A))
    store.add("b", draw(*A))
    prune = threading.Thread(target=pruning.prune, args=(store.database, clock.now(), Filters()))

    export_while(store, lambda: (prune.start(), prune.join(0.5)))
    prune.join()

    assert store.export(NIGHTLY) is None
    assert [row["trajectory_id"] for row in latest(store.out)] == ["a", "b"]
    assert "0 records" in store.command("export", store.out)
