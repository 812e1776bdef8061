import gc
import io
import json
import tracemalloc

import pytest

from tests.api.test_read_cost import splitting
from tests.export.test_importing import CHAT, exported
from tokentape.capture_store.ingest import imports
from tokentape.formats import textfiles
from tokentape.formats.textfiles import InputError, json_objects
from tokentape.model import jsonio
from tokentape.model.dump import dump_exchange

ROWS = [
    {"exchanges": [{"a": 'é"\n]}', "n": [1.25e-7, -12345678901234567890123]}, {}], "z": 10.5},
    {},
    {"exchanges": [], "other": {"exchanges": [None, True]}},
]
LAYOUTS = ["\n".join(map(json.dumps, ROWS)), json.dumps(ROWS), json.dumps(ROWS, indent=1)]


def read(text):
    return [
        row | {key: list(row[key]) for key in row.keys() & {"exchanges"}}
        for _, row in json_objects(io.StringIO(text), "exchanges")
    ]


@pytest.mark.parametrize("text", LAYOUTS)
def test_a_file_reads_the_same_wherever_it_is_cut(text, monkeypatch):
    for size in range(1, 90):
        monkeypatch.setattr(textfiles, "_CHUNK", size)

        assert read(text) == ROWS, size


@pytest.mark.parametrize(
    "broken",
    ['{"a" 1}', '{"a": 1 "b": 2}', '{"a": 1,}', '{"exchanges": [1,]}', '{"exchanges": [1', '{"a'],
)
def test_a_fault_in_a_long_line_names_it(broken, monkeypatch):
    monkeypatch.setattr(textfiles, "_CHUNK", 2)

    with pytest.raises(InputError, match="line 3: this is not JSON"):
        read("{}\n\n" + broken)


def test_a_chat_that_is_stored_in_parts_is_still_one_conversation(
    sqlite_store, tmp_path, monkeypatch
):
    monkeypatch.setattr(imports, "_BYTES_AT_ONCE", 1)
    lines = [json.dumps(CHAT | {"trajectory_id": "a", "run": run, "reward": 1}) for run in "rs"]
    (path := tmp_path / "in.jsonl").write_text("\n".join(lines))

    printed = sqlite_store.command("import", path)

    assert "Imported 4 calls of 2 trajectories." in printed
    for row in exported(sqlite_store, "exchanges"):
        first, second = row["exchanges"]
        assert (second["parent_id"], row["reward"]) == (first["id"], 1)


def test_an_import_needs_no_more_memory_for_more_turns_to_the_same_length(
    sqlite_store, tmp_path, monkeypatch
):
    monkeypatch.setattr(imports, "_BYTES_AT_ONCE", 20_000)
    monkeypatch.setattr(textfiles, "_CHUNK", 10_000)

    # Each batch leaves SQLAlchemy's cycles behind, which at this size outweigh the calls.
    store = imports._store
    monkeypatch.setattr(imports, "_store", lambda *given: (store(*given), gc.collect()))

    def peak_of(turns):
        calls = map(dump_exchange, splitting(turns, tokens_per_turn=6000 // (turns - 1)))
        dump = {"exchanges": list(calls), "trajectory_id": f"t{turns}"}
        (path := tmp_path / "in.jsonl").write_bytes(jsonio.dumps(dump))
        gc.freeze()  # Or each collection would walk the whole test session.
        tracemalloc.start()
        try:
            assert f"Imported {turns} calls" in sqlite_store.command("import", path)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            gc.unfreeze()

    peak_of(2)  # What is loaded on first use is not to count.
    assert peak_of(31) < 1.5 * peak_of(7)


def test_an_import_keeps_nothing_of_the_lines_that_it_has_stored(
    sqlite_store, tmp_path, monkeypatch
):
    monkeypatch.setattr(imports, "_CALLS_AT_ONCE", 9)
    store, held = imports._store, []

    def storing(database, ingester, *rest):
        store(database, ingester, *rest)
        held.append(len(ingester._bodies._recent))

    monkeypatch.setattr(imports, "_store", storing)
    (path := tmp_path / "in.jsonl").write_text(f"{json.dumps(CHAT)}\n" * 30)

    assert "Imported 60 calls" in sqlite_store.command("import", path)
    assert len(held) > 5 and max(held) < 9
