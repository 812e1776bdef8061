"""Follows a guide of docs/guides as a reader would: in one shell, from top to bottom.

    A block whose first line is `# NAME.py` or `# NAME.sh`   is saved under that name
    Any other `sh` block                                     is run, and must succeed
    A `text` block                                           is output of the `sh` block before it

In output, `…` stands for any text within a line. A `crontab` block is left to the guide's test.
"""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support import ROOT

FOLDER = ROOT / "docs" / "guides"

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
_FILE_NAME = re.compile(r"# (\w+\.(?:py|sh))\n")
_ADDRESS = re.compile(r"\w+://[\w.:@-]+(?:/tokentape\b)?")


def blocks_in(page):
    return _BLOCK.findall(page)


def _with_stand_ins(code, addresses):
    """An address without a stand-in is a KeyError, so a test reaches only what it started."""
    code = _ADDRESS.sub(lambda found: addresses[found[0]], code)
    return re.sub(
        r"(?<=--port )\d+",
        lambda port: addresses[f"http://localhost:{port[0]}"].rpartition(":")[2],
        code,
    )


def _environment(**more):
    kept = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return kept | {"PATH": path, "PYTHONPATH": str(ROOT)} | more


@contextmanager
def following(page, folder, addresses, **variables):
    """Give the shell's last variables. What the guide left running ends with the `with`."""
    script, logs, promised = ["set -e -o pipefail"], [], []
    for language, written in blocks_in(page):
        if name := _FILE_NAME.match(written):
            (folder / name[1]).write_text(_with_stand_ins(written, addresses))
        elif language == "sh":
            logs.append(folder / f"block-{len(logs)}.log")
            logs[-1].touch()
            script += [f"exec >>{logs[-1].name} 2>&1", _with_stand_ins(written, addresses)]
        elif language == "text":
            promised.append((logs[-1], written))
        else:
            assert language == "crontab", f"Nothing would test this block:\n{written}"
    shell = subprocess.Popen(
        ["bash", "-c", "\n".join([*script, "env -0 >environment"])],
        cwd=folder,
        env=_environment(**variables),
        stdin=subprocess.DEVNULL,
        process_group=0,
    )
    try:
        assert shell.wait() == 0, "\n".join(log.read_text() for log in logs)
        for log, text in promised:
            pattern = re.escape(text).replace("…", ".*")
            assert re.search(f"^{pattern}", log.read_text(), re.MULTILINE), log.read_text()
        pairs = (folder / "environment").read_text().split("\0")[:-1]
        yield dict(pair.split("=", 1) for pair in pairs)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()
