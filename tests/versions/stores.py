"""A store as a release left it, in an archive with all that the release said of it."""

import io
import json
import sqlite3
import tarfile
from contextlib import ExitStack, closing, contextmanager

import psycopg

from tests.support.exports import rows_of
from tests.support.servers import in_thread
from tests.support.toy import tool_call, user
from tests.versions import traffic
from tests.versions.traffic import THOUGHT, Session, said
from tokentape.capture_store.database import Database
from tokentape.capture_store.schema import controls

CURSOR = ("--cursor=nightly", "--format=slime", "--file-type=jsonl", "--run=run", "--min-reward=0")
# Each has two turns. They are unnamed, and their first one is in SQL.
UNNAMED = {
    "in SQL": [user("first"), said("x"), user("r"), said("y")],
    "in the journal": [
        user("second"),
        said(None, None, tool_call("call_9fK2mQ7xL")),
        traffic.result("call_9fK2mQ7xL"),
        said("z"),
    ],
}


def contents(tape):
    """All that the REST API says of a store, but for what draining and building set anew."""
    kept = ("run", "group", "reward", "metrics", "metadata", "finished", "created_at")
    return {
        trajectory["id"]: {key: trajectory[key] for key in kept}
        | {"exchanges": tape.exchanges(trajectory), "records": tape.records(trajectory)}
        for trajectory in tape.trajectories()
    }


def trained(record):
    """What must stay when a record is built again. Spans and split reasons may improve."""
    return {key: record[key] for key in ("id", "token_ids", "logprobs", "loss_mask")}


@contextmanager
def servers():
    """Give a function that starts servers, as the fixture `start_tape` does."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(in_thread(**settings))


def write(path, engine, folder, postgres=None):
    data, db = folder / "data", postgres and postgres.new_database()
    with servers() as start:
        notes = _fill_database(Session(start, engine, data, db), folder / "out")
    with (
        closing(Database(db or f"sqlite:///{data}/tokentape.db")) as database,
        database.writing() as write,
    ):
        # They name the tokenizer's folder.
        write.connection.execute(controls.delete().filter_by(name="tally/build_options"))
    broken = folder / "broken"
    broken.write_text("With this for a database, calls stay in the journal.")
    with servers() as start:
        notes["responses"] |= _fill_journal(Session(start, engine, data, f"sqlite:///{broken}"))

    paths = (path for path in data.glob("journal/*") if path.suffix in (".journal", ".index"))
    files = {f"journal/{path.name}": path.read_bytes() for path in paths}
    if postgres:
        files["postgresql.sql"] = postgres.dump(db).encode()
    else:
        # Free pages would keep the folder that the export was written to.
        with closing(sqlite3.connect(data / "tokentape.db")) as connection:
            connection.execute("VACUUM")
        files["tokentape.db"] = (data / "tokentape.db").read_bytes()

    with servers() as start:
        notes["contents"] = contents(Session(start, engine, data, db).tape)
    for name in ("journaled", "journaled-response", "deltas", notes["unnamed"]["in the journal"]):
        found = notes["contents"][name]
        found["records"] = list(map(trained, found["records"]))
    files["notes.json"] = json.dumps(notes).encode()

    here = str(folder.parent).encode()
    assert not any(here in data or here.hex().encode() in data for data in files.values())
    with tarfile.open(path, "x:gz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def _fill_database(session, out):
    traffic.rollouts(session)
    session.upload({"trajectory_id": "images", "exchanges": traffic.WITH_IMAGES})
    unnamed = {
        where: session.chat("", messages[0], reply=messages[1]).headers["x-trajectory-id"]
        for where, messages in UNNAMED.items()
    }
    session.chat("", *UNNAMED["in SQL"][:3], reply=UNNAMED["in SQL"][3])
    return {
        "unnamed": unnamed,
        "responses": {"responses": session.tape.exchanges("responses")[0]["response_id"]},
        "feed_cursor": session.tape.api("/records")["next_cursor"],
        "exported": rows_of(session.export(out, *CURSOR)),
    }


def _fill_journal(session):
    session.chat("/r/other/g/late/t/journaled", user("j"), reply=THOUGHT, stream=True)
    session.chat("", *UNNAMED["in the journal"][:3], reply=UNNAMED["in the journal"][3])
    long = user(" ".join(map(str, range(1200))))
    session.chat("/t/deltas", long, reply=said("x"))
    session.chat("/t/deltas", long, said("x"), user("r"), reply=said("y"))
    response = session.call("/t/journaled-response/v1/responses", input="m")
    return {"journaled-response": response.json()["id"]}


def restore(path, data_dir, new_postgresql=None):
    """Unpack a store. Return its `db` option, and the release's notes on it."""
    with tarfile.open(path) as archive:
        archive.extractall(data_dir, filter="data")
    db, dump = None, data_dir / "postgresql.sql"
    if dump.exists():
        with psycopg.connect(db := new_postgresql()) as connection:
            connection.execute(dump.read_bytes())
    return db, json.loads((data_dir / "notes.json").read_text())
