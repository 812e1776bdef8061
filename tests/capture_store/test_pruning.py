import os
import random
import shutil
import subprocess
import sys
from contextlib import closing, suppress

import pytest
import sqlalchemy as sa

from tests.support.draws import A, draw
from tests.support.needs import unavailable
from tests.support.servers import run
from tokentape.capture_store import pruning, queries, schema
from tokentape.capture_store.database import Database
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.capture_store.ingest.journal import Journal
from tokentape.capture_store.ingest.recorder import Recorder
from tokentape.capture_store.trajectories import set_labels
from tokentape.model import clock
from tokentape.model.capture import Capture, Links, Lookup
from tokentape.model.trajectory import Filters

DAY = 24 * 3600 * clock.SECOND


def fill(database, names, run=None):
    rng = random.Random(0)
    exchanges = [draw(*A, trajectory_id=n, request=[rng.randbytes(20_000).hex()]) for n in names]
    Ingester(database).ingest([Capture(exchange, run) for exchange in exchanges])


def change(database, statement):
    with database.writing() as write:
        write.connection.execute(statement)


def column(database, which):
    with database.reading() as connection:
        return sorted(connection.scalars(sa.select(which)))


def test_only_what_is_old_and_selected_goes(database):
    fill(database, [f"old{number}" for number in range(60)] + ["rewarded"], run="1")
    fill(database, ["other"], run="2")
    change(database, schema.trajectories.update().values(updated_at=clock.now() - 2 * DAY))
    with database.writing() as write:
        set_labels(write, "rewarded", {"reward": 1.0})

    assert pruning.prune(database, clock.now() - DAY, Filters(run="1")) == (60, 0)

    assert column(database, schema.exchanges.c.trajectory_id) == ["other", "rewarded"]
    with database.reading() as connection:
        assert len(queries.list_exchanges(connection, "rewarded")[0].request[0]) == 40_000


def test_tombstones_and_sought_keys_go_once_no_journal_can_need_them(database):
    now = clock.now()
    ages = {1: now - 8 * DAY, 2: now - 6 * DAY}
    for key, then in ages.items():
        waiting = draw(*A, trajectory_id=f"t{key}", ended_at=then)
        Ingester(database).ingest([Capture(waiting, links=Links([Lookup(key, True, False)]))])
        grave = {"trajectory_id": str(key), "deleted_at": then}
        change(database, schema.tombstones.insert().values(grave))

    assert pruning.prune(database, now - DAY, Filters()) == (0, 0)

    assert column(database, schema.tombstones.c.trajectory_id) == ["2"]
    assert column(database, schema.sought_keys.c.key) == [2]


def test_the_command_gives_the_space_back_while_the_database_is_open(tmp_path):
    def size():
        return sum(path.stat().st_size for path in tmp_path.glob("tokentape.db*"))

    database = Database(tmp_path / "tokentape.db")
    fill(database, map(str, range(150)))
    full = size()

    unitless, dry, real = (
        run("prune", f"--data-dir={tmp_path}", *options)
        for options in (["--older-than=30"], ["--older-than=0s", "--dry-run"], ["--older-than=0s"])
    )

    assert (unitless.returncode, "such as 30d" in unitless.stderr) == (2, True)
    assert dry.stdout.startswith("Would delete 150 trajectories")
    assert real.stdout.startswith("Deleted 150 trajectories")
    assert size() < full / 5
    database.close()


def fill_the_disk_and_prune(folder):
    with closing(Database(folder / "tokentape.db")) as database:
        fill(database, [f"t{number}" for number in range(120)])
    Recorder(Journal(folder / "journal"), database).record(Capture(draw(*A)))
    with suppress(OSError):
        (folder / "something else").write_bytes(bytes(8 << 20))
    assert shutil.disk_usage(folder).free == 0

    assert "tokentape prune" in run("list", f"--data-dir={folder}").stderr
    assert "Deleted 120" in run("prune", "--older-than=0s", f"--data-dir={folder}").stdout

    assert (folder / "tokentape.db").stat().st_size < 300_000
    run("list", f"--data-dir={folder}").check_returncode()
    assert column(database, schema.trajectories.c.id) == ["t"]


@pytest.mark.long
def test_a_disk_that_is_full_to_the_last_byte_can_be_freed(tmp_path):
    # A file system of 8 MiB that only this child can see.
    mount = 'mount -t tmpfs -o size=8m tmpfs "$0" && exec "$@"'
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*inside, "true"], check=False).returncode:
        unavailable("unshare (util-linux) must be able to mount a tmpfs")
    code = "import pathlib, sys, tests.capture_store.test_pruning as t; "
    code += "t.fill_the_disk_and_prune(pathlib.Path(sys.argv[1]))"
    environment = {name: value for name, value in os.environ.items() if name != "PYTEST_VERSION"}

    subprocess.run([*inside, sys.executable, "-c", code, tmp_path], check=True, env=environment)
