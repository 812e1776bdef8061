"""Today's code on the databases and journals that each release wrote."""

import json
import tarfile
from dataclasses import fields

import pytest

from tests.support.exports import command, index_of, rows_of
from tests.support.schemas import schema_changes
from tests.support.stored import decode_capture, encode_capture
from tests.support.toy import user
from tests.support.toy_engine import text_of
from tests.versions import stores
from tests.versions.make import FORMAT, RELEASES
from tests.versions.stores import CURSOR, UNNAMED, contents, trained
from tests.versions.traffic import PRESERVED, THOUGHT, Session, toy_engine
from tokentape import Exchange, Generation
from tokentape.capture_store.encoding.sections import pack, unpack
from tokentape.capture_store.ingest import journal

STORES = sorted(RELEASES.glob("*/*.tar.gz"))


def name_of(path):
    return f"{path.parent.name}-{path.name.removesuffix('.tar.gz')}"


def reduced(value, like):
    """Leave out the fields that were added after `like` was written, and take its advice."""
    if isinstance(value, dict) and isinstance(like, dict):
        shared = like.keys() & value.keys()
        return {k: like[k] if k == "advice" else reduced(value[k], like[k]) for k in shared}
    if isinstance(value, list) and isinstance(like, list) and len(value) == len(like):
        return list(map(reduced, value, like))
    return value


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_todays_format_has_a_fixture(kind):
    names = [path.name for path in STORES]

    assert f"{FORMAT}-{kind}.tar.gz" in names, "Run: python -m tests.versions.make stores"


