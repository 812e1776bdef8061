import itertools
import json

import pytest
import yaml

from tests.support import killing
from tests.support.conversations import call, says, system
from tests.support.draws import A, B, draw
from tests.support.exports import index_of, latest, manifest_of, rows_of
from tests.support.toy import user
from tokentape.capture_store.export_cursors import Cursor
from tokentape.capture_store.schema import trajectories
from tokentape.capture_store.trajectories import delete_trajectories
from tokentape.cli.output import CommandError
from tokentape.export import files
from tokentape.model.messages import REASONING_FIELDS

NIGHTLY = ("--cursor=nightly", "--dedupe")
HALF = "--eval-fraction=0.5"


def chat(question, reply=None, before=(), **fields):
    request = {"messages": [*before, user(question)]}
    return draw(*A, request=request, reply=reply or says("Yes."), **fields)


def names(run):
    return [row["trajectory_id"] for row in rows_of(run)]


def splits(run):
    return {entry["trajectory_id"]: entry["split"] for entry in index_of(run)}


def test_only_the_first_of_equal_conversations_is_written(sqlite_store):
    store = sqlite_store
    store.add("first", chat("Hi", says("", None, call(1, "find", a=1, b=2))))
    store.add("respelled", chat("Hi", says("\n", None, call(2, "find", b=2, a=1))))
    store.add("other arguments", chat("Hi", says("", None, call(1, "find", a=2, b=2))))
    store.add("other reasoning", chat("Hi", says("", "Hm", call(1, "find", a=1, b=2))))
    store.add("other question", chat("Ho", says("", None, call(1, "find", a=1, b=2))))

    run = store.export("--dedupe")

    assert names(run) == ["first", "other arguments", "other reasoning", "other question"]
    assert manifest_of(run)["left_out"] == {"duplicate": 1}
    assert len(rows_of(store.export())) == 5


@pytest.mark.parametrize("field", REASONING_FIELDS)
def test_other_reasoning_is_no_repeat_under_any_name(sqlite_store, field):
    for thought in ("Hm", "So"):
        sqlite_store.add(thought, chat("Hi", says("Ho") | {field: thought}))

    assert names(sqlite_store.export("--dedupe")) == ["Hm", "So"]


def test_text_before_a_closing_tag_counts_beside_equal_reasoning(sqlite_store):
    for name in "AB":
        sqlite_store.add(name, chat("Hi", says(f"Use {name}, then </think> ends it.", "Hm")))

    assert names(sqlite_store.export("--dedupe")) == ["A", "B"]


@pytest.mark.parametrize(
    "spell",
    [lambda t: {"refusal": t}, lambda t: {"function_call": {"name": t}}, lambda t: {"name": t}],
)
def test_another_refusal_function_call_or_speaker_is_no_repeat(sqlite_store, spell):
    for name in "AB":
        sqlite_store.add(name, chat("Hi", says("") | spell(name)))

    assert names(sqlite_store.export("--dedupe")) == ["A", "B"]


def test_a_trajectory_without_rows_stands_for_no_other(sqlite_store):
    sqlite_store.add("long", draw([1] * 50, [2], request={"messages": [user("Hi")]}))
    sqlite_store.add("short", draw(*A, request={"messages": [user("Hi")]}))

    assert names(sqlite_store.export("--dedupe", "--max-tokens=20")) == ["short"]


def test_conversations_that_differ_only_in_redacted_values_are_one(sqlite_store):
    for name in "abcdef":
        sqlite_store.add(name, chat(f"I am {name}@mail.example"))
    options = ["--format=openai", "--sensitive=redact"]

    assert names(sqlite_store.export(*options, "--dedupe")) == ["a"]
    assert len(set(splits(sqlite_store.export(*options, HALF)).values())) == 1
    assert len(set(splits(sqlite_store.export("--format=openai", HALF)).values())) == 2


def test_a_cursor_knows_a_conversation_on_later_nights_also_after_pruning(store):
    store.add("first", chat("Hi"))
    store.export(*NIGHTLY)
    store.add("first", reward=1)
    assert names(store.export(*NIGHTLY)) == ["first"]
    with store.database.writing() as write:
        write.connection.execute(trajectories.update().values(updated_at=1))
    assert "Deleted 1 trajectory " in store.command("prune", "--older-than=30d")
    store.add("again", chat("Hi"))
    store.add("new", chat("Ho"))

    assert names(store.export(*NIGHTLY)) == ["new"]
    assert names(store.export("--cursor=other", "--dedupe")) == ["again", "new"]


