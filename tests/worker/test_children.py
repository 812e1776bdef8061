import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.servers import wait_until
from tests.support.toy import user
from tokentape.app import worker_process
from tokentape.app.settings import WorkerSettings
from tokentape.capture_store.database import StoreUnavailableError

pytestmark = pytest.mark.worker_process


def children():
    found = psutil.Process().children()
    running = (child for child in found if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in running if worker_process.__name__ in child.cmdline()]


def test_a_build_whose_child_hangs_holds_up_no_other_and_is_tried_again(tape, monkeypatch):
    monkeypatch.setattr(worker_process, "_WATCH_SECONDS", 0.05)
    others = children()
    for name in ("first", "hung", "other"):
        tape.chat([user(name)], f"/t/{name}")
    tape.records("first")
    (child,) = set(children()) - set(others)
    child.send_signal(signal.SIGSTOP)
    asked, real = [], worker_process._Child.ask
    monkeypatch.setattr(worker_process._Child, "ask", lambda *job: asked.append(job) or real(*job))
    monkeypatch.setattr(worker_process, "_SLOW_SECONDS", 0.1)

    with ThreadPoolExecutor() as pool:
        hung = pool.submit(tape.records, "hung")
        wait_until(lambda: asked)
        other, was_waiting = tape.records("other"), not hung.done()
        asked[0][0].busy_since -= worker_process.LIMIT_SECONDS
        records = hung.result()

    assert (len(other), was_waiting, len(records)) == (1, True, 1)
    assert [name for _, name in asked] == ["hung", "other", "hung"]
    assert not child.is_running()


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


def pid_after(_, seconds):
    time.sleep(seconds)
    return os.getpid()


@pytest.fixture
def process(monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))  # For the two jobs above.
    started = worker_process.WorkerProcess(WorkerSettings(), background=False)
    yield started
    started.stop()


@pytest.mark.long
def test_a_job_that_kills_its_child_takes_no_other_along(process):
    with ThreadPoolExecutor() as pool:
        deadly, *others = pool.submit(process.call, die), pool.submit(process.call, pid_after, 0.2)

        with pytest.raises(StoreUnavailableError, match="died with status -9"):
            deadly.result()
        assert others[0].result() > 0


@pytest.mark.long
def test_a_backlog_gets_a_second_child_for_as_long_as_it_lasts(process, monkeypatch):
    monkeypatch.setattr(worker_process, "_SLOW_SECONDS", 600)
    monkeypatch.setattr(worker_process, "_SPARE_SECONDS", 1)
    before = len(children())

    with ThreadPoolExecutor(4) as pool:
        pids = set(pool.map(lambda _: process.call(pid_after, 0.1), range(80)))

    assert len(pids) == 2
    wait_until(lambda: len(children()) == before + 1)
