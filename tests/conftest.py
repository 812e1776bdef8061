import os
from contextlib import ExitStack, closing

import pytest
from hypothesis import settings

from tests.support import sharing, toy
from tests.support.postgres import Postgres
from tests.support.servers import in_thread
from tests.support.upstream import Upstream
from tokentape.capture_store.database import Database
from tokentape.model import clock

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

for _name in [name for name in os.environ if name.startswith("TOKENTAPE_")]:
    del os.environ[_name]


@pytest.fixture(scope="session", autouse=True)
def _shared_work():
    with pytest.MonkeyPatch.context() as patch:
        sharing.share_work(patch)
        yield


@pytest.fixture(autouse=True)
def _real_migrations(request):
    if request.node.get_closest_marker("migrates"):
        sharing.migrate_for_real(request.getfixturevalue("monkeypatch"))


@pytest.fixture(autouse=True)
def _own_clock(monkeypatch):
    """A process's clock follows its store's, which some tests put ahead."""
    monkeypatch.setattr(clock, "_clock", clock._Clock())


@pytest.fixture
def patient_preserving(monkeypatch):
    """On a loaded machine, a tokenizer or the store can take longer than a call would wait."""
    for module in ("preserve.finder", "preserve.probes", "tokenization.templates.process"):
        monkeypatch.setattr(f"tokentape.{module}._PATIENCE_SECONDS", 600)


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def migrated_template(postgres):
    url = postgres.new_database()
    with closing(Database(url)) as database:
        database.check_schema()
    return url.rpartition("/")[2]


@pytest.fixture(params=["sqlite", "postgresql"])
def db_url(request, tmp_path):
    """An empty database of each kind. It may have its tables, unless the test `migrates`."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/test.db"
    postgres = request.getfixturevalue("postgres")
    if request.node.get_closest_marker("migrates"):
        return postgres.new_database()
    return postgres.new_database(request.getfixturevalue("migrated_template"))


@pytest.fixture
def database(db_url):
    with closing(Database(db_url)) as opened:
        yield opened


@pytest.fixture
def upstream():
    """A vLLM that says "OK." until a test gives it another `answer`."""
    with Upstream(answer=toy.answering()) as server:
        yield server


@pytest.fixture
def start_tape(tmp_path, request):
    """Starts servers that last until the end of the test. It takes their settings."""
    inline = not any(map(request.node.get_closest_marker, ("live", "agents", "worker_process")))
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(
            in_thread(inline=inline, **{"data_dir": tmp_path / "data"} | settings)
        )


@pytest.fixture
def tape(upstream, start_tape):
    return start_tape(upstream=upstream.url)


@pytest.fixture
def tape_on_each_db(upstream, start_tape, db_url):
    return start_tape(upstream=upstream.url, db=db_url)
