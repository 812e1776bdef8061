"""Running real agents with an empty home, where the only thing they can reach is the proxy."""

import fcntl
import json
import re
import shutil
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.support.lab import HOME, lab
from tests.support.needs import unavailable

MODEL = "tiny-qwen3"
PORT = 8400
"""Where an agent finds the proxy, whichever port it really has."""

_HERE = Path(__file__).parent
_RECIPES = _HERE.parent.parent / "docs" / "agents.md"
# With its own process ids too, so that nothing an agent starts can outlive it.
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"


def npm_package(name, version):
    """Install a package once, and return the folder with its commands."""
    if not shutil.which("npm"):
        unavailable("npm is not installed")
    folder = HOME / "agents" / f"{name.replace('/', '-').lstrip('@')}-{version}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "installed").exists():
            # An agent's install script puts its binary in place.
            manifest = {"dependencies": {name: version}, "allowScripts": {name: True}}
            (folder / "package.json").write_text(json.dumps(manifest))
            subprocess.run(["npm", "install", "--no-audit", "--no-fund"], cwd=folder, check=True)
            (folder / "installed").touch()
    return folder / "node_modules" / ".bin"


def recipe(heading, language="sh"):
    """Return the first block of code under a heading of docs/agents.md."""
    section = _RECIPES.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]


def say(*turns):
    """Return the marker that has the lab's model give these turns, each after some reasoning."""
    script = [[f"<think>\nStep {n}.\n</think>\n\n", *turn] for n, turn in enumerate(turns, 1)]
    return lab("say", json.dumps(script))


class Sandbox:
    """A home and a working folder, both empty. They last from one `run` to the next."""

    def __init__(self, folder, tape, commands):
        if not all(map(shutil.which, ("unshare", "ip"))):
            unavailable("unshare (util-linux) and ip (iproute2) are needed")
        if subprocess.run([*_UNSHARE, "true"]).returncode:
            unavailable("this user cannot create a network namespace")
        self.home, self.work, temporary = (folder / name for name in ("home", "work", "tmp"))
        for path in (self.home, self.work, temporary):
            path.mkdir(parents=True)
        self._proxy = ("127.0.0.1", httpx.URL(tape.url).port)
        node = Path(shutil.which("node") or "/usr/bin/node").parent
        self._environ = {
            "HOME": str(self.home),
            "TMPDIR": str(temporary),
            "PATH": f"{commands}:{node}:{_SYSTEM_PATH}",
            "LANG": "C.UTF-8",
            "MODEL": MODEL,
        }

    def run(self, script, patience=600, **variables):
        """Run a shell script with more variables, such as TASK, and return what it printed."""
        ours, theirs = socket.socketpair()
        isolate = [sys.executable, _HERE / "isolate.py", str(theirs.fileno()), str(PORT)]
        with theirs:
            process = subprocess.Popen(
                [*_UNSHARE, *isolate, "bash", "-ec", script],
                cwd=self.work,
                env=self._environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                pass_fds=[theirs.fileno()],
            )
        try:
            with ours:
                _, listeners, *_ = socket.recv_fds(ours, 1, 1)
            assert listeners, process.communicate()[1]
            with _bridge(socket.socket(fileno=listeners[0]), self._proxy):
                output, errors = process.communicate(timeout=patience)
        finally:
            process.kill()
            process.wait()
        assert process.returncode == 0, output + errors
        return output


@contextmanager
def _bridge(listener, address):
    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=_join, args=(listener.accept()[0], address)).start()

    accepting = threading.Thread(target=accept)
    accepting.start()
    try:
        yield
    finally:
        listener.shutdown(socket.SHUT_RDWR)
        accepting.join()
        listener.close()


def _join(agent, address):
    with agent, socket.create_connection(address) as proxy:
        replies = threading.Thread(target=_copy, args=(proxy, agent))
        replies.start()
        _copy(agent, proxy)
        replies.join()


def _copy(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def assert_trainable(tape):
    """Check that there is one trajectory, in which every sampled token is trained on once.

    Return its exchanges and its records.
    """
    (trajectory,) = tape.trajectories()
    exchanges, records = tape.exchanges(trajectory), tape.records(trajectory)
    assert {exchange["status"] for exchange in exchanges} == {"complete"}
    generations = [generation for exchange in exchanges for generation in exchange["generations"]]
    assert [generation["evidence_problem"] for generation in generations] == [None] * len(exchanges)
    sampled = [
        pair for g in generations for pair in zip(g["token_ids"], g["logprobs"], strict=True)
    ]
    trained = [
        (token, logprob)
        for r in records
        for token, logprob, loss in zip(r["token_ids"], r["logprobs"], r["loss_mask"], strict=True)
        if loss
    ]
    assert sorted(trained) == sorted(sampled)
    return exchanges, records
