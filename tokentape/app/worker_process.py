"""The server's worker: a child process, so that building records never holds up the relay.

It builds on request, over its standard input and output, and in the background unless told not
to. It ends when its input closes, which also happens if the server is killed.

No process pool would do. The standard library's runs a user's script again in the child. loky's
imports from the working folder, and its child outlives a server that is killed.
"""

import fcntl
import functools
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from subprocess import PIPE
from typing import IO, Any, TypeVar, cast

from tokentape.app import logs
from tokentape.app.building import make_builder, make_tokenizers, work
from tokentape.app.settings import WorkerSettings
from tokentape.app.store import open_database
from tokentape.capture_store.database import StoreError, StoreUnavailableError
from tokentape.capture_store.records import Built
from tokentape.worker.builder import Builder

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_RESTART_SECONDS = 1.0
# -P keeps files in the user's working folder from shadowing modules.
_COMMAND = [sys.executable, "-P", "-m", __name__]


class WorkerProcess:
    def __init__(self, settings: WorkerSettings, *, background: bool, niceness: int = 5) -> None:
        """By default it yields to the relay where cores are short."""
        # Only these fields: the child has no use for the server's keys.
        self._settings = {name: getattr(settings, name) for name in WorkerSettings.model_fields}
        self._background = background
        self._niceness = niceness
        self._process: subprocess.Popen[bytes] | None = None
        self._spawning = threading.Lock()
        self._asking = threading.Lock()
        self._stopping = threading.Event()

    def start(self) -> None:
        if self._background:
            threading.Thread(target=self._supervise, name="supervise", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()
        with self._spawning:
            self._end()  # A build is one transaction, so there is nothing to wait for.

    def build(self, trajectory_id: str) -> Built | None:
        return cast(Built | None, self._answer(trajectory_id))

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Run a top-level `function(tokenizers, *arguments)` in the child."""
        return cast(_T, self._answer((function, *arguments)))

    def _answer(self, request: Any) -> Any:
        with self._asking:
            try:
                answer = self._ask(request)
            except StoreUnavailableError:
                answer = self._ask(request)  # It may have died just before we asked.
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _ask(self, request: Any) -> Any:
        process = self._running()
        assert process.stdin and process.stdout
        try:
            _send(process.stdin, request)
            return pickle.load(process.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError) as error:
            process.kill()
            process.wait()
            raise StoreUnavailableError("The worker ended while building records.") from error

    def _supervise(self) -> None:
        while not self._stopping.is_set():
            with suppress(StoreUnavailableError):
                status = self._running().wait()
                if not self._stopping.is_set():
                    logger.error("The worker ended with status %s. Starting it again.", status)
            self._stopping.wait(_RESTART_SECONDS)

    def _running(self) -> subprocess.Popen[bytes]:
        with self._spawning:
            if self._stopping.is_set():
                raise StoreUnavailableError("The server is shutting down.")
            if self._process is None or self._process.poll() is not None:
                self._end()
                try:
                    self._process = subprocess.Popen(_COMMAND, stdin=PIPE, stdout=PIPE)
                    assert self._process.stdin and self._process.stdout
                    _widen(self._process.stdin, self._process.stdout)
                    _send(self._process.stdin, (self._settings, self._background, self._niceness))
                except OSError as error:
                    raise StoreUnavailableError(f"The worker cannot start: {error}") from error
            return self._process

    def _end(self) -> None:
        if self._process:
            with suppress(OSError), self._process:
                self._process.kill()


def _widen(*pipes: IO[bytes]) -> None:
    """A long conversation then crosses in one write, if the system allows it."""
    with suppress(OSError, AttributeError):
        for pipe in pipes:
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 19)


def _send(pipe: IO[bytes], message: Any) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


class Answers:
    """The child's side of `WorkerProcess`."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.settings = WorkerSettings.model_construct(**values)

    @functools.cached_property
    def builder(self) -> Builder:
        """Made on first use, since a child that only renders needs no database."""
        return make_builder(self.settings, open_database(self.settings))

    def to(self, request: Any) -> Any:
        try:
            if isinstance(request, str):
                return self.builder.build(request)
            return request[0](make_tokenizers(self.settings), *request[1:])
        except StoreError as error:
            return error
        except Exception as error:
            logger.exception("The worker could not answer.")
            return RuntimeError(repr(error))  # Not every exception can be pickled.


def _main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which then stops us.
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A library that prints must not garble the answers.
    logs.configure()
    values, background, niceness = pickle.load(sys.stdin.buffer)
    os.nice(niceness)
    answers = Answers(values)

    def work_or_exit(builder: Builder) -> None:
        try:
            work(answers.settings, builder, threading.Event())
        except Exception:
            logger.exception("The worker failed.")
            os._exit(1)

    if background:
        threading.Thread(target=work_or_exit, args=[answers.builder], daemon=True).start()
    with suppress(EOFError, BrokenPipeError):
        while request := pickle.load(sys.stdin.buffer):
            _send(output, answers.to(request))
    os._exit(0)


if __name__ == "__main__":
    _main()
