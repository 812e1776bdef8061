"""Peak memory of `tokentape export --cursor`, at several sizes of the store.

    python -m benchmarks.export_memory [--format FORMAT] [RECORDS ...]

Each trajectory is one call with ten choices, so ten records, of 1,800 prompt and 200 sampled
tokens. Nothing is built beforehand: the export does that too, and it counts towards the peak.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from tokentape.capture_store.database import Database
from tokentape.capture_store.ingest.imports import Survey, import_trajectories
from tokentape.formats.dump import IncomingTrajectory
from tokentape.model import clock
from tokentape.model.exchange import Exchange, Generation, Protocol, Status
from tokentape.model.jsonio import Document
from tokentape.model.names import new_id

CHOICES, PROMPT_TOKENS, SAMPLED_TOKENS, VOCABULARY, GROUP_SIZE = 10, 1800, 200, 150_000, 8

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


def measure(records: int, format: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with closing(Database(folder / "tokentape.db")) as database:
            lines = ((f"line {n}", rollout(n)) for n in range(records // CHOICES))
            import_trajectories(database, lines, Survey())
        export = [sys.executable, "-m", "tokentape", "export", str(folder / "out")]
        export += [f"--data-dir={folder}", "--cursor=nightly", f"--format={format}"]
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
    arguments = parser.parse_args()
    for size in arguments.records:
        measure(size, arguments.format)
