"""What a call costs the PostgreSQL that all replicas share, and how far SQL falls behind.

    python -m benchmarks.cluster

Two proxies with a journal each take a conversation's turns alternately, as behind a load balancer,
at full speed. PostgreSQL syncs its commits, and itself samples whether the writer lock is held. So
that time includes the commit, and all that a busy proxy makes the lock wait for.
"""

import argparse
import asyncio
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event
from typing import Any

import orjson
import psycopg
import uvloop

from benchmarks import loadtool
from tests.support.load import load_engine
from tests.support.postgres import Postgres
from tests.support.servers import Tape, as_process, run, wait_until

TARGET_LAG_SECONDS = 2.0
TARGET_LOCK_MS = 0.5
REQUESTS, BUILDS = 100, 50

_SMALL = loadtool.Workload(1, 32, first_prompt=200, output=50, stream=False, turns=10, growth=100)
_LONG = replace(_SMALL, concurrency=4, first_prompt=100_000, output=128, turns=1000, growth=20)
# While a writer has the lock, the row that others see bears its transaction's id.
_SAMPLER = """
CREATE FUNCTION pg_temp.sample(OUT held int, OUT total int) AS $$ BEGIN
    held := 0; total := 100;
    FOR n IN 1..total LOOP
        PERFORM pg_sleep(0.001);
        held := held + (SELECT (NOT (xmax = '0' OR xmax = xmin))::int FROM revision_counter);
    END LOOP;
END $$ LANGUAGE plpgsql"""
_COUNTERS = """
SELECT value, pg_current_wal_insert_lsn() - '0/0', pg_database_size(current_database())
FROM revision_counter"""


@dataclass
class Used:
    """Of the shared resources."""

    lock_ms: float = 0.0
    cpu_ms: float = 0.0
    locks: int = 0
    log_bytes: int = 0
    stored_bytes: int = 0


class Bench:
    def __init__(self, postgres: Postgres, url: str, tapes: Sequence[Tape]) -> None:
        self.tapes = tapes
        self._sql = psycopg.connect(url, autocommit=True)
        self._sampler = psycopg.connect(url, autocommit=True)
        self._sampler.execute(_SAMPLER)
        pid = int((postgres.folder / "data" / "postmaster.pid").read_text().split()[0])
        self._server = loadtool.TreeMeter(pid)
        self._own = [loadtool.TreeMeter(c.info.backend_pid) for c in (self._sql, self._sampler)]
        self._seeds = itertools.count()
        self._answered = 0

    def close(self) -> None:
        self._sql.close()
        self._sampler.close()

    @contextmanager
    def measuring(self) -> Iterator[Used]:
        used, stop = Used(), Event()
        before, cpu = self._row(_COUNTERS), self._cpu_seconds()
        self._sql.commit()
        with ThreadPoolExecutor(1) as thread:
            held = thread.submit(self._held_seconds, stop)
            try:
                yield used
            finally:
                stop.set()
        used.lock_ms, used.cpu_ms = held.result() * 1000, (self._cpu_seconds() - cpu) * 1000
        changes = (int(new - old) for new, old in zip(self._row(_COUNTERS), before, strict=True))
        used.locks, used.log_bytes, used.stored_bytes = changes

    def stop_writers(self) -> None:
        """Let calls pile up in the journals until the next measurement begins."""
        self._sql.execute("BEGIN; LOCK TABLE revision_counter")

    def conversations(self, workload: loadtool.Workload, base: str) -> Iterator[Iterator[bytes]]:
        """Give the requests of one conversation after another."""
        for seed in map(str, self._seeds):
            yield _requests(workload, seed, base.format(seed))

    def call(self, conversations: Iterator[Iterator[bytes]], clients: int, seconds: float) -> int:
        """Return how many calls were answered."""
        before, deadline = self._answered, time.monotonic() + seconds

        async def client(number: int) -> None:
            ports = [loadtool.loopback_port(tape.url) for tape in self.tapes]
            streams = [await asyncio.open_connection(loadtool.HOST, port) for port in ports]
            for turn, request in enumerate(itertools.chain.from_iterable(conversations), number):
                reader, writer = streams[turn % len(streams)]
                writer.write(request)
                (_, status, *_), headers = await loadtool.read_head(reader)
                await loadtool.read_body(reader, headers, [])
                if status != "200":
                    raise SystemExit(f"A call was answered with {status}.")
                self._answered += 1
                if time.monotonic() > deadline:
                    break
            for _, writer in streams:
                writer.close()

        async def everyone() -> None:
            await asyncio.gather(*map(client, range(clients)))

        uvloop.run(everyone())
        return self._answered - before

    def lag(self) -> float:
        """Wait until SQL has every call. No read asks for that, so the proxies take their time."""
        began = time.monotonic()
        wait_until(lambda: self._row("SELECT count(*) FROM exchanges")[0] == self._answered)
        return time.monotonic() - began

    def _row(self, query: Any) -> tuple[Any, ...]:
        return self._sql.execute(query).fetchall()[0]

    def _cpu_seconds(self) -> float:
        return self._server.cpu_seconds() - sum(meter.cpu_seconds() for meter in self._own)

    def _held_seconds(self, stop: Event) -> float:
        seconds = 0.0
        while not stop.is_set():
            began = time.monotonic()
            held, total = self._sampler.execute("SELECT * FROM pg_temp.sample()").fetchall()[0]
            seconds += (time.monotonic() - began) * held / total
        return seconds


