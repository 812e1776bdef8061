"""Tokentape on a real socket: in a thread of the test, or as the real command."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryFile
from unittest import mock

import httpx

from tests.support.inline_worker import InlineWorker
from tests.support.launcher import Process
from tokentape.app.server import App
from tokentape.app.serving import bind, serving
from tokentape.app.settings import ServerSettings

COMMAND = [sys.executable, "-m", "tokentape"]
"""For a new interpreter, which imports everything itself. `start` and `run` are quicker."""


class Tape(httpx.Client):
    """An HTTP client for one server, with shorthands for what most tests do."""

    def __init__(self, url):
        super().__init__(base_url=url, timeout=600, trust_env=False)
        self.url = url

    def chat(self, messages, base="", headers=None, **fields):
        body = json.dumps({"model": "policy", "messages": messages} | fields)
        headers = {"content-type": "application/json"} | (headers or {})
        return self.post(f"{base}/v1/chat/completions", content=body, headers=headers)

    def api(self, path, **params):
        response = self.get(f"/api/v1{path}", params=params)
        assert response.status_code == 200, response.text
        return response.json()

    def trajectories(self, **filters):
        return self.api("/trajectories", limit=1000, **filters)["data"]

    def exchanges(self, trajectory):
        return self.api(f"/trajectories/{_id_of(trajectory)}/exchanges", limit=1000)["data"]

    def only_exchange(self):
        (trajectory,) = wait_until(self.trajectories)
        (exchange,) = self.exchanges(trajectory)
        return exchange

    def records(self, trajectory):
        return self.api(f"/trajectories/{_id_of(trajectory)}/records", limit=1000)["data"]

    def label(self, trajectory, **labels):
        response = self.patch(f"/api/v1/trajectories/{_id_of(trajectory)}", json=labels)
        assert response.status_code == 200, response.text
        return response.json()


def _id_of(trajectory):
    """Take an id, a trajectory or a reply of the proxy."""
    if isinstance(trajectory, httpx.Response):
        return trajectory.headers["x-trajectory-id"]
    return trajectory if isinstance(trajectory, str) else trajectory["id"]


@contextmanager
def in_thread(*, inline=False, **settings):
    """With `inline`, records are built in this process too, and not in a child."""
    with mock.patch("tokentape.app.server.WorkerProcess", InlineWorker) if inline else ExitStack():
        app = App(ServerSettings(**{"no_worker": True} | settings))
    with serving(app, bind("127.0.0.1", 0)) as url, Tape(url) as tape:
        yield tape


@contextmanager
def as_process(log, *arguments, **options):
    """Run `tokentape serve`. The client's `process` is the server."""
    with log.open("w") as output:
        process = start("serve", "--port=0", *arguments, stdout=output, stderr=output, **options)
    try:
        wait_until(lambda: "listening on" in log.read_text() or process.poll() is not None)
        found = re.search(r"listening on (http://\S+\d)", log.read_text())
        assert found, log.read_text()
        with Tape(found[1]) as tape:
            tape.process = process
            tape.get("/healthz")
            yield tape
    finally:
        process.terminate()
        process.wait()


def start(*arguments, **options):
    """Start a command in a process of its own."""
    if "PYTEST_VERSION" not in os.environ:  # A fork would distort a benchmark's time and memory.
        return subprocess.Popen([*COMMAND, *map(str, arguments)], **options)
    return Process("tokentape", *arguments, **options)


def run(*arguments, **options):
    with TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr, ExitStack() as stack:
        process = stack.enter_context(start(*arguments, stdout=stdout, stderr=stderr, **options))
        stack.callback(process.kill)
        status = process.wait()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, status, stdout.read(), stderr.read())


def wait_until(condition, patience=90):
    """Return the condition's first true value. The patience only bounds a failing test."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value
