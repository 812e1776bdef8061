"""Child processes for the work that needs a tokenizer, so that it never holds up the relay.

A child does one job at a time, over its standard input and output, so a job that kills it or hangs
takes no other along. One child is the rule. A backlog gets a second, and a job that finds all in
slow jobs gets another. These end when they are spare. A child also ends when its input closes, as
when the server is killed.

No process pool would do. The standard library's runs a user's script again in the child. loky's
imports from the working folder, and its child outlives a server that is killed.
"""

import fcntl
import functools
import gc
import logging
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from subprocess import PIPE
from typing import IO, Any, TypeVar, cast

from tokentape.app import logs
from tokentape.app.building import make_derive, make_tokenizers
from tokentape.app.settings import WorkerSettings
from tokentape.app.store import open_database
from tokentape.capture_store.database import Database, StoreError, StoreUnavailableError
from tokentape.capture_store.records import Draft
from tokentape.capture_store.search import Entry
from tokentape.worker import scheduler
from tokentape.worker.builder import AT_ONCE, LIMIT_SECONDS, Builder, BuildError
from tokentape.worker.indexer import Indexer
from tokentape.worker.indexing import make_entries
from tokentape.worker.requeuer import Requeuer

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_WATCH_SECONDS = 1.0
_BACKLOG_LOOKS = 2
_SLOW_SECONDS = 5.0
_SPARE_SECONDS = 10.0
_STOP_SECONDS = 2.0
# -P keeps files in the user's working folder from shadowing modules.
_COMMAND = [sys.executable, "-P", "-m", __name__]


class _Child:
    def __init__(self, greeting: Any) -> None:
        try:
            self.process = subprocess.Popen(_COMMAND, stdin=PIPE, stdout=PIPE)
            assert self.process.stdin and self.process.stdout
            self._input, self._output = self.process.stdin, self.process.stdout
            _widen(self._input, self._output)
            _send(self._input, greeting)
        except OSError as error:
            raise StoreUnavailableError(f"The worker cannot start: {error}") from error
        self.busy_since: float | None = None
        self.idle_since = time.monotonic()

    @property
    def busy_seconds(self) -> float:
        return 0 if (since := self.busy_since) is None else time.monotonic() - since

    def ask(self, request: Any) -> Any:
        try:
            _send(self._input, request)
            return pickle.load(self._output)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError) as error:
            self.end()
            if self.busy_seconds > LIMIT_SECONDS:
                raise BuildError(f"The worker was stopped after {LIMIT_SECONDS:g} s.") from error
            status = self.process.returncode
            why = f"The worker died with status {status}, perhaps for lack of memory."
            raise BuildError(why) from error

    def end(self) -> None:
        with suppress(OSError), self.process:
            self.process.kill()


