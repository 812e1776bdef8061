import json
import tracemalloc
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.draws import A, B, draw
from tests.support.toy import user
from tests.worker.building import ingest, reader
from tokentape.api.parameters import encode_cursor
from tokentape.capture_store.database import Database
from tokentape.capture_store.encoding import codec
from tokentape.export.files import FileType
from tokentape.export.run import ExportRequest, export
from tokentape.formats.registry import Format, FormatOptions
from tokentape.tokenization.outlines import Outline

TURNS = 7


def splitting(turns, tokens_per_turn=3):
    prompt, messages = [1, 10, 3], []
    for turn in range(turns):
        messages = [*messages, user(f"Turn {turn}")]
        yield draw(prompt, [7, 20, 2], request={"messages": messages}, reply={"content": "OK"})
        prompt = [*prompt, 20, 2, *[11] * tokens_per_turn, 3]
        messages = [*messages, {"role": "assistant", "content": "OK"}]


@pytest.fixture
def serve(start_tape, upstream, tmp_path):
    def start(*calls):
        with closing(Database(url := f"sqlite:///{tmp_path}/reads.db")) as database:
            ingest(database, *calls)
        tape = start_tape(upstream=upstream.url, db=url)
        tape.label("t", group="g", reward=1)
        tape.api("/trajectories/t")
        return tape

    return start


@pytest.fixture
def work(monkeypatch):
    counts = Counter()

    def count(owner, name, key):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: counts.update([key]) or real(*given))

    count(Outline, "assemble", "records")
    count(codec, "from_sections", "calls")
    return counts


def pages(tape, path, **params):
    page = {"has_more": True, "next_cursor": ""}
    while page["has_more"]:
        yield (page := tape.api(path, cursor=page["next_cursor"], **params))


def test_every_page_assembles_only_what_it_gives(serve, work):
    tape = serve(*splitting(TURNS))
    feeds = [("/records", {"format": format}) for format in Format if format.shape.columns]
    own = [(f"/trajectories/t/{what}", {}) for what in ("records", "histories", "exchanges")]

    for path, params in feeds + own:
        work.clear()
        sizes = [len(page["data"]) for page in pages(tape, path, limit=1, **params)]

        assert sizes == [1] * TURNS, (path, params)
        assert work["calls"] == TURNS >= work["records"], (path, params)


def test_what_shows_no_tokens_assembles_no_record(serve, work):
    tape = serve(*splitting(TURNS))

    tape.api("/records", format="openai")
    assert tape.get("/ui/trajectories/t").text.count(" trained<") == TURNS
    without_tokens = work["records"]
    name = tape.api("/trajectories/t/records", limit=1, cursor=encode_cursor(5))["data"][0]["id"]
    work.clear()
    page = tape.get(f"/ui/trajectories/t/records/{name}")

    assert "Record 6 " in page.text
    assert (without_tokens, work["records"]) == (0, 2)  # It, and the one that it parted from.


@pytest.mark.parametrize("format", ["verl", "openai"])
def test_pages_of_one_row_add_up_to_the_whole_where_records_share_turns(serve, format):
    def after_a(token, length):
        messages = [user("A"), {"role": "assistant", "content": "OK"}, user(str(token))]
        call = {"request": {"messages": messages}, "reply": {"content": "OK"}}
        return draw([*B[0][:-2], *[token] * length, 3], [23, 2], **call)

    first = draw(*A, request={"messages": [user("A")]}, reply={"content": "OK"})
    tape = serve(first, *(after_a(30 + n, size) for n, size in enumerate([9, 1, 9, 1, 1, 9])))
    options = {"format": format, "max_tokens": 12}

    whole, single = (
        tape.api("/records", **options),
        list(pages(tape, "/records", limit=1, **options)),
    )

    assert (len(whole["data"]), whole["left_out"]) == (3, {"too_long": 3})
    assert [row for page in single for row in page["data"]] == whole["data"]
    for counts in ("left_out", "caveats"):
        assert sum((Counter(page[counts]) for page in single), Counter()) == Counter(whole[counts])


def test_a_cursor_of_the_first_release_goes_on_inside_its_trajectory(serve):
    tape = serve(*splitting(3))
    rows = tape.api("/records")["data"]

    rest = tape.api("/records", cursor=encode_cursor(rows[0]["revision"], "t", 2, ""))

    assert rest["data"] == rows[2:]


@pytest.mark.parametrize("format", [Format.VERL, Format.EXCHANGES])
def test_an_export_needs_no_more_memory_for_more_turns_to_the_same_length(tmp_path, format):
    def peak_of(turns):
        with closing(Database(tmp_path / f"{turns}.db")) as database:
            ingest(database, *splitting(turns, tokens_per_turn=12_000 // (turns - 1)))
            (source := reader(database)).read("t")
            request = ExportRequest(str(tmp_path), FileType.JSONL, FormatOptions(format))
            tracemalloc.start()
            try:
                location = export(source, request).location
                peak = tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()
        rows = list(map(json.loads, Path(location, "part-00000.jsonl").read_text().splitlines()))
        assert len(rows[0].get("exchanges", rows)) == turns
        return peak

    assert peak_of(31) < 1.5 * peak_of(7)
