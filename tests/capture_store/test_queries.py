from tests.support.draws import A, draw
from tokentape.capture_store import groups, overview
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.capture_store.overview import collect_stats
from tokentape.capture_store.trajectories import set_labels
from tokentape.model.capture import Capture
from tokentape.model.trajectory import Filters


def test_groups_with_and_without_a_run_are_paged_in_one_order(database):
    members = [
        ("1", "a", 1.0),
        (None, "a", 0.0),
        ("2", "a", 0.0),
        (None, "b", 1.0),
        ("1", "a", 0.0),
    ]
    for number, (run, group, reward) in enumerate(members):
        with database.writing() as write:
            set_labels(write, str(number), {"run": run, "group": group, "reward": reward})

    with database.reading() as connection:
        first = groups.changed_groups(connection, Filters(), None, (0, ""), 2)
        rest = groups.changed_groups(connection, Filters(), None, first[-1][0], 9)
        rewarded = groups.changed_groups(connection, Filters(min_reward=1), None, (0, ""), 9)
        found = groups.read_groups(connection, [key for _, key in first + rest])

    assert [[m.id for m in group.members] for group in found] == [["1"], ["2"], ["3"], ["0", "4"]]
    assert [key for _, key in rewarded] == [(None, "b"), ("1", "a")]


def test_models_and_runs_are_suggested_once_and_filter_the_totals(database):
    calls = [("a", "x", "2"), ("a", "y", "2"), ("b", "x", None), ("c", None, "1")]
    Ingester(database).ingest(
        [Capture(draw(*A, trajectory_id=name, model=model), run) for name, model, run in calls]
    )

    with database.reading() as connection:
        assert overview.names_in_use(connection) == {"run": ["1", "2"], "model": ["x", "y"]}
        assert collect_stats(connection, Filters(model="y"))["exchanges"] == 2
