"""What the journal costs: bytes and CPU for a late turn of a long rollout, and waiting for syncs.

It drives the recorder itself, on SQLite. Give it a folder on the disk that a server would use.
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import uvloop

from tokentape.capture_store.database import Database
from tokentape.capture_store.ingest.journal import Journal
from tokentape.capture_store.ingest.recorder import Recorder
from tokentape.model import clock
from tokentape.model.capture import Capture
from tokentape.model.exchange import Exchange, Generation, GroupedBy, Protocol, Status
from tokentape.model.jsonio import Document
from tokentape.model.names import new_id

WORDS = np.array(["".join(random.Random(n).choices("etaoinshrdlu", k=3)) for n in range(20_000)])
TOOL_TOKENS, REPLY_TOKENS = 400, 100
TURNS = 4
SMALL_CALLS = 3000


class Rollout:
    """A token is 4 bytes of text and 4 of id. The tools come after the messages, as from an SDK."""

    def __init__(self, number: int, tokens: int, tools: int) -> None:
        self._name, self._rng = f"rollout-{number}", np.random.default_rng(number)
        self._ids, self._messages = np.empty(0, np.int32), []
        self._tools = [{"name": self._say(tools)[1]}]
        self._messages.append({"role": "system", "content": self._say(tokens - tools)[1]})

    def turn(self, given: int = TOOL_TOKENS, sampled: int = REPLY_TOKENS) -> Capture:
        self._messages.append({"role": "user", "content": self._say(given)[1]})
        request = Document.of({"messages": self._messages, "tools": self._tools})
        prompt, (ids, text) = self._ids, self._say(sampled)
        self._messages.append(reply := {"role": "assistant", "content": text})
        generation = Generation(0, prompt, ids, -self._rng.random(sampled), message=reply)
        exchange = Exchange(
            *(new_id("ex"), self._name, Protocol.CHAT, "policy", Status.COMPLETE, 200),
            *(clock.now(), clock.now(), request, Document.of({"choices": [{"message": reply}]})),
            generations=[generation],
            grouped_by=GroupedBy.URL,
        )
        return Capture(exchange)

    def _say(self, tokens: int) -> tuple[np.ndarray, str]:
        ids = self._rng.integers(len(WORDS), size=tokens, dtype=np.int32)
        self._ids = np.concatenate([self._ids, ids])
        return ids, " ".join(WORDS[ids].tolist())


@contextmanager
def recording(folder: str, *, syncs: bool) -> Iterator[Recorder]:
    with tempfile.TemporaryDirectory(dir=folder) as data, closing(Database(Path(data, "db"))) as db:
        db.check_schema()
        recorder = Recorder(Journal(Path(data, "journal"), syncs=syncs), db)
        yield recorder
        recorder.stop()


def late_turns(folder: str, count: int, *, drains: bool) -> str:
    """With `drains`, the journal is emptied every 50 calls. Without, only after the last."""
    rollouts = [Rollout(number, 100_000, 2000) for number in range(count)]
    sizes, appending, draining = [], 0.0, 0.0
    with recording(folder, syncs=True) as recorder:
        for rollout in rollouts:
            first = recorder.journal.backlog_bytes
            recorder.record(rollout.turn())
            first = recorder.journal.backlog_bytes - first
            recorder.journal.flush()
        recorder.sync()
        calls = rollouts * max(TURNS, 100 // count)
        for number, rollout in enumerate(calls, 1):
            call, before, began = (
                rollout.turn(),
                recorder.journal.backlog_bytes,
                time.process_time(),
            )
            recorder.record(call)
            recorder.journal.flush()
            appending += (appended := time.process_time()) - began
            sizes.append(recorder.journal.backlog_bytes - before)
            if number == len(calls) or (drains and number % 50 == 0):
                recorder.sync()
                draining += time.process_time() - appended
    return (
        f"| {count} | {'up' if drains else 'away, then back'} | {first / 1000:.0f} kB "
        f"| {statistics.mean(sizes) / 1000:.1f} kB | {appending / len(calls) * 1000:.2f} ms "
        f"| {draining / len(calls) * 1000:.2f} ms |"
    )


def small_calls(folder: str, at_once: int, *, syncs: bool) -> str:
    calls = [Rollout(number, 20, 0).turn(20, 20) for number in range(SMALL_CALLS)]
    waits = []

    async def agent(recorder: Recorder) -> None:
        while calls:
            call, began = calls.pop(), time.perf_counter()
            recorder.record(call)
            assert await recorder.synced(call)
            waits.append(time.perf_counter() - began)
            await asyncio.sleep(0)

    async def agents(recorder: Recorder) -> None:
        await asyncio.gather(*(agent(recorder) for _ in range(at_once)))

    with recording(folder, syncs=syncs) as recorder:
        began = time.process_time()
        uvloop.run(agents(recorder))
        cpu = (time.process_time() - began) / SMALL_CALLS
    wait = statistics.median(waits)
    return (
        f"| {at_once} | {'on' if syncs else 'off'} | {cpu * 1000:.3f} ms | {wait * 1000:.2f} ms |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".")
    folder = parser.parse_args().folder
    new = TOOL_TOKENS + REPLY_TOKENS
    print(f"Rollouts at 100,000 tokens, each turn adding {new}. CPU is for each later turn.\n")
    print("| Rollouts | Database | First entry | Later entries | CPU to write | CPU to drain |")
    print("|---|---|---|---|---|---|")
    for count, drains in ((8, True), (300, True), (300, False)):
        print(late_turns(folder, count, drains=drains), flush=True)
    print("\nSmall calls.\n\n| At once | Syncing | CPU to write | Median wait |\n|---|---|---|---|")
    for at_once, syncs in ((1, False), (1, True), (8, True), (64, True)):
        print(small_calls(folder, at_once, syncs=syncs), flush=True)


if __name__ == "__main__":
    main()
