"""docker-compose.yml, as Compose reads it. Its commands are run as plain processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pyarrow.parquet as pq
import pytest

from tests.support import ROOT
from tests.support.needs import unavailable
from tests.support.postgres import free_port
from tests.support.servers import Tape, wait_until
from tests.support.toy import user

SECRETS = {
    "POSTGRES_PASSWORD": "p@ss/1",
    "TOKENTAPE_API_KEY": "agent",
    "TOKENTAPE_ADMIN_KEY": "admin",
}


@pytest.fixture(scope="module")
def config():
    for command in (["docker", "compose"], ["docker-compose"]):
        if (
            shutil.which(command[0])
            and not subprocess.run([*command, "version"], capture_output=True).returncode
        ):
            break
    else:
        unavailable("Docker Compose 2 is not installed; it needs no Docker engine for this")
    command += [f"--env-file={os.devnull}", "--profile=vllm", "config", "--format=json"]
    base = {name: os.environ.get(name, "") for name in ("PATH", "HOME")}
    return lambda variables: subprocess.run(
        command, cwd=ROOT, env=base | variables, capture_output=True, text=True
    )


@pytest.mark.parametrize("name", SECRETS)
def test_no_secret_has_a_default(config, name):
    result = config(SECRETS | {name: ""})

    assert (result.returncode != 0, name in result.stderr) == (True, True)


def test_whatever_keeps_running_has_a_health_check(config):
    services = json.loads(config(SECRETS).stdout)["services"]

    assert [name for name in services if "healthcheck" not in services[name]] == ["migrate"]


def test_the_commands_capture_build_and_export(config, upstream, postgres, tmp_path, request):
    services = json.loads(config(SECRETS | {"TOKENTAPE_UPSTREAM": upstream.url}).stdout)["services"]
    port = free_port()
    outside = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "TOKENTAPE_DB": postgres.new_database(),
        "TOKENTAPE_DATA_DIR": str(tmp_path / "data"),
        "TOKENTAPE_PORT": str(port),
    }
    places = {
        "$$": "$",
        "/tmp/": f"{tmp_path}/",
        "/exports": f"{tmp_path}/exports",
        "8400": str(port),
    }

    def start(name, words=None):
        service = services[name]
        words = words or (service.get("entrypoint") or ["tokentape"]) + service["command"]
        for inside, here in places.items():
            words = [word.replace(inside, here) for word in words]
        process = subprocess.Popen(words, env=service["environment"] | outside, process_group=0)

        @request.addfinalizer
        def end():
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

        return process

    def is_healthy(name):
        kind, *words = services[name]["healthcheck"]["test"]
        return start(name, words if kind == "CMD" else ["sh", "-c", *words]).wait() == 0

    assert start("migrate").wait() == 0
    assert not any(map(is_healthy, ["proxy", "worker", "export"]))
    running = [start("proxy"), start("worker")]
    with Tape(f"http://127.0.0.1:{port}") as tape:

        def is_up():
            with suppress(httpx.ConnectError):
                return tape.get("/healthz")

        wait_until(is_up)
        assert tape.chat([user("Go")], "/t/a").status_code == 401
        assert tape.chat([user("Go")], "/t/a", {"authorization": "Bearer agent"}).is_success
        tape.headers["authorization"] = "Bearer admin"
        tape.label("a", reward=1, finished=True)
        wait_until(lambda: tape.trajectories()[0]["record_count"])
    start("export")
    wait_until((tmp_path / "exported").exists)

    assert all(map(is_healthy, ["proxy", "worker", "export"]))
    (exported,) = (tmp_path / "exports").rglob("*.parquet")
    assert pq.read_table(exported)["reward"].to_pylist() == [1]
    for process in running:
        process.terminate()
        assert process.wait() in (0, -signal.SIGTERM)
