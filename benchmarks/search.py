"""How fast a search answers over 100,000 trajectories, on SQLite and on PostgreSQL.

    python -m benchmarks.search [--keep FOLDER]

Each trajectory is a short conversation, stored by the real ingester and indexed by the real
indexer. One in ten is in Chinese characters. Each search asks a real server for a page of 100 over
HTTP, and its answer is checked against the texts.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.loadtool import WORDS, ZIPF
from tests.support.load import load_engine
from tests.support.postgres import Postgres
from tests.support.searching import call, said
from tests.support.servers import Tape, as_process
from tests.support.toy import user
from tokentape.capture_store.database import Database, batches
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.model.capture import Capture
from tokentape.worker.indexer import Indexer

TARGET_MS = 300
PAGE = 100
ASKED, ANSWERED = 200, 100
SYSTEM = "You are a support agent. Be brief, and never promise a refund."
CHARACTERS = [chr(0x4E00 + number) for number in range(3000)]


def make_texts(count: int) -> list[tuple[str, str]]:
    """Return each trajectory's question and answer. Words and characters follow Zipf's law."""
    rng, weights = np.random.default_rng(0), np.array(ZIPF)

    def draw(units: list[str], length: int) -> list[str]:
        drawn = np.searchsorted(weights, rng.random(length) * weights[len(units) - 1])
        return list(map(units.__getitem__, drawn.tolist()))

    return [
        tuple(
            " ".join(draw(WORDS, length)) if number % 10 else "".join(draw(CHARACTERS, length))
            for length in (ASKED, ANSWERED)
        )
        for number in range(count)
    ]


def fill(url: str, texts: list[tuple[str, str]]) -> None:
    with closing(Database(url)) as database:
        ingester, indexer, seconds = Ingester(database), Indexer(database), 0.0
        for numbers in batches(range(len(texts)), 1000):
            calls = []
            for number in numbers:
                asked, answered = texts[number]
                messages = [{"role": "system", "content": SYSTEM}, user(asked)]
                calls.append(call(messages, said(answered), user=f"user{number % 1000}"))
                calls[-1].trajectory_id = f"t{number}"
            ingester.ingest(list(map(Capture, calls)))
            began = time.perf_counter()
            while indexer.index_some():
                pass
            seconds += time.perf_counter() - began
            print(f"\r{numbers[-1] + 1:,} indexed in {seconds:.0f} s. ", end="", file=sys.stderr)
        database.reclaim_space()  # On PostgreSQL, what autovacuum would do in time.


def phrases(texts: list[tuple[str, str]]) -> dict[str, Callable[[], str]]:
    rng = random.Random(0)

    def quoted(length: int) -> str:
        words = texts[rng.randrange(len(texts) // 10) * 10 + 1][0].split()
        return " ".join(words[(at := rng.randrange(ASKED - length)) : at + length])

    def quoted_characters() -> str:
        at = rng.randrange(ASKED - 4)
        return texts[rng.randrange(len(texts) // 10) * 10][0][at : at + 4]

    def absent(make: Callable[[], str]) -> str:
        while expected(texts, phrase := make()):
            pass
        return phrase

    return {
        "rare: five words of one conversation": partial(quoted, 5),
        "rare: four Chinese characters": quoted_characters,
        "any two words of a conversation": partial(quoted, 2),
        "common: two of the five commonest words": lambda: " ".join(rng.sample(WORDS[:5], 2)),
        "common: one of the ten commonest characters": lambda: rng.choice(CHARACTERS[:10]),
        "common: a phrase in every conversation": lambda: "never promise a refund",
        "absent: an unknown word": lambda: f"{rng.choice(WORDS[:100])} zzz{rng.randrange(999)}",
        "absent: one Chinese character": lambda: chr(0x7000 + rng.randrange(999)),
        "absent: six of the ten commonest words": partial(
            absent, lambda: " ".join(rng.sample(WORDS[:10], 6))
        ),
    }


def expected(texts: list[tuple[str, str]], phrase: str) -> list[str]:
    """Return the first page, by plain search."""
    needle, found = f" {phrase} " if phrase.isascii() else phrase, []
    for number, (asked, answered) in enumerate(texts):
        if needle in f" {asked} | {answered} " or needle in SYSTEM.replace(".", " "):
            found.append(f"t{number}")
            if len(found) == PAGE:
                break
    return found


def measure(
    tape: Tape, cases: dict[str, list[str]], answers: dict[str, list[str]]
) -> list[np.ndarray]:
    cells = []
    for asked in cases.values():
        found = []
        for phrase in asked:
            began = time.perf_counter()
            page = tape.api("/trajectories", q=phrase, limit=PAGE)
            found.append((time.perf_counter() - began) * 1000)
            if page["pending"] or [item["id"] for item in page["data"]] != answers[phrase]:
                raise SystemExit(f"The answer to {phrase!r} is wrong.")
        cells.append(np.percentile(found, [50, 95]))
    return cells


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trajectories", type=int, default=100_000)
    parser.add_argument("--samples", type=int, default=40)
    parser.add_argument("--keep", metavar="FOLDER", help="keep the stores here, and reuse them")
    args = parser.parse_args()
    texts = make_texts(args.trajectories)
    cases = {name: [make() for _ in range(args.samples)] for name, make in phrases(texts).items()}
    answers = {phrase: expected(texts, phrase) for asked in cases.values() for phrase in asked}
    columns = []
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        engine, _ = stack.enter_context(load_engine())
        kept = Path(args.keep or scratch).absolute()
        postgres = stack.enter_context(Postgres(args.keep and kept / "postgresql"))
        for number, url in enumerate((f"sqlite:///{kept}/search.db", postgres.url("postgres"))):
            if not (is_filled := kept / f"filled-{number}-{len(texts)}").exists():
                fill(url, texts)
                is_filled.touch()
            options = [f"--db={url}", f"--data-dir={scratch / str(number)}", "--no-worker"]
            with as_process(scratch / "log", f"--upstream={engine}", *options) as tape:
                columns.append(measure(tape, cases, answers))
    print("\n| Phrase | SQLite, p50 and p95 in ms | PostgreSQL |\n|---|---|---|")
    for name, *cells in zip(cases, *columns, strict=True):
        print(f"| {name} | {' | '.join(f'{p50:.0f}, {p95:.0f}' for p50, p95 in cells)} |")
    print(f"\nLoad average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores.")
    return int(np.max(columns) >= TARGET_MS)


if __name__ == "__main__":
    sys.exit(main())
