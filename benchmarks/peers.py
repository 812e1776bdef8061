"""Tokentape beside rllm-model-gateway, smg and nginx, in interleaved rounds.

Every measurement gets a fresh process and an empty store. CPU is that of the whole process tree,
counted until background writes have settled, and the store is then checked to hold every call.
"""

import argparse
import json
import shutil
import socket
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import psutil

LOADTOOL = [sys.executable, str(Path(__file__).with_name("loadtool.py"))]
HOST = "127.0.0.1"
WARMUP_CALLS = 16
WORKLOADS = ("SMALL", "STREAM", "AGENT", "LONG")
NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log error.log;
events { worker_connections 4096; }
http {
    access_log off; client_max_body_size 64m; client_body_buffer_size 1m;
    client_body_temp_path temp; proxy_temp_path temp;
    fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    upstream engine { server %s; keepalive 128; }
    server {
        listen %s;
        location / {
            proxy_pass http://engine; proxy_http_version 1.1;
            proxy_set_header Connection ""; proxy_buffering off;
        }
    }
}
"""


@dataclass(frozen=True)
class Proxy:
    command: Callable[[Path, int, int], list[str]]
    """Takes a data folder, its own port and the engine's."""
    base: str = "/v1"
    table: str | None = None
    """The table with a row for each call."""
    driver_flags: tuple[str, ...] = ()
    health: str = "/health"


def tokentape(*flags: str) -> Callable[[Path, int, int], list[str]]:
    return lambda folder, port, engine: [
        *(sys.executable, "-m", "tokentape", "serve", f"--upstream=http://{HOST}:{engine}"),
        *(f"--port={port}", f"--data-dir={folder}", *flags),
    ]


def rllm(program: str, folder: Path, port: int, engine: int) -> list[str]:
    return [
        *(program, f"--host={HOST}", f"--port={port}", f"--worker=http://{HOST}:{engine}/v1"),
        *("--store=sqlite", f"--db-path={folder / 'traces.db'}", "--log-level=WARNING"),
    ]


def smg(program: str, _: Path, port: int, engine: int) -> list[str]:
    """Unless told otherwise it listens on every address, on both of its ports."""
    return [
        *(program, "launch", f"--host={HOST}", f"--port={port}", "--policy=round_robin"),
        *(f"--prometheus-host={HOST}", f"--prometheus-port={free_port()}", "--log-level=warn"),
        *(f"--worker-urls=http://{HOST}:{engine}", "--disable-tokenizer-autoload"),
        "--history-backend=none",
    ]


def nginx(folder: Path, port: int, engine: int) -> list[str]:
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if program is None:
        raise SystemExit("nginx is not installed. On Debian: apt-get install nginx-light")
    (folder / "nginx.conf").write_text(NGINX_CONFIG % (f"{HOST}:{engine}", f"{HOST}:{port}"))
    return [program, "-p", str(folder), "-e", "error.log", "-c", "nginx.conf"]


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(command: list[str], port: int, health: str = "/health") -> Iterator[tuple[int, float]]:
    """Start a server, and give its process id and the seconds until it first answered."""
    started = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not answers(port, health):
                if process.poll() is not None or time.monotonic() - started > 120:
                    raise SystemExit(f"This did not start: {' '.join(command)}")
                time.sleep(0.02)
            yield process.pid, time.monotonic() - started
        finally:
            process.terminate()


