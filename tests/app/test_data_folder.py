"""One data folder serves one database."""

import sqlite3
from contextlib import closing

import pytest

from tests.support import servers
from tests.support.postgres import free_port
from tests.support.servers import as_process, in_thread
from tests.support.toy import user
from tokentape.capture_store.database import StoreError


@pytest.fixture
def serve(upstream, tmp_path):
    def start(db):
        url = db if "://" in db else f"sqlite:///{tmp_path}/{db}"
        return in_thread(upstream=upstream.url, data_dir=tmp_path / "data", db=url)

    return start


def test_a_running_server_shares_its_folder_only_with_its_own_database(serve, upstream, tmp_path):
    options = [f"--upstream={upstream.url}", f"--data-dir={tmp_path / 'data'}", "--port=0"]
    with serve("one.db") as first, serve("one.db") as second:
        refused = servers.run("serve", *options, "--workers=2")
        first.chat([user("Go")], "/t/a")
        assert len(second.exchanges("a")) == 1

    assert refused.returncode == 1
    assert "one.db) is running in" in refused.stderr
    with serve("two.db") as later:
        assert later.trajectories() == []


def test_a_dead_servers_calls_wait_for_their_own_database(serve, upstream, tmp_path):
    options = [f"--upstream={upstream.url}", f"--data-dir={tmp_path / 'data'}", "--no-worker"]
    with (
        as_process(tmp_path / "log", *options, f"--db=sqlite:///{tmp_path}/one.db") as tape,
        closing(sqlite3.connect(tmp_path / "one.db", timeout=60)) as sql,
    ):
        sql.execute("BEGIN IMMEDIATE")
        tape.chat([user("Go")], "/t/a")
        tape.process.kill()
        tape.process.wait()

    with pytest.raises(StoreError, match="holds calls for another database"), serve("two.db"):
        pass
    with serve("one.db") as tape:
        assert len(tape.exchanges("a")) == 1


def test_calls_for_a_database_that_never_answered_go_to_the_next(serve):
    with serve(f"postgresql://typo@127.0.0.1:{free_port()}/none") as tape:
        tape.chat([user("Go")], "/t/a")

    with serve("one.db") as tape:
        assert len(tape.exchanges("a")) == 1
