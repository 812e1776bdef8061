"""What reads cost a real server: memory for one record, and time for a whole training step.

The calls are put into a new SQLite store as vLLM would have served them with Qwen3. The server
then starts with that tokenizer, and has loaded it before anything is measured.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

import tokentape
from benchmarks.worker import SHAPES, lab_tokenizer, rollout
from tests.support.servers import Tape, as_process
from tests.support.upstream import Upstream
from tokentape.app.building import make_tokenizers
from tokentape.app.settings import BuildSettings
from tokentape.capture_store.database import Database
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.model.capture import Capture

READERS, SPLITTING_TURNS, GROUP_SIZE = 8, 300, 8
TARGET_MB, TARGET_SECONDS = 50, 30


@contextmanager
def serving(tokenizer: str, shape: str, count: int, turns: int) -> Iterator[Tape]:
    """Serve `count` unfinished rollouts, none of which is built."""
    vocabulary = make_tokenizers(BuildSettings(tokenizer=[tokenizer])).find(None, None).vocabulary
    lengths = {"warm-up": 2} | {f"rollout-{number}": turns for number in range(count)}
    with tempfile.TemporaryDirectory() as folder, Upstream() as engine:
        with closing(Database(Path(folder, "tokentape.db"))) as database:
            ingester = Ingester(database)
            for seed, (name, length) in enumerate(lengths.items()):
                calls = list(rollout(vocabulary, SHAPES[shape], length, seed))
                for call in calls:
                    call.trajectory_id = name
                ingester.ingest([Capture(call) for call in calls])
        options = [f"--upstream={engine.url}", f"--data-dir={folder}", f"--tokenizer={tokenizer}"]
        with as_process(Path(folder, "log"), *options, "--build-after=3600") as tape:
            assert all(r["content_attribution_complete"] for r in tape.records("warm-up"))
            yield tape


def megabytes(pid: int, field: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


def added_memory(tape: Tape) -> float:
    """The rollout is not built yet, so this includes waiting for that."""
    pid = tape.process.pid
    before = megabytes(pid, "VmRSS")
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
    with ThreadPoolExecutor(READERS) as pool:
        path = "/trajectories/rollout-0/records"
        pages = list(pool.map(lambda _: tape.api(path, limit=1), range(READERS)))
    assert all(page["data"][0]["record_count"] == SPLITTING_TURNS for page in pages)
    return megabytes(pid, "VmHWM") - before


async def finish_and_read(url: str, count: int) -> tuple[int, int]:
    """Return how many rows and tokens came."""
    async with tokentape.AsyncClient(url) as client:
        await asyncio.gather(
            *(
                client.update(
                    f"rollout-{n}", reward=n % 2, group=f"g{n // GROUP_SIZE}", finished=True
                )
                for n in range(count)
            )
        )
        rows = client.rows("verl", finished=True)
        sizes = [len(row["prompt_ids"]) + len(row["response_ids"]) async for row in rows]
    assert not rows.left_out, rows.left_out
    return len(sizes), sum(sizes)


def cpu_seconds(tape: Tape) -> list[float]:
    server = psutil.Process(tape.process.pid)
    workers = sum(sum(child.cpu_times()[:2]) for child in server.children())
    return [sum(server.cpu_times()[:2]), workers, time.process_time()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=512)
    parser.add_argument("--turns", type=int, default=30)
    parser.add_argument("--shape", choices=SHAPES, default="appending", help="of those rollouts")
    options, tokenizer = parser.parse_args(), lab_tokenizer()
    print("| Read | Measured | Target |\n|---|---|---|")
    with serving(tokenizer, "splitting", 1, SPLITTING_TURNS) as tape:
        added = added_memory(tape)
    what = f"{READERS} `records?limit=1` of a {SPLITTING_TURNS}-turn splitting rollout"
    print(f"| Proxy memory added by {what} | {added:.0f} MB | {TARGET_MB} MB |", flush=True)
    with serving(tokenizer, options.shape, options.rollouts, options.turns) as tape:
        began, before = time.monotonic(), cpu_seconds(tape)
        rows, tokens = asyncio.run(finish_and_read(tape.url, options.rollouts))
        seconds, after = time.monotonic() - began, cpu_seconds(tape)
    assert rows == options.rollouts * (1 if options.shape == "appending" else options.turns)
    what = f"{options.rollouts} {options.shape} rollouts of {options.turns} turns"
    print(
        f"| {what}, from their rewards to their last row | {seconds:.1f} s | {TARGET_SECONDS} s |"
    )
    proxy, worker, client = (end - start for start, end in zip(before, after, strict=True))
    print(f"\n{rows:,} rows of {tokens:,} tokens in all. ", end="")
    print(f"CPU: proxy {proxy:.1f} s, worker {worker:.1f} s, client {client:.1f} s.")
    return int(added > TARGET_MB or seconds > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
