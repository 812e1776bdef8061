"""Batches of complete groups."""

import asyncio
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import tokentape
from tests.support import toy
from tests.support.servers import run
from tests.support.toy import user
from tokentape.api import batches as routes
from tokentape.formats import arrow
from tokentape.formats.registry import Format
from tokentape.model import jsonio


class Trainer(tokentape.Client):
    def __init__(self, tape):
        super().__init__(tape.url)
        self.tape = tape

    def say(self, group, number, text="Hi", run="r"):
        return self.tape.chat([user(text)], f"/r/{run}/g/{group}/t/{group}{number}")

    def fill(self, group, rewards=(0, 1), run="r"):
        self.update_group(group, run=run, size=len(rewards))
        for number, reward in enumerate(rewards):
            self.say(group, number, run=run)
            self.update(f"{group}{number}", in_run=run, reward=reward, finished=True)

    def take(self, name, groups=1, **options):
        return self.batch(name, groups=groups, **{"run": "r", "format": "verl"} | options)


@pytest.fixture
def trainer(tape):
    with Trainer(tape) as trainer:
        yield trainer


@pytest.fixture
def on_each_db(tape_on_each_db):
    with Trainer(tape_on_each_db) as trainer:
        yield trainer


def names(batch):
    return [group["id"] for group in batch.groups]


def as_json(rows):
    return [json.loads(jsonio.dumps_strict(row)) for row in rows]


def test_a_batch_takes_the_oldest_complete_groups_or_none(on_each_db):
    trainer = on_each_db
    for group in "ba":
        trainer.fill(group)
    trainer.fill("elsewhere", run="s")
    trainer.update_group("open", run="r", size=2)
    trainer.update_group("nobody came", run="r", deadline=0)
    trainer.say("unsized", 0)

    with pytest.raises(tokentape.TooFewGroupsError, match="has 2 of the 3 groups") as refusal:
        trainer.take("1", 3)

    assert refusal.value.skipped == {"incomplete": 1, "empty": 1, "without_size": 1}
    assert [names(trainer.take(name)) for name in "121"] == [["b"], ["a"], ["b"]]
    assert [batch["name"] for batch in trainer.batches(run="r")] == ["1", "2"]
    assert trainer.tape.api("/groups/a")["batch"] == "2"


def test_rows_lie_by_group_and_only_members_that_count_make_the_baseline(trainer):
    for group in "ab":
        trainer.update_group(group, run="r", size=2)
    for number, reward in enumerate((1, 3, 100)):
        for group in "ab":
            trainer.say(group, number)
            if number == 0:
                trainer.say(group, number, "A second conversation")
            trainer.update(f"{group}{number}", reward=reward, finished=True)

    rows = trainer.take("1", 2).rows

    assert [(row["trajectory_id"], row["advantage"], row["record_count"]) for row in rows] == [
        (f"{group}{number}", advantage, count)
        for group in "ab"
        for number, advantage, count in ((0, -1, 2), (0, -1, 2), (1, 1, 1))
    ]


@pytest.mark.parametrize("format", ["records", "verl", "exchanges"])
def test_a_name_gives_the_same_rows_whatever_happens_later(on_each_db, format):
    trainer = on_each_db
    trainer.fill("a", (0, 1, 2))
    first = as_json(trainer.take("1", format=format).rows)

    trainer.update("a0", reward=9, metadata={"late": True}, group="moved")
    trainer.update_exchange(next(iter(trainer.exchanges("a0"))).id, reward=5)
    trainer.say("a", 1, "A late call")
    trainer.restart("a2")

    assert len(first) == 3
    assert as_json(trainer.take("1", format=format).rows) == first
    assert as_json(trainer.batch("1", format=format).rows) == first


def test_a_deleted_member_is_left_out_with_that_reason(trainer):
    trainer.fill("a")
    trainer.take("1")
    trainer.delete("a0")
    batch = trainer.take("1")
    assert ([row["advantage"] for row in batch.rows], batch.left_out) == ([0.5], {"deleted": 1})