def answers(port: int, path: str) -> bool:
    with suppress(OSError), closing(HTTPConnection(HOST, port, timeout=60)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    return False


def measure(proxy: Proxy, workload: str, engine: int, tag: str) -> dict[str, float]:
    port = free_port()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with running(proxy.command(folder, port, engine), port, proxy.health) as (pid, ready):
            idle = psutil.Process(pid).memory_info().rss
            drive = [*LOADTOOL, "drive", workload, f"--url=http://{HOST}:{port}{proxy.base}"]
            drive += [f"--pid={pid}", f"--upstream=http://{HOST}:{engine}", f"--tag={tag}"]
            report = json.loads(
                subprocess.check_output([*drive, "--timeout=300", *proxy.driver_flags])
            )
            if proxy.table:
                check_stored(folder, proxy.table, report["completed"] + WARMUP_CALLS)
            if proxy.table == "exchanges":
                build_records(port)
        # Once it has stopped, when no database has a write-ahead log that is still to be merged.
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return {
        "CPU ms per call": report["cpu_ms_per_request"],
        "event lag p99 ms": (report["event_lag_ms"] or {}).get("p99"),
        "MB on disk": size / 1e6 if proxy.table else None,
        "idle MB": idle / 1e6,
        "ready s": ready,
    }


def build_records(port: int) -> None:
    """Have every record built and all text indexed, so that their bytes count. Reads do that."""
    with closing(HTTPConnection(HOST, port, timeout=300)) as connection:
        for _ in range(100):
            connection.request("GET", "/api/v1/stats?q=word")
            connection.getresponse().read()
            connection.request("GET", "/api/v1/stats")
            stats = json.load(connection.getresponse())
            if not stats["trajectories_pending"] + stats["trajectories_unindexed"]:
                return
    raise SystemExit("The records and the search index were never all built.")


def check_stored(folder: Path, table: str, calls: int) -> None:
    with closing(sqlite3.connect(next(folder.glob("*.db")))) as database:
        (rows,) = database.execute(f"SELECT count(*) FROM {table}").fetchone()
    if rows != calls:
        raise SystemExit(f"{table} holds {rows} of {calls} calls, so some CPU went uncounted.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the folder of their programs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="*", help="names of proxies or workloads to keep")
    options = parser.parse_args()

    ours = partial(Proxy, tokentape("--no-worker"), "/v1", "exchanges")
    # Building without delay, so that the worker really competes with the streams.
    busy = Proxy(tokentape("--build-after=0"), "/v1", "exchanges")
    their = options.peers.resolve()
    runs = {
        "tokentape": (ours(), WORKLOADS),
        "rllm": (
            Proxy(
                partial(rllm, str(their / "rllm-model-gateway")), "/sessions/{session}/v1", "traces"
            ),
            WORKLOADS,
        ),
        "smg": (
            Proxy(
                partial(smg, str(their / "smg")), driver_flags=("--evidence",), health="/readiness"
            ),
            WORKLOADS,
        ),
        "nginx": (Proxy(nginx, driver_flags=("--evidence",)), WORKLOADS),
        "with-worker": (busy, ("STREAM",)),
        "messages": (ours(("--protocol=messages",)), ("STREAM", "AGENT")),
        "responses": (ours(("--protocol=responses",)), ("STREAM", "AGENT")),
    }
    names = [name for name in runs if name in (options.only or ())] or list(runs)
    workloads = [name for name in WORKLOADS if name in (options.only or ())] or WORKLOADS
    results: dict[tuple[str, str], list[dict[str, float]]] = defaultdict(list)
    engine = free_port()
    with running([*LOADTOOL, "upstream", f"--port={engine}"], engine):
        for number in range(options.rounds):
            for workload in workloads:
                for name in (name for name in names if workload in runs[name][1]):
                    print(f"round {number + 1}: {workload} through {name}", file=sys.stderr)
                    results[workload, name].append(
                        measure(runs[name][0], workload, engine, f"r{number}")
                    )
    report(results)


def report(results: dict[tuple[str, str], list[dict[str, float]]]) -> None:
    measures = list(next(iter(results.values()))[0])
    print(f"\n{'Medians':22}" + "".join(f"{measure:>18}" for measure in measures))
    for (workload, name), rounds in results.items():
        cells = (
            "-" if rounds[0][m] is None else f"{statistics.median(r[m] for r in rounds):.2f}"
            for m in measures
        )
        print(f"{workload:8}{name:14}" + "".join(f"{cell:>18}" for cell in cells))
    print("\nRatios within a round: median (lowest to highest)")
    for workload, measure, above, below in [
        *((workload, "CPU ms per call", "rllm", "tokentape") for workload in WORKLOADS),
        *((workload, "CPU ms per call", "tokentape", "smg") for workload in WORKLOADS),
        ("STREAM", "event lag p99 ms", "rllm", "with-worker"),
        ("AGENT", "MB on disk", "rllm", "tokentape"),
        *(
            (workload, "CPU ms per call", protocol, "tokentape")
            for protocol in ("messages", "responses")
            for workload in ("STREAM", "AGENT")
        ),
    ]:
        pairs = zip(
            results.get((workload, above), ()), results.get((workload, below), ()), strict=False
        )
        if ratios := [one[measure] / other[measure] for one, other in pairs]:
            spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"{workload:8}{measure:18}{above} / {below}: {spread}")


if __name__ == "__main__":
    main()
