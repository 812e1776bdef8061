"""The real `tokentape serve`, with its worker."""

import subprocess

import psutil
import pytest

from tests.support.load import LOADTOOL
from tests.support.postgres import free_port
from tests.support.servers import as_process, wait_until
from tests.support.toy import user


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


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