def test_deleting_a_batch_frees_its_groups(on_each_db):
    trainer = on_each_db
    trainer.fill("a")
    trainer.take("1")
    cursor = trainer.tape.api("/batches/1/rows", limit=1)["next_cursor"]

    trainer.delete_batch("1")

    for gone in (trainer.batch, trainer.delete_batch):
        with pytest.raises(tokentape.NotFoundError):
            gone("1")
    assert names(trainer.take("1")) == ["a"]
    assert "taken anew" in trainer.tape.get(f"/api/v1/batches/1/rows?cursor={cursor}").text


@pytest.mark.parametrize("other", [{"run": "s"}, {"groups": 2}])
def test_a_name_is_not_given_to_another_order(trainer, other):
    trainer.fill("a")
    trainer.take("1")
    with pytest.raises(tokentape.ApiError, match="has 1 group of the run 'r'"):
        trainer.take("1", **other)


def test_a_batch_waits_for_its_groups(trainer):
    async def take():
        async with tokentape.AsyncClient(trainer.url) as client:
            return await client.batch("1", run="r", groups=2, wait=120)

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(asyncio.run, take())
        trainer.fill("a")
        assert not waiting.done()
        trainer.fill("b")
    assert names(waiting.result()) == ["a", "b"]


def test_groups_with_equal_rewards_can_be_skipped_and_stay_free(trainer):
    trainer.fill("equal", (1, 1))
    trainer.fill("mixed")
    batch = trainer.take("1", skip_equal_rewards=True)
    assert (names(batch), batch.skipped) == (["mixed"], {"equal_rewards": 1})
    assert names(trainer.take("2")) == ["equal"]


def test_staleness_counts_versions_from_the_oldest_token(on_each_db):
    trainer = on_each_db
    trainer.fill("unnamed")
    with pytest.raises(tokentape.ApiError, match="none is set"):
        trainer.take("1", max_staleness=1)
    trainer.set_weight_version("step-100")
    trainer.say("began early", 0, "A first turn")
    for version in ("step-200", "step-300"):
        trainer.resume(version)
        trainer.fill(version)
    trainer.fill("began early")

    batch = trainer.take("1", 2, max_staleness=1)

    assert {g["id"]: g["staleness"] for g in batch.groups} == {"step-200": 1, "step-300": 0}
    assert batch.skipped == {"too_stale": 1, "unknown_version": 1}
    assert trainer.tape.api("/batches/1")["skipped"] == batch.skipped

    trainer.delete_batch("1")
    trainer.resume("step-200")  # A return to a checkpoint.
    again = trainer.take("1", 3, max_staleness=1)
    assert [group["staleness"] for group in again.groups] == [0, 1, 1]


def test_an_earlier_run_with_the_same_versions_does_not_count(trainer):
    for version in "012340":
        trainer.set_weight_version(version)
    trainer.fill("g")
    trainer.set_weight_version(1)
    assert trainer.take("1").groups[0]["staleness"] == 1


def test_versions_that_only_the_engine_named_count_as_numbers(upstream, trainer):
    later = {"version": None, "start": 3, "end": 4}
    spans = {"metadata": {"weight_versions": [{"version": "4", "start": 0, "end": 3}, later]}}
    upstream.answer = lambda seen, reply: reply.send(
        toy.completion(seen.json, {"content": "OK."}) | spans
    )
    trainer.fill("g")
    trainer.set_weight_version(7)
    assert trainer.take("1").groups[0]["staleness"] == 3