def _requests(workload: loadtool.Workload, seed: str, base: str) -> Iterator[bytes]:
    head = f"POST {base}/v1/chat/completions HTTP/1.1\r\nhost: {loadtool.HOST}\r\n"
    for messages in loadtool.conversation(workload, seed):
        body = orjson.dumps({"model": loadtool.MODEL} | loadtool.request_fields(workload, messages))
        yield f"{head}content-length: {len(body)}\r\n\r\n".encode() + body


def _print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _print_head(*names: str) -> None:
    print(f"| {' | '.join(names)} |\n{'|---' * len(names)}|")


def _report(name: str, used: Used, calls: int, *load: str) -> float:
    """Print a row, and return the lock's milliseconds for a call."""
    lock_ms = used.lock_ms / calls
    costs = [f"{lock_ms:.2f}", f"{used.cpu_ms / calls:.2f}"]
    costs += [f"{size / calls / 1000:.1f}" for size in (used.log_bytes, used.stored_bytes)]
    _print_row(name, *load, f"{calls / used.locks:.0f}", *costs, f"{1000 / lock_ms:,.0f}")
    return lock_ms


def measure_calls(bench: Bench) -> bool:
    """Return whether both targets are met."""

    def live(
        name: str, conversations: Iterator[Iterator[bytes]], clients: int, seconds: float
    ) -> tuple[float, float]:
        with bench.measuring() as used:
            calls = bench.call(conversations, clients, seconds)
            lag = bench.lag()
        return lag, _report(name, used, calls, f"{calls / seconds:,.0f}", f"{lag:.1f}")

    costs = ["Writer lock, ms", "CPU, ms", "WAL, kB", "Stored, kB"]
    load = ["Sent a second", "SQL behind, s", "Calls a batch"]
    _print_head("Call", *load, *costs, "Calls a second that fill the lock")
    unnamed, named = (bench.conversations(_SMALL, base) for base in ("", "/t/{}"))
    lag, _ = live("Small, unnamed", unnamed, _SMALL.concurrency, 20)
    live("Small, named", named, _SMALL.concurrency, 8)

    rollouts = list(itertools.islice(bench.conversations(_LONG, "/t/{}"), _LONG.concurrency))
    bench.call((itertools.islice(turns, 2) for turns in rollouts), len(rollouts), 60)
    bench.lag()
    _, lock_ms = live("A turn at 100k tokens", iter(rollouts), len(rollouts), 12)
    bench.stop_writers()
    calls = bench.call(iter(rollouts), len(rollouts), 8)
    with bench.measuring() as used:
        bench.lag()
    _report("The same, from a backlog", used, calls, "", "")
    fresh = bench.conversations(replace(_LONG, turns=1), "/t/{}")
    live("100k tokens, all new", fresh, _LONG.concurrency, 6)
    return lag <= TARGET_LAG_SECONDS and lock_ms <= TARGET_LOCK_MS


def measure_the_rest(bench: Bench, *store: str) -> None:
    costs = ["Writer locks", "Writer lock, ms", "CPU, ms", "WAL, bytes"]
    _print_head("Other work", *costs)

    def row(name: str, used: Used, count: int) -> None:
        times = (f"{ms / count:.2f}" for ms in (used.lock_ms, used.cpu_ms))
        _print_row(name, f"{used.locks / count:.2g}", *times, f"{used.log_bytes // count:,}")

    with bench.measuring() as used:
        time.sleep(seconds := 5)
    row("A second of an idle proxy", used, seconds * len(bench.tapes))
    tapes = list(itertools.islice(itertools.cycle(bench.tapes), REQUESTS))
    with bench.measuring() as used:
        for number, tape in enumerate(tapes):
            tape.label(f"labelled-{number}", reward=1)
    row("A reward", used, REQUESTS)
    with bench.measuring() as used:
        for number, tape in enumerate(tapes):
            tape.api(f"/trajectories/labelled-{number}")
    row("A read of one trajectory", used, REQUESTS)
    rollouts = itertools.islice(bench.conversations(_SMALL, "/t/{}"), BUILDS)
    bench.call(rollouts, _SMALL.concurrency, 60)
    bench.lag()
    with bench.measuring() as used:
        offline = os.environ | {"HF_HUB_OFFLINE": "1"}  # The engine's model has no tokenizer.
        run("worker", "--once", *store, env=offline).check_returncode()
    row("Building the records of 10 small turns", used, BUILDS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pgbouncer", action="store_true", help="put it before PostgreSQL")
    args = parser.parse_args()
    load_before = os.getloadavg()[0]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres = Postgres(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        postgres.start(fsync="on")
        stack.callback(postgres.stop)
        url = postgres.new_database()
        db = stack.enter_context(postgres.pooled(url)) if args.pgbouncer else url
        store = [f"--db={db}", f"--data-dir={folder}"]
        run("migrate", *store).check_returncode()
        engine, _ = stack.enter_context(load_engine())
        options = [f"--upstream={engine}", f"--db={db}", "--no-worker"]
        tapes = [
            stack.enter_context(
                as_process(folder / f"{n}.log", *options, f"--data-dir={folder}/{n}")
            )
            for n in range(2)
        ]
        bench = stack.enter_context(closing(Bench(postgres, url, tapes)))
        measure_the_rest(bench, *store)  # First, while autovacuum has nothing to do.
        print()
        is_met = measure_calls(bench)
    loads = f"{load_before:.1f} before and {os.getloadavg()[0]:.1f} after"
    print(f"\nLoad average: {loads}, on {os.cpu_count()} cores.")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
