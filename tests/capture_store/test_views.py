"""The SQL views, as psql and SQLite give them."""

import csv
import json
import re
import shutil
import sqlite3
import subprocess
from contextlib import closing
from datetime import datetime

import pytest
import sqlalchemy as sa

from tests.support import ROOT
from tests.support.needs import unavailable
from tests.support.searching import Shelf, call
from tests.support.toy import user
from tokentape.migrations.views import views_set_aside
from tokentape.model.exchange import Generation
from tokentape.model.jsonio import Document

DOCS = (ROOT / "docs" / "finding.md").read_text()
BEGAN = 1_700_000_000_999_999


def ask(url, query):
    """Return the rows as text, by column."""
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.row_factory = sqlite3.Row
            rows = map(dict, connection.execute(query))
            return [{k: "" if v is None else str(v) for k, v in row.items()} for row in rows]
    psql = shutil.which("psql") or unavailable("psql is not installed")
    printed = subprocess.check_output([psql, "-X", "--csv", "-c", query, url], text=True)
    return list(csv.DictReader(printed.splitlines()))


@pytest.fixture
def shelf(database):
    shelf, exact, counted = Shelf(database), call([user("hi")], tokens=9), call([user("yo")])
    exact.started_at, exact.first_byte_at, exact.ended_at = (
        BEGAN,
        BEGAN + 250_000,
        BEGAN + 1_500_000,
    )
    exact.id, counted.id = "ex_1", "ex_2"
    counted.generations = [Generation(finish_reason="length")]
    counted.response_body = Document.of({"usage": {"prompt_tokens": 5, "completion_tokens": 7}})
    shelf.add("a", exact, run="r", reward=0.5, metrics={"f1": 1}, metadata={"é": "\0"})
    shelf.add("b", counted)
    shelf.find(q="hi", min_length=0)
    return shelf


def test_the_views_have_the_documented_columns_and_true_values(shelf, db_url):
    documented = dict(re.findall(r"^\| `(tokentape_\w+)` \|.*\| (`.*`) \|$", DOCS, re.MULTILINE))
    rows = {name: ask(db_url, f"SELECT * FROM {name} ORDER BY 1") for name in documented}

    assert {name: ", ".join(f"`{c}`" for c in rows[name][0]) for name in rows} == documented
    (a, _), (first, _), (exact, counted), (record,) = rows.values()
    assert (a["name"], a["run"], a["reward"], a["call_count"]) == ("a", "r", "0.5", "1")
    assert (json.loads(a["metrics"]), json.loads(a["metadata"])) == ({"f1": 1}, {"é": "\0"})
    assert datetime.fromisoformat(a["created_at"]).timestamp() == BEGAN / 1e6
    assert (first["status"], first["seconds"]) == ("complete", "1.5")
    measures = ("prompt_tokens", "completion_tokens", "finish_reason", "first_byte_seconds")
    assert [exact[name] for name in measures] == ["8", "1", "stop", "0.25"]
    assert [counted[name] for name in measures] == ["5", "7", "length", ""]
    assert (a["token_count"], record["token_count"], record["loss_token_count"]) == ("9", "9", "1")
    for query in re.findall(r"```sql\n(SELECT.*?)```", DOCS, re.DOTALL):
        assert ask(db_url, query)


def test_records_that_are_behind_are_not_shown(shelf, db_url):
    shelf.add("a", call([user("more")]))

    assert ask(db_url, "SELECT id FROM tokentape_records") == []
    query = "SELECT id, token_count FROM tokentape_trajectories WHERE NOT is_indexed"
    assert ask(db_url, query) == [{"id": "a", "token_count": ""}]


def test_a_migration_may_change_what_the_views_read(shelf, db_url):
    changes = ["DROP COLUMN reward", "ADD COLUMN reward DOUBLE PRECISION DEFAULT 2"]
    with shelf.database.writing_unordered() as connection:
        connection.execute(sa.text("CREATE VIEW mine AS SELECT reward FROM tokentape_calls"))
        with views_set_aside(connection):
            for change in changes:
                connection.execute(sa.text(f"ALTER TABLE exchanges {change}"))

    assert [float(row["reward"]) for row in ask(db_url, "SELECT * FROM mine")] == [2, 2]