@pytest.mark.parametrize("format", sorted(set(Format) - {Format.DPO}))
def test_the_client_and_pages_of_json_give_the_same_rows(trainer, format):
    response_id = trainer.say("a", 0, "Another conversation").json()["id"]
    trainer.update_exchange(response_id, reward=0.5, metadata={"judge": ["é", None]})
    trainer.update("a0", metadata={"big": 2**70}, metrics={"ok": True})
    trainer.fill("a")

    rows = trainer.take("1", format=format).rows

    paged, page = [], {"next_cursor": "", "has_more": True}
    while page["has_more"]:
        page = trainer.tape.api(
            "/batches/1/rows", format=format, limit=1, cursor=page["next_cursor"]
        )
        paged += page["data"]
    assert len(rows) >= 2
    for name in {"token_ids", "input_ids", "prompt_ids", "tokens"} & rows[0].keys():
        assert rows[0][name].dtype == np.int32
    assert as_json(rows) == paged == list(trainer.tape.api("/records", format=format)["data"])


def test_arrow_gives_tables_as_arrays_that_can_be_written():
    columns = {"ids": ["int32"], "experts": [[["int32"]]], "sampling_mask": [["int32"]]}
    experts = np.arange(24, dtype=np.int16).reshape(4, 3, 2)
    rows = [
        {"ids": np.arange(3, dtype=np.int32), "experts": experts, "sampling_mask": [[1], [2, 3]]},
        {"ids": np.arange(0, dtype=np.int32), "experts": None, "sampling_mask": None},
    ]

    page = arrow.read_page(bytes(arrow.write_page(columns, rows, {"has_more": False})))

    assert (as_json(page["data"]), page["has_more"]) == (as_json(rows), False)
    first = page["data"][0]
    assert (first["ids"].dtype, first["ids"].flags.writeable) == (np.int32, True)
    assert first["experts"].shape == experts.shape


def test_pruning_takes_batches_and_settings_along(trainer, tmp_path):
    trainer.fill("a")
    trainer.take("1")
    assert run("prune", "--older-than=0s", f"--data-dir={tmp_path / 'data'}").returncode == 0
    assert list(trainer.batches()) == []
    assert trainer.tape.get("/api/v1/groups/a").status_code == 404


@pytest.mark.parametrize(
    "body", [{}, {"groups": 0}, {"groups": 1, "wait": -1}, {"groups": 1, "staleness": 1}]
)
def test_a_bad_order_is_refused(tape, body):
    assert tape.put("/api/v1/batches/1", json=body).status_code == 400


def test_a_trainer_that_has_left_takes_nothing(trainer, monkeypatch):
    gave_up, too_few = threading.Event(), routes._too_few
    monkeypatch.setattr(routes, "_too_few", lambda *given: gave_up.set() or too_few(*given))
    with pytest.raises(httpx.ReadTimeout):
        trainer.tape.put("/api/v1/batches/1", json={"groups": 1, "wait": 600}, timeout=0.3)
    assert gave_up.wait(60)


def test_a_group_without_a_record_fills_no_batch(on_each_db):
    trainer = on_each_db
    trainer.update_group("outage", run="r", size=1)
    trainer.update("no calls", run="r", group="outage", reward=0, finished=True)
    with pytest.raises(tokentape.TooFewGroupsError, match=r"has 0 of the 2 .* 1 no_records"):
        trainer.take("1", 2)
    trainer.fill("good")
    assert names(trainer.take("1")) == ["good"]


def test_a_rollout_is_taken_once_though_it_is_moved_and_latecomers_are_counted(on_each_db):
    trainer = on_each_db
    trainer.fill("a")
    trainer.take("1")
    trainer.update_group("b", run="r", size=1)
    trainer.update("a0", group="b")
    trainer.say("a", 2)
    with pytest.raises(tokentape.TooFewGroupsError) as refusal:
        trainer.take("2")
    assert refusal.value.skipped == {"incomplete": 1, "already_taken": 1}


def test_rewards_too_far_apart_for_a_float_give_rows_without_an_advantage(trainer):
    trainer.fill("g", rewards=(sys.float_info.max, -sys.float_info.max))

    for rows in (trainer.take("b").rows, trainer.rows(format="verl", run="r")):
        assert [row["advantage"] for row in rows] == [None, None]
