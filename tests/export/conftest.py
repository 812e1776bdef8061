from contextlib import closing

import pytest

from tests.support.exports import Store
from tokentape.capture_store.database import Database


@pytest.fixture
def store(database, db_url, tmp_path):
    return Store(database, db_url, tmp_path)


@pytest.fixture
def sqlite_store(tmp_path):
    """The store of `tape`, and the one for tests in which the kind of database plays no part."""
    url = f"sqlite:///{tmp_path}/data/tokentape.db"
    with closing(Database(url)) as database:
        yield Store(database, url, tmp_path)
