"""Commands in processes of their own, which SIGKILL ends at a chosen line."""

import json
import os
import signal
import sys

from tests.support import ROOT
from tests.support.launcher import Process


def start(arguments, *, lines, of):
    """Start a command that is killed once it has run so many lines of the files `of`."""
    files = [of] if isinstance(of, str) else of
    for file in files:  # Or a file that has moved would silently get no kills.
        assert (ROOT / "tokentape" / file).exists(), file
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        return Process(__name__, lines, json.dumps(files), *arguments, stdout=nowhere)


def was_killed(child):
    assert child.wait() in (0, -signal.SIGKILL)
    return child.returncode != 0


def _run(lines, files, arguments):
    from tokentape.cli.main import app

    def on_line(_, event, __):
        nonlocal lines
        lines -= event == "line"
        if lines < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return on_line

    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.endswith(files) else None)
    assert not app(arguments, standalone_mode=False)


if __name__ == "__main__":
    _run(int(sys.argv[1]), tuple(json.loads(sys.argv[2])), sys.argv[3:])
