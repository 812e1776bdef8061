import itertools
from contextlib import ExitStack

import pytest

from tests.support import servers
from tests.support.load import Load
from tests.support.servers import as_process


@pytest.fixture
def load():
    return Load()


@pytest.fixture
def serve(upstream, tmp_path):
    """Runs the real command for the length of a block. A name stands for one machine's disk."""

    def start(db_url, name="proxy", engine=None):
        options = [f"--upstream={engine or upstream.url}", f"--data-dir={tmp_path / name}"]
        return as_process(tmp_path / f"{name}.log", *options, f"--db={db_url}", "--no-worker")

    return start


@pytest.fixture
def start_worker(tmp_path):
    numbers = itertools.count()
    with ExitStack() as stack:

        def start(db_url):
            options = [f"--db={db_url}", f"--data-dir={tmp_path}/worker{next(numbers)}"]
            process = servers.start("worker", *options, "--build-after=0")
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start
