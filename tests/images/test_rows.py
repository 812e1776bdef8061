"""How each format carries images, and why a record with media is left out."""

import base64
import json
from contextlib import closing

import pyarrow.parquet as pq
import pytest

from tests.formats.test_rows import shape
from tests.images.seeing import PAD, WIDE, A, B, build, call, ids_for, ids_of, rollout, shows
from tests.support.draws import draw
from tests.support.exports import Store, manifest_of, rows_of
from tests.support.pictures import encoded, image_part
from tests.support.toy_tokenizer import save
from tests.support.vocabularies import folder
from tokentape.capture_store.database import Database
from tokentape.formats.arrow import read_page, write_page
from tokentape.formats.registry import Format, FormatOptions, Shaper
from tokentape.formats.selection import Caveat, Include, TrajectoryData
from tokentape.model import jsonio
from tokentape.model.exchange import Protocol
from tokentape.model.trajectory import TrajectoryInfo
from tokentape.tokenization.records import build_records

INCLUDED = {"include": frozenset([Include.IMAGES])}
PICTURES = {
    "records": lambda row: [image["image"] for image in row["images"]],
    "trl-sft": lambda row: row["images"],
    "verl": lambda row: row["multi_modal_data"]["images"],
    "slime": lambda row: row["multimodal_inputs"]["images"],
    "tinker": lambda row: [c["data"] for c in row["model_input"]["chunks"] if c["type"] == "image"],
    "art": lambda row: [
        message["content"][0]["image_url"]["url"]
        for message in row["exchanges"]["chat_completions"][-1]["request"]["messages"][::2]
    ],
}
TABLES = [name for name in PICTURES if name != "art"]


def source_of(*calls, records=None):
    info = TrajectoryInfo(id="t", run="r", group="g", reward=1.0)
    return TrajectoryData(info, records or build(*calls), {call.id: call for call in calls}, 0.25)


@pytest.fixture(scope="module")
def source():
    return source_of(*rollout(shows(A, "Go"), shows(WIDE)))


def decoded(picture):
    is_file = isinstance(picture, dict)
    return picture["bytes"] if is_file else base64.b64decode(picture.rpartition(",")[2])


@pytest.mark.parametrize("format", PICTURES)
def test_including_images_brings_the_original_bytes(format, source):
    (row,), left_out = shape(format, source, **INCLUDED)

    assert (list(map(decoded, PICTURES[format](row))), left_out) == ([A, WIDE], {})


@pytest.mark.parametrize("format", [*list(PICTURES)[1:], "trl-grpo"])
def test_by_default_no_trainer_gets_a_record_with_images(format, source):
    assert shape(format, source) == ([], {"images": 1})


def test_by_default_a_record_lists_its_images_and_a_trainers_row_has_no_such_column(source):
    (record,), _ = shape("records", source)
    (plain,), _ = shape("trl-sft", source_of(call(shows("Hello"))))

    assert [("image" in i, i["end"] - i["start"]) for i in record["images"]] == [(0, 4), (0, 7)]
    assert "images" not in plain and "images" not in FormatOptions(Format.TRL_SFT).columns


def test_tinker_has_each_image_in_place_of_its_tokens(source):
    (row,), _ = shape("tinker", source, **INCLUDED)

    chunks = row["model_input"]["chunks"]
    ids = [n for c in chunks for n in c.get("tokens") or ids_of(PAD) * c["expected_tokens"]]
    assert ids == source.records[0].token_ids[:-1].tolist()
    assert [c.get("format") for c in chunks] == [None, "png", None, "png", None]


@pytest.mark.parametrize("format", TABLES)
def test_a_page_of_arrow_has_what_json_has(format, source):
    options = FormatOptions(Format(format), **INCLUDED)
    rows = list(Shaper(options).shape(source).rows)

    page = read_page(bytes(write_page(options.columns, rows, {})))

    names = options.wanted.carrier.columns
    one, other = ({name: row[name] for name in names} for row in (*page["data"], *rows))
    assert json.loads(jsonio.dumps_strict(one)) == json.loads(jsonio.dumps_strict(other))


def test_parquet_holds_the_bytes_beside_rows_without_images(tmp_path):
    with closing(Database(url := f"sqlite:///{tmp_path}/test.db")) as database:
        store = Store(database, url, tmp_path)
        store.add("a", *rollout(shows(A, "Go"), shows(WIDE)), group="g", reward=1)
        store.add("b", call(shows("Hello")), group="g", reward=0)
        options = ("--include=images", f"--tokenizer={folder('qwen3.5')}")

        runs = {name: store.export(f"--format={name}", *options) for name in TABLES}

    for name, run in runs.items():
        rows = {row["trajectory_id"]: row for row in rows_of(run)}
        assert list(map(decoded, PICTURES[name](rows["a"]))) == [A, WIDE], name
        assert rows["b"]["images"] == []
    about = pq.read_schema(next(runs["trl-sft"].glob("*.parquet"))).metadata[b"huggingface"]
    assert json.loads(about)["info"]["features"] == {"images": [{"_type": "Image"}]}


