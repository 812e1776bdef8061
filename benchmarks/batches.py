"""What reading a batch costs as Arrow, with `client.batch`, and as JSON turned into numpy arrays.

Each record is a rollout in which the model wrote half of the tokens. The two ways are checked to
give the same arrays.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil

import tokentape
from benchmarks.worker import exchange
from tests.support.servers import Tape, as_process
from tests.support.upstream import Upstream
from tokentape.capture_store.database import Database
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.model import jsonio
from tokentape.model.capture import Capture

GROUP_SIZE, TARGET = 8, 5
ARRAYS = {"prompt_ids": "i4", "completion_ids": "i4", "logprobs": "f8", "env_mask": "u1"}


def rollout(number: int, tokens: int, turns: int) -> Iterator[Capture]:
    ids = np.random.default_rng(number).integers(150_000, size=tokens, dtype=np.int32)
    messages, half = [], tokens // turns // 2
    for start in range(half, tokens, 2 * half):
        messages = [*messages, {"role": "user", "content": f"{number} {start}"}]
        reply = {"role": "assistant", "content": "OK."}
        call = exchange(messages, reply, ids[:start], ids[start : start + half])
        call.trajectory_id, messages = f"rollout-{number}", [*messages, reply]
        yield Capture(call, "run", f"group-{number // GROUP_SIZE}")


def as_json(tape: Tape) -> list[dict]:
    rows, page = [], {"next_cursor": "", "has_more": True}
    while page["has_more"]:
        params = {"format": "trl-grpo", "limit": 1000, "cursor": page["next_cursor"]}
        page = jsonio.loads(tape.get("/api/v1/batches/step/rows", params=params).content)
        rows += (row | {n: np.array(row[n], t) for n, t in ARRAYS.items()} for row in page["data"])
    return rows


def timed(server: psutil.Process, read: Callable[[], list[dict]]) -> tuple[list[dict], np.ndarray]:
    def clocks() -> np.ndarray:
        return np.array([sum(server.cpu_times()[:2]), time.process_time(), time.monotonic()])

    began = clocks()
    return read(), clocks() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=32_768)
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    costs: dict[str, list[np.ndarray]] = {"JSON": [], "Arrow": []}
    with tempfile.TemporaryDirectory() as folder, Upstream() as engine:
        with closing(Database(Path(folder, "tokentape.db"))) as database:
            for number in range(options.records):
                Ingester(database).ingest(list(rollout(number, options.tokens, options.turns)))
        flags = (f"--upstream={engine.url}", f"--data-dir={folder}", "--no-worker")
        with as_process(Path(folder, "log"), *flags) as tape, tokentape.Client(tape.url) as client:
            for number in range(options.records):
                client.update(f"rollout-{number}", reward=number % 2, finished=True)
                client.update_group(f"group-{number // GROUP_SIZE}", size=GROUP_SIZE)
            client.batch("step", run="run", groups=options.records // GROUP_SIZE, max_tokens=1)
            server = psutil.Process(tape.process.pid)
            for _ in range(options.rounds):
                slow, cost = timed(server, lambda: as_json(tape))
                costs["JSON"].append(cost)
                fast, cost = timed(server, lambda: client.batch("step", format="trl-grpo").rows)
                costs["Arrow"].append(cost)
    assert len(fast) == options.records
    assert all(np.array_equal(a[n], b[n]) for a, b in zip(slow, fast, strict=True) for n in ARRAYS)
    print("| | Server CPU, s | Client CPU, s | Time, s |\n|---|---|---|---|")
    for name, rounds in costs.items():
        print(f"| {name} | {' | '.join(f'{v:.2f}' for v in np.median(rounds, axis=0))} |")
    for who, part in (("the client", slice(1, 2)), ("both together", slice(2))):
        ratios = [a[part].sum() / b[part].sum() for a, b in zip(*costs.values(), strict=True)]
        spread = f"{statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})"
        print(f"JSON / Arrow in the CPU of {who}: {spread}. The target is {TARGET}.")


if __name__ == "__main__":
    main()
