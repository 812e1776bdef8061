"""A database and a journal in each format that has been released."""

import json
import tarfile
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tests.versions.make import CURRENT, FOLDER, contents
from tokentape.capture_store import schema
from tokentape.capture_store.database import Database


def reduced(value, like):
    """Leave out the fields that were added after `like` was written."""
    if isinstance(value, dict) and isinstance(like, dict):
        return {key: reduced(value[key], like[key]) for key in like.keys() & value.keys()}
    if isinstance(value, list) and isinstance(like, list) and len(value) == len(like):
        return list(map(reduced, value, like))
    return value


def test_todays_format_has_a_fixture():
    assert CURRENT.exists(), "Run: python -m tests.versions.make"


@pytest.mark.parametrize("fixture", sorted(FOLDER.glob("*.tar.gz")), ids=lambda path: path.name)
def test_it_opens_and_reads_as_it_did(fixture, upstream, start_tape, tmp_path):
    with tarfile.open(fixture) as archive:
        archive.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())
    assert list(tmp_path.glob("journal/*.journal"))

    tape = start_tape(upstream=upstream.url, data_dir=tmp_path)

    assert reduced(contents(tape), expected) == expected
    assert sum(len(trajectory["exchanges"]) for trajectory in expected.values()) == 6
    assert tape.records("tools")
    with closing(Database(tmp_path / "tokentape.db")) as database, database.reading() as connection:
        changes = compare_metadata(MigrationContext.configure(connection), schema.metadata)
    assert changes == []
