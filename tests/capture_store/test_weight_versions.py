"""How far a version is from the current one."""

from contextlib import closing

import pytest

from tokentape.capture_store.database import Database
from tokentape.capture_store.weight_versions import VersionHistory, note_version
from tokentape.model import clock


@pytest.mark.parametrize(
    ("history", "staleness"),
    [
        ("a [b] c d", 2),
        ("[s100] s200", 1),
        ("[0] 0 0 1", 1),
        ("5 [0] 1 2 3 4 5", 5),
        ("0 1 2 3 4 5 0 1 2 3 [4] 5", 1),
        ("1 [2] 3 4 5 2", 0),
        ("1 [2] 3 4 5 2 3b", 1),
        ("1 2 3 4 [5] 2 3b", 4),
        ("1 2 3 4 [5] 2 3 4 5", 6),
        ("1 2 3 2 [3] 4", 1),
        ("0 1 2 0 (1) 1 2", 1),
        ("(v4) v7", 3),
        ("(old) 7", None),
    ],
)
def test_staleness_follows_returns_and_names_that_are_used_again(tmp_path, history, staleness):
    """A reply is sampled under the version in brackets. Of one in parentheses we are not told."""
    with closing(Database(tmp_path / "db")) as database:
        for word in history.split():
            name = word.strip("[]()")
            if not word.startswith("("):
                with database.writing() as write:
                    note_version(write, name)
            if name != word:
                used = [(name, clock.now())]
        with database.reading() as connection:
            assert VersionHistory(connection, name).staleness(used) == staleness