def by_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


GIF = by_url(f"data:image/png;base64,{encoded(b'GIF89a' + A[6:])}")


@pytest.mark.parametrize(
    ("format", "part", "reason"),
    [
        ("trl-sft", by_url("https://example.invalid/a.png"), "image_by_address"),
        ("verl", by_url("file:///a.png"), "image_by_address"),
        ("verl", image_part(A) | {"uuid": "screen"}, "image_by_id"),
        ("verl", by_url("data:image/png;base64,A"), "image_unreadable"),
        ("trl-grpo", image_part(A), "images_unsupported"),
        ("tinker", GIF, "images_unsupported"),
    ],
)
def test_an_image_that_cannot_be_carried_says_why(format, part, reason):
    assert shape(format, source_of(call(shows(part))), **INCLUDED) == ([], {reason: 1})


@pytest.mark.parametrize(
    ("kind", "reason"), [("input_audio", "audio"), ("video_url", "video"), ("file", "file")]
)
def test_other_media_are_left_out_under_their_own_names(kind, reason):
    exchange = draw([1, 10, 3], [20, 2], request={"messages": [shows(A, {"type": kind})]})

    assert shape("trl-sft", source_of(exchange), **INCLUDED) == ([], {reason: 1})


def test_a_record_keeps_an_address_and_names_the_type_that_the_bytes_have():
    source = source_of(call(shows(by_url("https://example.invalid/a.png"), GIF)))

    (row,), _ = shape("records", source, **INCLUDED)

    assert [(i["url"], i["media_type"], (i["image"] or "")[:15]) for i in row["images"]] == [
        ("https://example.invalid/a.png", None, ""),
        (None, "image/gif", "data:image/gif;"),
    ]


def test_placeholders_that_do_not_match_the_images_give_no_row():
    source = source_of(call(shows(A, PAD)))

    assert shape("trl-sft", source, **INCLUDED) == ([], {"images_unproved": 1})


@pytest.mark.parametrize("served", [[shows("No image")], [shows(WIDE)]])
def test_without_a_tokenizer_ids_that_lack_an_image_give_no_row(served):
    exchange = draw(*ids_for(served), request={"messages": [shows(A, WIDE)]})
    source = source_of(exchange, records=build_records([exchange]))

    assert shape("trl-sft", source, **INCLUDED) == ([], {"images_unproved": 1})


def native(part):
    """A Responses call that has no Chat form."""
    request = {"input": [{"role": "user", "content": [part]}]}
    return draw([1, 10, 3], [20, 2], request=request, protocol=Protocol.RESPONSES)


def test_what_a_part_holds_besides_its_settings_is_not_copied_into_a_record():
    part = {"type": "image", "source": {"data": encoded(A)}, "detail": "low", "x": "y" * 999}

    (record,) = build_records([native(part)])

    assert record.images[0].settings == {"detail": "low"}


def test_cleaning_reads_the_address_of_an_image_in_a_call_without_a_chat_form(tmp_path):
    address = "https://example.invalid/a.png?to=alice.smith@gmail.com"
    with closing(Database(url := f"sqlite:///{tmp_path}/test.db")) as database:
        store = Store(database, url, tmp_path)
        store.add("a", native({"type": "input_image", "image_url": address}))

        run = store.export("--sensitive=leave-out", f"--tokenizer={save(tmp_path / 'toy')}")

    assert (rows_of(run), manifest_of(run)["left_out"]) == ([], {"sensitive": 1})


@pytest.mark.parametrize("format", [Format.VERL, Format.TRL_SFT])
def test_without_ranges_a_row_has_a_caveat_and_tinker_has_none(format):
    exchange = call(shows(A))
    source = source_of(exchange, records=build_records([exchange]))

    shaped = Shaper(FormatOptions(format, **INCLUDED)).shape(source)

    assert len(list(shaped.rows)) == shaped.caveats["image_ranges_unknown"] == 1
    excluded = shape(format, source, exclude=frozenset([Caveat.IMAGE_RANGES_UNKNOWN]), **INCLUDED)
    assert excluded == ([], {"image_ranges_unknown": 1})
    assert shape("tinker", source, **INCLUDED) == ([], {"images_unsupported": 1})


@pytest.mark.parametrize(("first", "left_out"), [(A, {}), (B, {"images_unproved": 1})])
def test_a_record_from_before_images_has_their_pixels_unless_its_turns_saw_others(first, left_out):
    calls = rollout(shows(A), shows(WIDE))
    (record,) = build_records(calls)
    record.images = []
    calls[0].request_body = call(shows(first)).request_body

    rows, found = shape("trl-sft", source_of(*calls, records=[record]), **INCLUDED)

    assert found == left_out
    assert [list(map(decoded, row["images"])) for row in rows] == [[A, WIDE]] * (not left_out)