def test_a_store_of_recorded_vllm_traffic_reads_as_it_did(upstream, start_tape, tmp_path):
    with tarfile.open(RELEASES.parent / "schema0001-journal1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())
    assert list(tmp_path.glob("journal/*.journal"))

    tape = start_tape(upstream=upstream.url, data_dir=tmp_path)

    assert reduced(contents(tape), expected) == expected
    assert sum(len(trajectory["exchanges"]) for trajectory in expected.values()) == 6
    assert tape.records("tools")
    assert schema_changes(tmp_path / "tokentape.db") == []


@pytest.mark.parametrize("path", STORES, ids=name_of)
@pytest.mark.migrates
@pytest.mark.usefixtures("patient_preserving")
def test_a_released_store_is_read_whole_and_carried_on(path, start_tape, tmp_path, request):
    data = tmp_path / "data"
    db, notes = stores.restore(
        path, data, lambda: request.getfixturevalue("postgres").new_database()
    )
    segments = list(data.glob("journal/*.journal"))
    assert segments
    if db:
        command("migrate", f"--db={db}")

    with toy_engine(tmp_path) as engine:
        session = Session(start_tape, engine, data, db)
        found = contents(session.tape)

        assert found.keys() == notes["contents"].keys()
        assert reduced(found, notes["contents"]) == notes["contents"]
        assert not any(path.exists() for path in (*segments, data / "journal" / "rejected"))
        assert schema_changes(db or data / "tokentape.db") == []
        assert len(session.tape.trajectories(**{"metadata.env": "é"})) == 3
        _what_was_stored_can_be_found(session.tape, found)
        _cursors_give_only_what_is_new(session, notes, tmp_path / "out")
        _rebuilding_keeps_what_is_trained(session, notes, tmp_path / "again")
        _unnamed_conversations_go_on(session, notes)
        _responses_go_on(session, notes)
        _preserved_conversations_go_on(session)
        _a_name_is_free_for_another_run(session)


def _what_was_stored_can_be_found(tape, stored):
    def ids(**filters):
        return {trajectory["id"] for trajectory in tape.trajectories(**filters)}

    assert ids(q="1198 1199") == {"deltas"} & stored.keys()
    assert ids(q="q") >= {"preserved"}
    measured = {name: t["metrics"] for name, t in stored.items() if t["metrics"]}
    assert measured
    for name, metrics in measured.items():
        assert name in ids(**{f"min_metric.{key}": float(n) for key, n in metrics.items()})
    length = sum(len(record["token_ids"]) for record in stored["tools"]["records"])
    assert "tools" in ids(min_length=length, max_length=length)


def _a_name_is_free_for_another_run(session):
    first = session.tape.trajectories(run="run", group="task")[0]
    name = first["id"]

    session.chat(f"/r/later/t/{name}", user("q"))

    runs = [session.tape.api(f"/trajectories/{name}", run=run) for run in ("run", "later")]
    assert [t["exchange_count"] for t in runs] == [first["exchange_count"], 1]


def _cursors_give_only_what_is_new(session, notes, out):
    assert session.export(out, *CURSOR) is None

    session.chat("/r/run/t/new", user("q"))
    session.tape.label("new", reward=1, finished=True)

    assert [entry["trajectory_id"] for entry in index_of(session.export(out, *CURSOR))] == ["new"]
    fed = session.tape.api("/records", cursor=notes["feed_cursor"], run="run")["data"]
    assert [record["trajectory_id"] for record in fed] == ["new"]


def _rebuilding_keeps_what_is_trained(session, notes, out):
    session.command("rebuild")

    for name, before in notes["contents"].items():
        assert before["records"]
        assert [*map(trained, session.tape.records(name))] == [*map(trained, before["records"])]
    # slime's integer ids are digests too.
    rows = rows_of(session.export(out, *CURSOR[1:], "--group=task"))
    exported = [{k: v for k, v in row.items() if k != "revision"} for row in notes["exported"]]
    assert reduced(rows, exported) == exported


def _unnamed_conversations_go_on(session, notes):
    for where, name in notes["unnamed"].items():
        _, second = notes["contents"][name]["exchanges"]

        third = session.exchange(session.chat("", *UNNAMED[where], user("t")))

        assert (third["trajectory_id"], third["parent_id"]) == (name, second["id"])


def _responses_go_on(session, notes):
    for name, response_id in notes["responses"].items():
        response = session.call("/v1/responses", input="r", previous_response_id=response_id)

        exchange = session.exchange(response)
        assert (exchange["trajectory_id"], exchange["grouped_by"]) == (name, "previous_response_id")
        assert [m["content"] for m in exchange["chat_request"]["messages"]] == ["m", "x", "r"]


def _preserved_conversations_go_on(session):
    for name, messages in (("journaled", [user("j"), THOUGHT]), ("preserved", PRESERVED)):
        (before,) = session.tape.records(name)

        exchange = session.exchange(session.chat(f"/t/{name}", *messages, user("t")))

        assert exchange["notes"]["preserve_history"]["outcome"] == "preserved"
        (after,) = session.tape.records(name)
        assert after["id"] == before["id"]
        assert text_of(after["token_ids"]) == text_of(before["token_ids"]) + "<u>t<a>xy<e>"
        assert after["token_ids"][: len(before["token_ids"])] == before["token_ids"]
    # The trainer set these before the upgrade.
    assert exchange["sampling"]["seed"] == 3
    assert exchange["generations"][0]["weight_versions"][0]["version"] == "7"


@pytest.fixture
def entries():
    """The journal entries that were written whole, in any format."""
    found = []
    for path in STORES:
        with tarfile.open(path) as archive:
            for name in (name for name in archive.getnames() if name.endswith(".journal")):
                found += journal.parse(archive.extractfile(name).read())[0]
    whole = [entry for entry in found if "base" not in unpack(entry)]
    assert 0 < len(whole) < len(found)
    return whole


def parsed(entry):
    sections = unpack(entry)
    return sections | {name: json.loads(sections[name]) for name in ("head", "capture")}


def test_a_journal_entry_is_written_as_it_was(entries):
    for entry in entries:
        again = encode_capture(decode_capture(entry))

        assert reduced(parsed(again), parsed(entry)) == parsed(entry)


def test_stored_fields_that_are_unknown_are_skipped(entries):
    sections = parsed(entry := next(e for e in entries if parsed(e)["capture"]["seeks"]))
    head, capture = sections["head"], sections["capture"]
    for part in (head, head["generations"][0], capture):
        part["added_later"] = 1
    capture["seeks"][0].append(1)
    sections |= {"head": json.dumps(head).encode(), "capture": json.dumps(capture).encode()}

    read = decode_capture(pack(sections | {"added_later": b"1"}))

    assert encode_capture(read) == encode_capture(decode_capture(entry))


def test_no_field_of_an_exchange_is_left_out_of_the_stored_format(entries):
    capture = decode_capture(entries[0])
    (generation,) = capture.exchange.generations
    for kind, item in ((Exchange, capture.exchange), (Generation, generation)):
        # An exchange's labels are columns of their own, which are set after it is stored.
        for name in {field.name for field in fields(kind)} - {"reward", "metadata"}:
            value = getattr(item, name)
            delattr(item, name)
            with pytest.raises(AttributeError, match=name):
                encode_capture(capture)
            setattr(item, name, value)
