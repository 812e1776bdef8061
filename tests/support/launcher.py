"""Real processes that start in a tenth of the time, forked from one that has done the imports.

Each has its own arguments, environment, folder and output, and ends as any Python program does.
A test of what a new interpreter imports or finds needs `subprocess` instead.
"""

import atexit
import functools
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from importlib import import_module

from tests.support import ROOT

# Not the commands themselves, which read the environment as they are imported.
_PRELOADED = [
    *("tokentape.app.server", "tokentape.export.parquet", "tokentape.migrations.runner"),
    *("sqlalchemy.dialects.postgresql", "sqlalchemy.dialects.sqlite", "psycopg"),
    *("httpx", "rich.console", "rich.progress", "rich.table", "typer", "uvicorn", "uvloop"),
]
_sending = threading.Lock()


class Process:
    """`python -m MODULE ARGUMENTS`, with the common methods of `subprocess.Popen`."""

    def __init__(self, module, *arguments, stdout=None, stderr=None, cwd=None, env=None):
        self.returncode = None
        self._reports, theirs = socket.socketpair()
        with theirs, _sending:
            files = [
                theirs.fileno(),
                *(f.fileno() if f else n for n, f in ((1, stdout), (2, stderr))),
            ]
            socket.send_fds(_launcher(), [b"!"], files)
        order = [module, list(map(str, arguments)), str(cwd or os.getcwd())]  # noqa: PTH109
        order.append(dict(os.environ if env is None else env))
        self._reports.sendall(json.dumps(order).encode())
        self._reports.shutdown(socket.SHUT_WR)
        self.pid = self._report()

    def poll(self):
        if self.returncode is None and select.select([self._reports], [], [], 0)[0]:
            self.wait()
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            self._reports.settimeout(timeout)
            self.returncode = self._report()
            self._reports.close()
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()

    def _report(self):
        report = self._reports.recv(4)
        assert report, "the launcher has ended"
        return int.from_bytes(report, signed=True)


@functools.cache
def _launcher():
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen([sys.executable, "-m", __name__], stdin=theirs, cwd=ROOT)
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


def _fork_on_request():
    """Return only in a new process, with its order. The launcher ends when its input closes."""
    gc.disable()
    for name in _PRELOADED:
        import_module(name)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=0)
    while files := socket.recv_fds(requests, 1, 3)[1]:
        if not os.fork():
            requests.detach()
            return _fork_and_report(*files)
        for file in files:
            os.close(file)
    os._exit(0)


def _fork_and_report(channel, stdout, stderr):
    """Only a parent learns how a process ended, so this one stays to tell the test."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, file in enumerate([os.open(os.devnull, os.O_RDONLY), stdout, stderr]):
        os.dup2(file, number)
        os.close(file)
    with socket.socket(fileno=channel) as reports, reports.makefile() as given:
        order = json.load(given)
        if not (pid := os.fork()):
            return order
        with suppress(ConnectionError):
            reports.send(pid.to_bytes(4, signed=True))
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            reports.send(status.to_bytes(4, signed=True))
    os._exit(0)


def _become(module, arguments, folder, environ):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environ)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _become(*_fork_on_request())