@pytest.mark.parametrize("how", ["deleted", "filtered"])
def test_a_repeat_takes_the_place_of_a_withdrawn_trajectory(store, how):
    for name in ("first", "second", "third"):
        store.add(name, chat("Hi"), reward=1)
    store.export(*NIGHTLY, "--min-reward=1")
    if how == "deleted":
        with store.database.writing() as write:
            delete_trajectories(write, ["first"])
    else:
        store.add("first", reward=0)

    run = store.export(*NIGHTLY, "--min-reward=1")

    assert manifest_of(run)["withdrawn"] == {how: 1}
    assert [row["trajectory_id"] for row in latest(store.out)] == ["second"]


def test_a_repeat_takes_the_place_of_a_trajectory_that_has_lost_its_rows(store):
    options = (*NIGHTLY, "--max-tokens=8")
    for name in ("first", "second"):
        store.add(name, chat("Hi"))
    store.export(*options)
    store.add("first", draw(*B, request={"messages": [user("Hi"), says("Yes."), user("More")]}))
    store.add("third", chat("Hi"))

    assert manifest_of(store.export(*options))["left_out"] == {"too_long": 1, "duplicate": 1}
    assert names(store.export(*options)) == ["second"]
    assert store.export(*options) is None


def test_a_trajectory_that_is_deleted_during_its_run_stands_for_no_other(store, monkeypatch):
    def writing_then_deleting(*arguments, write_shards=files.write_shards):
        written = write_shards(*arguments)
        with store.database.writing() as write:
            delete_trajectories(write, ["first"])
        return written

    for name in ("first", "second"):
        store.add(name, chat("Hi"))
    with monkeypatch.context() as patch:
        patch.setattr(files, "write_shards", writing_then_deleting)
        assert manifest_of(store.export(*NIGHTLY))["withdrawn"] == {"deleted": 1}

    store.export(*NIGHTLY)

    assert [row["trajectory_id"] for row in latest(store.out)] == ["second"]


def test_a_former_repeat_is_not_written_again_when_its_first_goes(sqlite_store):
    store = sqlite_store
    for name in ("first", "second"):
        store.add(name, chat("Hi"))
    store.export(*NIGHTLY)
    store.add("second", draw(*B, request={"messages": [user("Hi"), says("Yes."), user("More")]}))
    assert names(store.export(*NIGHTLY)) == ["second"]
    with store.database.writing() as write:
        delete_trajectories(write, ["first"])

    assert names(store.export(*NIGHTLY)) == []


@pytest.mark.parametrize("is_published", [False, True])
def test_a_run_that_dies_remembers_its_conversations_only_if_it_was_published(
    store, monkeypatch, is_published
):
    def die(*_, **__):
        raise OSError("gone")

    store.add("first", chat("Hi"))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="gone"):
        patch.setattr(Cursor, "end_run", die)
        if not is_published:
            patch.setattr(files._LocalFolder, "publish", die)
        store.export(*NIGHTLY)
    if not is_published:
        with store.database.writing() as write:
            delete_trajectories(write, ["first"])
    store.add("second", chat("Hi"))

    store.export(*NIGHTLY)

    assert [r["trajectory_id"] for r in latest(store.out)] == [
        "first" if is_published else "second"
    ]


@pytest.mark.long
def test_a_kill_at_any_step_of_the_cursor_neither_repeats_nor_loses_a_conversation(sqlite_store):
    store = sqlite_store
    for lines in itertools.count(step=3):
        out, run = store.out / str(lines), f"--run={lines}"
        arguments = ["export", out, f"--cursor={lines}", "--dedupe", HALF, run]
        store.add(f"a{lines}", chat("Hi"), run=str(lines))
        started = killing.start(
            [*arguments, *store.options], lines=lines, of="capture_store/export_cursors.py"
        )
        if not killing.was_killed(started):
            break
        store.add(f"b{lines}", chat("Hi"), run=str(lines))

        store.command(*arguments)

        assert [name for run in out.iterdir() for name in names(run)] == [f"a{lines}"]
    assert lines > 100


def test_the_split_is_by_a_hash_of_the_prompt_and_has_files_of_its_own(sqlite_store):
    store = sqlite_store
    for number in range(100):
        store.add(f"t{number}", chat(f"Question {number}"))
    store.add("again", chat("Question  7\n", says("No."), [system("It is noon.")]), run="late")

    run, larger = store.export("--eval-fraction=0.2"), store.export(HALF)

    held_out = {name for name, split in splits(run).items() if split == "eval"}
    assert 10 <= len(held_out) <= 30
    assert manifest_of(run)["splits"] == {"train": 101 - len(held_out), "eval": len(held_out)}
    assert [s["name"] for s in manifest_of(run)["shards"]] == [
        "train-00000.parquet",
        "eval-00000.parquet",
    ]
    assert set(names(run)[-len(held_out) :]) == held_out
    assert held_out < {name for name, split in splits(larger).items() if split == "eval"}
    assert splits(store.export(HALF, "--run=late")) == {"again": splits(larger)["t7"]}


