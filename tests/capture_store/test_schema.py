import pytest
import sqlalchemy as sa
from alembic.script import ScriptDirectory

from tests.support.schemas import schema_changes
from tokentape.capture_store import schema
from tokentape.capture_store.database import Database, StoreError
from tokentape.migrations.runner import config

pytestmark = pytest.mark.migrates


def test_the_migrations_build_the_schema_that_the_code_uses(db_url):
    assert schema_changes(db_url) == []
    assert ScriptDirectory.from_config(config()).get_current_head() == schema.REVISION


def test_a_database_from_a_newer_release_is_refused(database, db_url):
    with database.writing() as write:
        write.connection.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))

    with pytest.raises(StoreError, match="newer Tokentape"):
        Database(db_url).check_schema()


def test_a_password_is_not_in_the_error():
    with pytest.raises(StoreError) as caught:
        Database("mysql://user:hunter2@localhost/db")

    assert "postgresql://" in str(caught.value)
    assert "hunter2" not in str(caught.value)
