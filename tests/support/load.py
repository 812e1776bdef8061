"""Agents that keep calling while a test breaks things, and the audit of what was stored."""

import itertools
import random
import socket
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx

from tests.support import ROOT
from tests.support.postgres import free_port
from tests.support.servers import wait_until
from tests.support.toy import prompt_ids, user
from tokentape.capture_store import queries
from tokentape.capture_store.database import Database
from tokentape.model.trajectory import Filters

LOADTOOL = [sys.executable, ROOT / "benchmarks" / "loadtool.py"]
_TURNS = 5


@contextmanager
def load_engine():
    """Run the load tool's engine as a process, and give its address and the process."""
    port = free_port()

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([*LOADTOOL, "upstream", f"--port={port}"]) as engine:
        try:
            wait_until(is_listening)
            yield f"http://127.0.0.1:{port}", engine
        finally:
            engine.kill()


class Load:
    """Each call ends in a number of its own, by which it is found again.

    Half of the rollouts open with a long message, so that the journal has deltas.
    """

    def __init__(self):
        self.finished, self.failures = [], []
        self._numbers = itertools.count()

    @contextmanager
    def on(self, tape):
        """Run rollouts for the length of the block: streamed and not, named and not."""
        stop = threading.Event()
        kinds = list(itertools.product((True, False), repeat=2))
        with ThreadPoolExecutor(len(kinds)) as pool:
            agents = [pool.submit(self._agent, tape, stop, *kind) for kind in kinds]
            try:
                yield
            finally:
                stop.set()
        for agent in agents:
            agent.result()

    def wait_for(self, calls):
        enough = len(self.finished) + calls
        wait_until(lambda: len(self.finished) >= enough)

    def audit(self, db_url):
        """Check that each call that was seen to finish is in SQL once, with its own ids."""
        stored = Counter()
        with closing(Database(db_url)) as database, database.reading() as connection:
            for info in queries.list_trajectories(connection, Filters()):
                rollouts = set()
                for exchange in queries.list_exchanges(connection, info.id):
                    messages = exchange.request["messages"]
                    rollouts.add(messages[0]["content"])
                    stored[_number_of(messages[-1]), exchange.status] += 1
                    if exchange.status == "complete":
                        ids = exchange.generations[0].prompt_token_ids
                        assert ids.tolist() == prompt_ids(messages)
                assert len(rollouts) == 1
                assert not info.has_gap
        assert max(Counter(number for number, _ in stored.elements()).values()) == 1
        assert [number for number in self.finished if not stored[number, "complete"]] == []
        print(f"{len(self.finished):,} calls finished, and each is stored once.")

    def _agent(self, tape, stop, stream, is_named):
        messages = []
        while not stop.wait(0.005):
            number = next(self._numbers)
            messages = [*(messages if len(messages) < 2 * _TURNS else []), user(str(number))]
            if len(messages) == 1 and number % 2:
                messages = [user(f"{number} {random.Random(number).randbytes(2500).hex()}")]
            base = f"/t/{_number_of(messages[0])}" if is_named else ""
            body = {"model": "policy", "messages": messages, "stream": stream}
            try:
                with tape.stream("POST", f"{base}/v1/chat/completions", json=body) as reply:
                    reply.raise_for_status()
                    for line in reply.iter_lines():
                        if '"finish_reason":"stop"' in line:
                            self.finished.append(number)
            except httpx.HTTPError as error:
                self.failures.append(error)
                return
            messages = [*messages, {"role": "assistant", "content": "OK."}]


def _number_of(message):
    return int(message["content"].split()[0])
