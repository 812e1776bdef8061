"""Real processes die under load, and nothing that an agent saw finish is lost or doubled."""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import psycopg
import pytest

from tests.support.postgres import Postgres
from tests.support.servers import wait_until
from tests.support.toy import user
from tokentape.capture_store.encoding.sections import unpack
from tokentape.capture_store.ingest.journal import Journal, parse, writer_of


def kill_9(server):
    """Kill the postmaster and all its backends at once, as a crash of the machine would."""
    pid = (server.folder / "data" / "postmaster.pid").read_text().split()[0]
    postmaster = psutil.Process(int(pid))
    postmaster.suspend()
    processes = [*postmaster.children(), postmaster]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not any(process.is_running() for process in processes))


def catch_up(tape):
    wait_until(lambda: tape.get("/api/v1/trajectories?limit=1").is_success)


@pytest.mark.migrates
def test_after_kill_9_every_finished_call_is_in_sql_exactly_once(serve, load, db_url, tmp_path):
    kill_and_restart(serve, load, db_url, tmp_path, rounds=2)


@pytest.mark.long
@pytest.mark.parametrize("rounds", [30, 1000])
def test_a_proxy_is_killed_again_and_again(serve, load, postgres, tmp_path, rounds):
    seen = kill_and_restart(serve, load, postgres.new_database(), tmp_path, rounds)

    print(f"Of {rounds:,} kills: {dict(seen)}")
    assert len(+seen) == 3


def kill_and_restart(serve, load, db_url, tmp_path, rounds):
    """Return how many kills left each kind of work for the next start."""
    rng, seen = random.Random(0), Counter()
    for _ in range(rounds):
        with serve(db_url) as tape, load.on(tape), ThreadPoolExecutor() as threads:
            # Each read drains, so that a short life has many drains to be killed in.
            reader = threads.submit(read_until_it_dies, tape, rng.choice([0, 0.05, None]))
            load.wait_for(rng.randint(1, 40))
            time.sleep(rng.uniform(0, 0.05))
            tape.process.kill()
            tape.process.wait()
        reader.result()
        seen.update(left_behind(Journal(tmp_path / "proxy" / "journal")))

    with serve(db_url) as tape:
        catch_up(tape)
    load.audit(db_url)
    assert not (tmp_path / "proxy" / "journal" / "rejected").exists()
    return seen


def read_until_it_dies(tape, pause):
    with suppress(httpx.TransportError):
        while pause is not None:
            tape.get("/api/v1/trajectories?limit=1")
            time.sleep(pause)


def left_behind(journal):
    paths = journal.all_paths()
    paths = [path for path in paths if writer_of(path) == writer_of(paths[-1])]
    entries = [unpack(entry) for path in paths for entry in parse(path.read_bytes())[0]]
    ids = {json.loads(entry["head"])["id"] for entry in entries}
    bases = {json.loads(entry["base"])[1] for entry in entries if "base" in entry}
    return {
        "in mid-drain": int(len(paths) > 1),
        "left a delta with its base in the journal": int(bool(bases & ids)),
        "left a delta with its base in SQL": int(bool(bases - ids)),
    }


@pytest.mark.parametrize("seconds", [0, pytest.param(60, marks=pytest.mark.long)])
def test_postgresql_is_killed_and_stays_away(serve, load, start_worker, seconds):
    with Postgres() as server:
        url = server.new_database()
        worker = start_worker(url)
        with serve(url) as tape:
            with load.on(tape):
                load.wait_for(50)
                catch_up(tape)
                kill_9(server)
                time.sleep(seconds)
                load.wait_for(50)
                during = tape.get("/api/v1/trajectories"), tape.get("/readyz")
                server.start()
                load.wait_for(50)
            catch_up(tape)
            with psycopg.connect(url, autocommit=True) as sql:
                wait_until(
                    lambda: not sql.execute("SELECT FROM trajectories WHERE stale").rowcount, 600
                )

        assert [response.status_code for response in during] == [503, 200]
        assert load.failures == []
        assert worker.poll() is None
        load.audit(url)


def test_the_journal_is_torn_in_the_middle_of_an_entry(serve, load, postgres, tmp_path):
    url = postgres.new_database()
    with serve(url) as tape, psycopg.connect(url) as sql:
        catch_up(tape)
        sql.execute("LOCK TABLE exchanges")  # So that the calls stay in the journal.
        with load.on(tape):
            load.wait_for(30)
        tape.process.kill()
        tape.process.wait()
    segments = Journal(tmp_path / "proxy" / "journal").paths()
    with segments[-1].open("ab") as segment:
        segment.write(segments[0].read_bytes()[:100])

    with serve(url) as tape:
        catch_up(tape)

    load.audit(url)
    assert list((tmp_path / "proxy" / "journal").rglob("*.journal")) == []


@pytest.mark.parametrize("waits", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_dead_workers_job_is_taken_over(upstream, start_tape, start_worker, postgres, waits):
    url = postgres.new_database()
    tape = start_tape(upstream=upstream.url, db=url)
    tape.chat([user("Go")], "/t/a")
    catch_up(tape)
    with psycopg.connect(url) as sql:
        sql.execute("LOCK TABLE records IN SHARE MODE")  # Holds the worker at its last step.
        first = start_worker(url)
        blocked = "SELECT FROM pg_locks WHERE NOT granted AND relation = 'records'::regclass"
        wait_until(lambda: sql.execute(blocked).rowcount)
        first.kill()
        first.wait()

    start_worker(url)
    if not waits:
        with psycopg.connect(url) as sql:
            expired = sql.execute("UPDATE trajectories SET leased_until = 1 WHERE leased_until > 1")
            assert expired.rowcount == 1

    # A listing builds nothing itself.
    wait_until(lambda: tape.trajectories()[0]["record_count"] == 1, 180)
    assert sum(tape.records("a")[0]["loss_mask"]) == 4
