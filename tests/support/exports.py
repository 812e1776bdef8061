"""Running the file commands in this process, and reading what an export wrote."""

import functools
import hashlib
import io
import json
import re
from contextlib import redirect_stdout
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import typer

from tests.support import ROOT
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.capture_store.trajectories import set_labels
from tokentape.cli.main import app
from tokentape.model.capture import Capture

_DOCS = ROOT / "docs" / "export.md"


@functools.cache
def _parser():
    """Calling `app` would build every command's options each time."""
    return typer.main.get_command(app)


def command(*arguments):
    """Return what the command prints. Its errors are raised."""
    with redirect_stdout(io.StringIO()) as printed:
        assert not _parser()(list(map(str, arguments)), standalone_mode=False)
    return printed.getvalue()


class Store:
    """A database, the commands on it, and the folder `out` that they export to."""

    def __init__(self, database, url, folder):
        self.database, self.out = database, folder / "out"
        self.options = [f"--db={url}", f"--data-dir={folder / 'data'}"]

    def add(self, name, *exchanges, **labels):
        for exchange in exchanges:
            exchange.trajectory_id = name
        Ingester(self.database).ingest(list(map(Capture, exchanges)))
        with self.database.writing() as write:
            set_labels(write, name, {"finished": True} | labels)

    def command(self, *arguments):
        return command(*arguments, *self.options)

    def export(self, *options):
        """Return the folder that the run made, or None."""
        found = re.search(r" to (.*)\.\n", self.command("export", self.out, *options))
        return found and Path(found[1])


def runs_in(out):
    return [path.parent for path in out.glob("*/manifest.json")]


def manifest_of(run):
    return json.loads((run / "manifest.json").read_text())


def index_of(run):
    return _lines(run / "trajectories.ndjson")


def rows_of(run):
    """Read a run's rows, checking all that its manifest says about its files."""
    manifest, rows = manifest_of(run), []
    files = [*manifest["shards"], manifest["index"]]
    assert {path.name for path in run.iterdir()} == {
        "manifest.json",
        "README.md",
        *(f["name"] for f in files),
    }
    for file in files:
        path = run / file["name"]
        found = pq.read_table(path).to_pylist() if path.suffix == ".parquet" else _lines(path)
        data = path.read_bytes()
        assert (len(found), len(data)) == (file["rows"], file["bytes"])
        assert hashlib.sha256(data).hexdigest() == file["sha256"]
        rows += found if file in manifest["shards"] else []
    assert len(rows) == manifest["counts"]["rows"]
    return rows


def latest(out):
    """Run the query that the docs give for keeping each trajectory's latest rows."""
    query = re.search(r"```sql\n(.*?)```", _DOCS.read_text(), re.DOTALL)[1]
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        result = connection.execute(query.replace("'out/", f"'{out}/"))
        names = [column[0] for column in result.description]
        rows = [dict(zip(names, row, strict=True)) for row in result.fetchall()]
    return sorted(rows, key=lambda row: row["trajectory_id"])


def _lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
