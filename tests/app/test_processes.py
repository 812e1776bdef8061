"""The real `tokentape serve`, with its worker."""

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.postgres import free_port
from tests.support.servers import as_process, wait_until
from tests.support.toy import user

LOADTOOL = [sys.executable, Path(__file__).parents[2] / "benchmarks" / "loadtool.py"]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_every_call_that_a_client_saw_finish_survives_kill_9(upstream, tmp_path, db_url):
    options = [f"--upstream={upstream.url}", f"--data-dir={tmp_path}", f"--db={db_url}"]
    finished, numbers = [], itertools.count()

    def load(tape, stream):
        for number in itertools.islice(numbers, 5000):
            body = {"model": "policy", "messages": [user(str(number))], "stream": stream}
            try:
                with tape.stream(
                    "POST", f"/t/{number % 8}/v1/chat/completions", json=body
                ) as reply:
                    if any('"finish_reason":"stop"' in line for line in reply.iter_lines()):
                        finished.append(number)
            except httpx.TransportError:
                return

    for _ in range(3):
        with as_process(tmp_path / "log", *options) as tape, ThreadPoolExecutor(8) as pool:
            enough = len(finished) + 150
            clients = [pool.submit(load, tape, stream) for stream in (True, False) * 4]
            wait_until(lambda: len(finished) > enough)  # noqa: B023
            tape.process.kill()
            for client in clients:
                client.result()

    with as_process(tmp_path / "log", *options) as tape:
        exchanges = [e for trajectory in tape.trajectories() for e in tape.exchanges(trajectory)]
    stored = [
        int(e["request"]["messages"][0]["content"]) for e in exchanges if e["status"] == "complete"
    ]
    assert len(stored) == len(set(stored))
    assert set(finished) <= set(stored)


def test_the_worker_is_restarted_and_ends_with_the_server(upstream, tmp_path):
    options = [f"--upstream={upstream.url}", f"--data-dir={tmp_path}", "--build-after=0"]
    with as_process(tmp_path / "log", *options) as tape:
        server = psutil.Process(tape.process.pid)
        (first,) = wait_until(server.children)
        first.kill()

        tape.chat([user("Go")])
        wait_until(lambda: tape.trajectories()[0]["record_count"] == 1)
        (second,) = server.children()
        tape.process.kill()

        assert second.pid != first.pid
        wait_until(lambda: is_gone(second))


@pytest.mark.parametrize(("flags", "records"), [([], 4), (["--reasoning"], 160)])
def test_the_agent_workload_leaves_under_3_mb(tmp_path, flags, records):
    port, data = free_port(), tmp_path / "data"
    engine_url = f"http://127.0.0.1:{port}"
    with subprocess.Popen([*LOADTOOL, "upstream", f"--port={port}", *flags]) as engine:
        try:
            with as_process(
                tmp_path / "log", f"--upstream={engine_url}", f"--data-dir={data}"
            ) as tape:
                wait_until(lambda: tape.get("/health").is_success)
                drive = [*LOADTOOL, "drive", "AGENT", f"--url={tape.url}/v1", "--warmup=0"]
                drive += [f"--pid={tape.process.pid}", f"--upstream={engine_url}", "--pace-ms=0"]
                subprocess.run([*drive, "--timeout=240"], check=True)

                stats = tape.api("/stats")
                size = sum(path.stat().st_size for path in data.rglob("*") if path.is_file())
        finally:
            engine.terminate()

    print(f"{size:,} bytes")
    assert (stats["trajectories"], stats["exchanges"], stats["records"]) == (4, 160, records)
    assert stats["splits"] == ({"reasoning_dropped": 156} if flags else {})
    assert size < 3_000_000