def question_in(store, split):
    """Find out by a cursor of its own where some questions fall."""
    for number in range(8):
        store.add(f"probe {number}", chat(f"Question {number}"), run="probe")
    found = splits(store.export(HALF, "--run=probe"))
    return [f"Question {name[-1]}" for name, own in found.items() if own == split]


def test_groups_and_prompts_stay_together_over_any_number_of_steps(sqlite_store):
    store = sqlite_store
    (t1, t2, *_), (e1, e2, *_) = question_in(store, "train"), question_in(store, "eval")
    # The last two tie together what the first ones would have parted.
    members = [("a", e1), ("b", t1), ("c", t2), ("c", e2), ("a", t1), ("b", e2)]
    for number, (group, question) in enumerate(members):
        store.add(f"t{number}", chat(question), group=group, run="r")

    run = store.export(HALF, "--run=r")

    assert manifest_of(run)["splits"] == {"train": 0, "eval": 6}


def test_a_cursor_never_moves_a_prompt_or_a_group_and_leaves_out_what_would_join_both(store):
    (t1, t2, *_), (e1, *_) = question_in(store, "train"), question_in(store, "eval")
    nightly = (HALF, "--run=r", "--cursor=nightly")
    store.add("held out", chat(e1), group="a", run="r")
    store.add("trained", chat(t1), group="b", run="r")
    assert splits(store.export(*nightly)) == {"trained": "train", "held out": "eval"}
    store.add("follows its group", chat(t2), group="a", run="r")
    assert splits(store.export(*nightly)) == {"follows its group": "eval"}
    store.add("follows its prompt", chat(t2), run="r")
    store.add("joins both", chat(t1), group="a", run="r")

    run = store.export(*nightly)

    assert splits(run) == {"follows its prompt": "eval", "joins both": None}
    assert names(run) == ["follows its prompt"]
    assert manifest_of(run)["left_out"] == {"split_conflict": 1}


def test_the_card_names_the_files_of_each_split_and_keeps_text_as_text(sqlite_store):
    model = "a\n---\n<b>```"
    for number in range(8):
        sqlite_store.add(f"t{number}", chat(f"Question {number}", model=model))

    for options, expected in [
        ([], {"train": "part"}),
        ([HALF], {"train": "train", "eval": "eval"}),
    ]:
        card = (sqlite_store.export(*options) / "README.md").read_text()

        _, header, body = card.split("---\n")
        (config,) = yaml.safe_load(header)["configs"]
        paths = {entry["split"]: entry["path"] for entry in config["data_files"]}
        assert paths == {split: [f"{stem}-00000.parquet"] for split, stem in expected.items()}
        assert f"\n        {json.dumps(model)}: 8" in body


@pytest.mark.parametrize("fraction", ["0", "1", "20", "nan"])
def test_a_fraction_lies_between_0_and_1(sqlite_store, fraction):
    with pytest.raises(CommandError, match="--eval-fraction"):
        sqlite_store.export(f"--eval-fraction={fraction}")


@pytest.mark.parametrize("between", ["\n", ""])
def test_a_prompt_is_in_one_split_whether_it_comes_in_parts_or_not(sqlite_store, between):
    for number in range(12):
        texts = "Read this.", f"What is {number}?"
        sqlite_store.add(f"parts{number}", chat([{"type": "text", "text": t} for t in texts]))
        sqlite_store.add(f"whole{number}", chat(between.join(texts)))

    found = splits(sqlite_store.export("--format=openai", HALF))

    assert [found[f"parts{n}"] for n in range(12)] == [found[f"whole{n}"] for n in range(12)]
    assert len(set(found.values())) == 2


def test_the_spelling_of_an_image_makes_no_other_conversation(sqlite_store):
    url = "https://example.com/a.png"
    parts = {
        "plain": {"image_url": {"url": url}},
        "string": {"image_url": url},
        "nulls": {"image_url": {"url": url, "detail": None}, "text": None},
        "low": {"image_url": {"url": url, "detail": "low"}},
        "reordered": {"image_url": {"detail": "low", "url": url}},
        "other": {"image_url": {"url": f"{url}?2"}},
        **{name: {"type": "image", "url": f"{url}?{name}"} for name in "xy"},
        **{name: {"type": "audio_url", "audio_url": name, "text": ""} for name in "vw"},
    }
    for name, part in parts.items():
        sqlite_store.add(name, chat([{"type": "image_url"} | part]))

    written = names(sqlite_store.export("--format=openai", "--dedupe"))

    assert set(written) == {"plain", "low", "other", *"vwxy"}
