"""How fast the REST API answers with a million exchanges in PostgreSQL.

    python -m benchmarks.scale [--keep FOLDER]

One training step of 200 rollouts of 10 turns goes through the real proxy and worker. SQL then
copies its rows, under new ids, runs, times and rewards, until the store is full. Each request is
timed at the client, over HTTP, on targets drawn from the whole store.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psycopg

from benchmarks import loadtool
from tests.support.load import load_engine
from tests.support.postgres import Postgres
from tests.support.servers import Tape, as_process, run
from tokentape.capture_store import schema
from tokentape.model import clock

ROLLOUTS, GROUP_SIZE = 200, 8
WORKLOAD = loadtool.Workload(1, 1, first_prompt=500, output=64, stream=False, turns=10, growth=150)
STEP_TIME = 600 * clock.SECOND
TARGET_MS = 100

_COPIED = [
    "trajectories",
    "trajectory_tags",
    "exchanges",
    "exchange_bodies",
    "offered_keys",
    "records",
]
_IDS = ("id", "trajectory_id", "exchange_id", "parent_id", "base_id", "response_id")
_CHANGED_IN_A_COPY = {
    **{name: f"step || '-' || {name}" for name in (*_IDS, "run")},
    **{
        name: f"{name} - step * {STEP_TIME}::bigint"
        for name in ("created_at", "updated_at", "started_at", "ended_at")
    },
    "revision": f"revision + (steps - step) * {ROLLOUTS * 100}",
    "reward": "random()",
    "key": "hashint8extended(key, step)",
}


def play(tape: Tape, name: str, base: str, model: str = "policy") -> None:
    for messages in loadtool.conversation(WORKLOAD, name):
        tape.chat(messages, base, model=model, max_tokens=WORKLOAD.output).raise_for_status()


def fill(tape: Tape, url: str, folder: str, steps: int) -> None:
    for number in range(ROLLOUTS):
        task = number // GROUP_SIZE
        play(tape, str(number), f"/r/step/g/task{task}/t/t{number}")
        tape.label(f"t{number}", finished=True, metadata={"env": "code", "task": task})
    run("worker", "--once", f"--db={url}", f"--data-dir={folder}").check_returncode()
    with psycopg.connect(url, autocommit=True) as sql:
        sql.execute("SET session_replication_role = replica")  # Skips checking foreign keys.
        for name in _COPIED:
            sql.execute(f"CREATE TEMPORARY TABLE first_{name} AS TABLE {name}")
        for step in range(steps - 1, 0, -1):
            for name in _COPIED:
                sql.execute(_copy(name, step, steps))
            print(f"\rCopying: {step} steps to go. ", end="", file=sys.stderr)
        sql.execute("UPDATE revision_counter SET value = %s", [1 << 40])
        # The rare values are the newest, so a listing, oldest first, finds them last.
        play(tape, "rare", "/t/rare", model="judge")
        tape.label("rare", reward=2, metadata={"env": "rare"})
        sql.execute("VACUUM ANALYZE")
        sql.execute("CHECKPOINT")


def _copy(table: str, step: int, steps: int) -> str:
    names = schema.metadata.tables[table].columns.keys()
    values = ", ".join(_CHANGED_IN_A_COPY.get(name, name) for name in names)
    return (
        f"INSERT INTO {table} ({', '.join(names)}) SELECT {values} "
        f"FROM first_{table}, (VALUES ({step}, {steps})) AS copy (step, steps)"
    )


def requests(tape: Tape, steps: int) -> dict[str, Callable[[], str]]:
    rng = random.Random(0)
    originals = [e for number in range(20) for e in tape.exchanges(f"t{number}")]
    began = clock.from_iso(originals[0]["started_at"])

    def step() -> int:
        return rng.randrange(1, steps)

    def task() -> int:
        return rng.randrange(ROLLOUTS // GROUP_SIZE)

    def trajectory() -> str:
        return f"/trajectories/{step()}-t{rng.randrange(ROLLOUTS)}"

    def since() -> str:
        return f"/trajectories?since={clock.to_iso(began - step() * STEP_TIME)}"

    def second_page() -> str:
        return f"/trajectories?cursor={tape.get('/api/v1' + since()).json()['next_cursor']}"

    return {
        "list, first page": lambda: "/trajectories",
        "list, any page": second_page,
        "filter by time": since,
        "filter by run": lambda: f"/trajectories?run={step()}-step",
        "filter by group": lambda: f"/trajectories?group=task{task()}",
        "filter by run and group": lambda: f"/trajectories?run={step()}-step&group=task{task()}",
        "filter by a common model": lambda: "/trajectories?model=policy",
        "filter by a rare model": lambda: "/trajectories?model=judge",
        "filter by a common reward": lambda: f"/trajectories?min_reward={rng.random() * 0.99}",
        "filter by a rare reward": lambda: "/trajectories?min_reward=1.5",
        "filter by unfinished": lambda: "/trajectories?finished=false",
        "filter by common metadata": lambda: f"/trajectories?metadata.task={task()}",
        "filter by rare metadata": lambda: "/trajectories?metadata.env=rare",
        "filter by four at once": lambda: (
            f"/trajectories?model=policy&metadata.env=code&metadata.task={task()}&min_reward=0.9"
        ),
        "fetch a trajectory": trajectory,
        "fetch its exchanges": lambda: f"{trajectory()}/exchanges",
        "fetch its records": lambda: f"{trajectory()}/records",
        "fetch an exchange": lambda: f"/exchanges/{step()}-{rng.choice(originals)['id']}",
        "fetch by response id": lambda: (
            f"/exchanges/{step()}-{rng.choice(originals)['response_id']}"
        ),
        "fetch a group": lambda: f"/groups/task{task()}?run={step()}-step",
        "10 groups of a run": lambda: f"/groups?run={step()}-step&limit=10",
        "10 groups, by common metadata": lambda: f"/groups?metadata.task={task()}&limit=10",
        "10 groups, by a rare reward": lambda: "/groups?min_reward=0.9999&limit=10",
        "10 records of a run": lambda: f"/records?run={step()}-step&limit=10",
    }


def measure(tape: Tape, path: Callable[[], str], samples: int) -> list[float]:
    found = []
    for target in [path() for _ in range(samples)]:
        began = time.perf_counter()
        response = tape.get(f"/api/v1{target}")
        found.append((time.perf_counter() - began) * 1000)
        if response.raise_for_status().json().get("data") == []:
            raise SystemExit(f"{target} found nothing, so its time means nothing.")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--exchanges", type=int, default=1_000_000)
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--keep", metavar="FOLDER", help="keep the database here, and reuse it")
    args = parser.parse_args()
    steps = max(args.exchanges // (ROLLOUTS * WORKLOAD.turns), 2)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        url = stack.enter_context(Postgres(args.keep)).url("postgres")
        engine, _ = stack.enter_context(load_engine())
        options = [f"--upstream={engine}", f"--db={url}", f"--data-dir={folder}", "--no-worker"]
        tape = stack.enter_context(as_process(Path(folder, "log"), *options))
        if not tape.api("/trajectories")["data"]:
            fill(tape, url, folder, steps)
        elif not tape.trajectories(model="judge"):
            raise SystemExit(f"{args.keep} was only partly filled. Delete it.")
        began = time.perf_counter()
        stats = tape.api("/stats")
        steps = stats["trajectories"] // ROLLOUTS
        print(f"\n{stats['exchanges']:,} exchanges in {stats['trajectories']:,} trajectories.")
        print(f"Counting them all (/stats) took {time.perf_counter() - began:.1f} s.\n")
        print("| Request | p50, ms | p95, ms |\n|---|---|---|")
        slowest = 0.0
        for name, path in requests(tape, steps).items():
            p50, p95 = np.percentile(measure(tape, path, args.samples), [50, 95])
            print(f"| {name} | {p50:.0f} | {p95:.0f} |", flush=True)
            slowest = max(slowest, p95)
    print(f"\nLoad average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores.")
    return int(slowest >= TARGET_MS)


if __name__ == "__main__":
    sys.exit(main())
