"""Commands in processes of their own, which SIGKILL ends at a chosen line."""

import multiprocessing
import os
import signal
import sys

from tests.support.exports import command

# Forking from a process that has imported everything makes a start cost milliseconds.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["tokentape.cli.main", "tokentape.export.parquet", "duckdb", "psycopg", "pytest"]
)


def start(arguments, *, lines, of):
    """Start a command that is killed once it has run so many lines of the files `of`."""
    child = _CONTEXT.Process(target=_run, args=(arguments, lines, of, dict(os.environ)))
    child.start()
    return child


def was_killed(child):
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    return child.exitcode != 0


def _run(arguments, lines, files, environ):
    def on_line(_, event, __):
        nonlocal lines
        lines -= event == "line"
        if lines < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return on_line

    os.environ.update(environ)
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.endswith(files) else None)
    command(*arguments)
