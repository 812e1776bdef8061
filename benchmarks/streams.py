"""Whether one proxy holds 10,000 streams at once, and in how much memory.

    python -m benchmarks.streams

The load tool's engine writes a token to every stream each second, and its driver checks every
reply. The wave is repeated, so that memory which is never given back shows as growth.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.load import LOADTOOL, load_engine
from tests.support.servers import Tape, as_process

_SPARE_FILES = 200
_DRIVER = ["drive", "SMALL", "--stream", "--warmup=0", "--timeout=600"]


def wave(tape: Tape, engine: str, number: int, args: argparse.Namespace) -> bool:
    proxy = psutil.Process(tape.process.pid)
    options = [f"--url={tape.url}/v1", f"--upstream={engine}", f"--pid={proxy.pid}"]
    options += [f"--conversations={args.streams}", f"--concurrency={args.streams}"]
    options += [f"--pace-ms={args.pace_ms}", f"--tag=wave{number}"]
    engine_port, most_open = int(engine.rpartition(":")[2]), 0
    with subprocess.Popen([*LOADTOOL, *_DRIVER, *options], stdout=subprocess.PIPE) as driver:
        while driver.poll() is None:
            peers = [c.raddr.port for c in proxy.net_connections("tcp4") if c.raddr]
            most_open = max(most_open, peers.count(engine_port))
            time.sleep(3)
        report = json.loads(driver.communicate()[0])
    cells = [most_open, report["completed"], report["errors"], report["peak_rss_mb"]]
    print(f"| {number} | {' | '.join(f'{cell:,.0f}' for cell in cells)} |", flush=True)
    if report["first_error"]:
        print(report["first_error"], file=sys.stderr)
    return driver.returncode == 0 and most_open >= args.streams


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--streams", type=int, default=10_000)
    parser.add_argument("--waves", type=int, default=5)
    parser.add_argument("--pace-ms", type=int, default=1000, help="the time between two tokens")
    args = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if (possible := (most_files - _SPARE_FILES) // 2) < args.streams:
        print(f"`ulimit -Hn` allows only {possible:,} streams, since each takes two descriptors.")
        args.streams = possible
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65_536), most_files))
    with tempfile.TemporaryDirectory() as folder, load_engine() as (engine, _):
        options = [f"--upstream={engine}", f"--data-dir={folder}", "--no-worker"]
        with as_process(Path(folder, "log"), *options) as tape:
            idle = psutil.Process(tape.process.pid).memory_info().rss
            print(f"The idle proxy holds {idle / 1e6:.0f} MB.\n")
            print(
                "| Wave | Open at once | Completed | Errors | Peak memory, MB |\n"
                + "|---" * 5
                + "|"
            )
            passed = [wave(tape, engine, number + 1, args) for number in range(args.waves)]
            stored = tape.api("/stats")["exchanges_by_status"]
    print(f"\nStored: {stored}. Load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores.")
    return int(not all(passed) or stored != {"complete": args.streams * args.waves})


if __name__ == "__main__":
    sys.exit(main())
