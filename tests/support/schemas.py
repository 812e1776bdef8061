"""Comparing a database with the tables that the code uses."""

from contextlib import closing

from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tokentape.capture_store import schema
from tokentape.capture_store.database import Database


def schema_changes(db):
    options = {"include_name": lambda name, *_: not (name or "").startswith(schema.OWN_INDEXES)}
    with closing(Database(db)) as database, database.reading() as connection:
        context = MigrationContext.configure(connection, opts=options)
        return compare_metadata(context, schema.metadata)