class WorkerProcess:
    def __init__(self, settings: WorkerSettings, *, background: bool, niceness: int = 5) -> None:
        """By default it yields to the relay where cores are short."""
        # Only these fields: the child has no use for the server's keys.
        self._settings = {name: getattr(settings, name) for name in WorkerSettings.model_fields}
        self._background = background
        self._niceness = niceness
        self._children: list[_Child] = []
        self._changed = threading.Condition()
        self._stopping = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="supervise", daemon=True)
        self._builder: Builder | None = None
        self._queued = 0
        """How many jobs have had to wait for a child since the last look."""

    def start(
        self, builder: Builder, indexer: Indexer, beat: Callable[[], None] = lambda: None
    ) -> None:
        """Build and index in the background, unless told not to. Both work through this."""
        self._builder = builder
        if self._background:
            with self._changed, suppress(StoreUnavailableError):
                self._spawn()
            idle_seconds = self._settings["build_after"]
            arguments = (builder, idle_seconds, self._stopping, beat, indexer.index_built)
            threading.Thread(None, scheduler.run, "schedule", arguments, daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()
        with self._changed:
            for child in self._children:
                # A child writes no records, so there is nothing to wait for.
                child.end() if child.busy_since is None else child.process.kill()
            self._changed.notify_all()
        if self._builder:
            wait(self._builder.jobs(), _STOP_SECONDS)  # They give their leases back.

    def derive(self, trajectory_id: str) -> Draft | None:
        return cast(Draft | None, self._answer(trajectory_id))

    def make_entries(self, trajectory_ids: list[str]) -> list[Entry]:
        return cast(list[Entry], self._answer(trajectory_ids))

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Run a top-level `function(tokenizers, *arguments)` in a child."""
        began = time.monotonic()
        try:
            try:
                return cast(_T, self._answer((function, *arguments)))
            except BuildError:
                if time.monotonic() - began > LIMIT_SECONDS:
                    raise
                # It may have died just before we asked.
                return cast(_T, self._answer((function, *arguments)))
        except BuildError as error:
            raise StoreUnavailableError(str(error)) from error

    def _answer(self, request: Any) -> Any:
        if isinstance(answer := self._ask(request), Exception):
            raise answer
        return answer

    def _ask(self, request: Any) -> Any:
        child = self._borrow()
        try:
            return child.ask(request)
        except BuildError:
            self._check_running()
            raise
        finally:
            with self._changed:
                child.busy_since, child.idle_since = None, time.monotonic()
                if self._stopping.is_set():
                    child.end()
                self._changed.notify()

    def _borrow(self) -> _Child:
        with self._changed:
            while True:
                self._check_running()
                self._drop_dead()
                child = next(iter(self._idle()), None)
                are_slow = all(one.busy_seconds > _SLOW_SECONDS for one in self._children)
                if child or (are_slow and len(self._children) < AT_ONCE):
                    child = child or self._spawn()
                    child.busy_since = time.monotonic()
                    return child
                self._queued += 1
                self._changed.wait(_WATCH_SECONDS)

    def _watch(self) -> None:
        backlog = 0
        while not self._stopping.wait(_WATCH_SECONDS):
            with self._changed, suppress(StoreUnavailableError):
                self._check_running()
                self._drop_dead()
                for spare in self._idle()[1:]:
                    if time.monotonic() - spare.idle_since > _SPARE_SECONDS:
                        self._children.remove(spare)
                        spare.end()
                for child in self._children:
                    if child.busy_seconds > LIMIT_SECONDS:
                        child.process.kill()
                # Not for a short rush: a new child takes seconds to load its tokenizer.
                backlog, self._queued = backlog + 1 if self._queued > 1 else 0, 0
                wanted = 2 if backlog >= _BACKLOG_LOOKS else int(self._background)
                if len(self._children) < wanted:
                    self._spawn()

    def _idle(self) -> list[_Child]:
        return [child for child in self._children if child.busy_since is None]

    def _drop_dead(self) -> None:
        for child in self._idle():
            if (status := child.process.poll()) is not None:
                logger.error("The worker ended with status %s. Starting it again.", status)
                self._children.remove(child)
                child.end()

    def _spawn(self) -> _Child:
        if self._watcher.ident is None:
            self._watcher.start()
        self._children.append(child := _Child((self._settings, self._background, self._niceness)))
        return child

    def _check_running(self) -> None:
        if self._stopping.is_set():
            raise StoreUnavailableError("The server is shutting down.")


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
    def database(self) -> Database:
        """Opened on first use, since a child that only renders needs none."""
        return open_database(self.settings)

    @functools.cached_property
    def derive(self) -> Callable[[str], Draft | None]:
        return make_derive(self.settings, self.database)

    def to(self, request: Any) -> Any:
        try:
            if isinstance(request, str):
                return self.derive(request)
            if isinstance(request, list):
                return make_entries(self.database, request)
            return request[0](make_tokenizers(self.settings), *request[1:])
        except (StoreError, BuildError) as error:
            return error
        except Exception as error:
            logger.exception("The worker could not answer.")
            return RuntimeError(repr(error))  # Not every exception can be pickled.


def _exit_with_parent() -> None:
    """Even in the middle of a job."""
    (poller := select.poll()).register(sys.stdin, select.POLLHUP)
    poller.poll()
    os._exit(0)


def _main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which then stops us.
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A library that prints must not garble the answers.
    logs.configure()
    values, background, niceness = pickle.load(sys.stdin.buffer)
    os.nice(niceness)
    answers = Answers(values)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if background:
        # In a thread of its own, since the hub can take long to answer.
        requeuer = Requeuer(answers.database, make_tokenizers(answers.settings))
        threading.Thread(target=requeuer.run, name="requeuer", daemon=True).start()
    with suppress(EOFError, BrokenPipeError):
        _send(output, answers.to(pickle.load(sys.stdin.buffer)))
        gc.freeze()  # The libraries are loaded by now, and no collection need walk them again.
        while True:
            _send(output, answers.to(pickle.load(sys.stdin.buffer)))
    os._exit(0)


if __name__ == "__main__":
    _main()
