"""Peak memory of `tokentape export --cursor`, at several sizes of the store.

    python -m benchmarks.export_memory [--format FORMAT] [--clean] [--postgresql] [RECORDS ...]

Each trajectory is one call with ten choices, so ten records, of 1,800 prompt and 200 sampled
tokens. Nothing is built beforehand: the export does that too, and it counts towards the peak.

With --clean the export redacts, dedupes and splits. Each trajectory is then a support ticket on
Qwen3's vocabulary, with three calls and two records, and two in three hold a sensitive value.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, nullcontext
from pathlib import Path

import numpy as np

from tests.support import week
from tests.support.postgres import Postgres
from tokentape.capture_store.database import Database
from tokentape.capture_store.ingest.imports import Survey, import_trajectories
from tokentape.formats.dump import IncomingTrajectory
from tokentape.model import clock
from tokentape.model.exchange import Exchange, Generation, Protocol, Status
from tokentape.model.jsonio import Document
from tokentape.model.names import new_id

CHOICES, PROMPT_TOKENS, SAMPLED_TOKENS, VOCABULARY, GROUP_SIZE = 10, 1800, 200, 150_000, 8
CLEANING = ["--sensitive=redact", "--dedupe", "--eval-fraction=0.1"]
CLEANING += [f"--sensitive-pattern={week.ACCOUNT_PATTERN}"]

# A child begins with its parent's memory as its peak, so a small process stands in between.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_maxrss * 1024, usage.ru_utime + usage.ru_stime)
"""


def rollout(number: int) -> IncomingTrajectory:
    random = np.random.default_rng(number)
    prompt = random.integers(VOCABULARY, size=PROMPT_TOKENS, dtype=np.int32)
    generations = [
        Generation(
            index=index,
            prompt_token_ids=prompt,
            token_ids=random.integers(VOCABULARY, size=SAMPLED_TOKENS, dtype=np.int32),
            logprobs=-random.exponential(size=SAMPLED_TOKENS),
            finish_reason="length",
        )
        for index in range(CHOICES)
    ]
    name, now, body = f"rollout-{number}", clock.now(), Document.of({})
    exchange = Exchange(
        new_id("ex"), name, Protocol.CHAT, "policy", Status.COMPLETE, 200, now, now, body, body
    )
    exchange.generations = generations
    labels = {"group": f"task-{number // GROUP_SIZE}", "reward": random.random(), "finished": True}
    return IncomingTrajectory(name, labels, [exchange])


def tickets(count: int) -> Iterator[IncomingTrajectory]:
    for ticket in week.week(count):
        yield IncomingTrajectory(
            ticket.name, ticket.labels | {"finished": True}, ticket.exchanges()
        )


def measure(records: int, format: str, clean: bool, server: Postgres | None) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        url = server.new_database() if server else f"sqlite:///{folder}/tokentape.db"
        made = tickets(records // 2) if clean else map(rollout, range(records // CHOICES))
        with closing(Database(url)) as database:
            lines = ((f"line {n}", one) for n, one in enumerate(made))
            import_trajectories(database, lines, Survey())
        export = [sys.executable, "-m", "tokentape", "export", str(folder / "out"), f"--db={url}"]
        export += [f"--data-dir={folder}", "--cursor=nightly", f"--format={format}"]
        export += CLEANING if clean else []
        environ = {k: v for k, v in os.environ.items() if not k.startswith("TOKENTAPE_")}
        measured = subprocess.check_output([sys.executable, "-c", MEASURE, *export], env=environ)
        peak, seconds = map(float, measured.split())
        manifest = json.loads(next(folder.glob("out/*/manifest.json")).read_text())
    written = sum(shard["bytes"] for shard in manifest["shards"])
    print(
        f"{manifest['counts']['rows']:>9,} rows  peak {peak / 1e6:4.0f} MB  CPU {seconds:4.0f} s  "
        f"{written / 1e6:5.0f} MB in {len(manifest['shards'])} shards",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("records", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument("--format", default="records")
    parser.add_argument("--clean", action="store_true")
    parser.add_argument("--postgresql", action="store_true")
    arguments = parser.parse_args()
    with Postgres() if arguments.postgresql else nullcontext() as server:
        for size in arguments.records:
            measure(size, arguments.format, arguments.clean, server)
