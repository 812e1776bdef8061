from itertools import pairwise

import pyarrow.parquet as pq
import pytest

from tests.support.replies import whole
from tests.support.servers import run
from tests.support.token_engine import END, EXPERTS_PER_TOKEN, routing_of
from tests.support.toy import user

only_sglang = pytest.mark.parametrize("engine", ["sglang"], indirect=True)


def converse(engine, tape, name="one", turns=3, messages=None, **fields):
    messages = messages or [user("Hi")]
    for turn in range(turns):
        engine.say(f"Answer {turn}.", END)
        reply = tape.chat(messages, f"/t/{name}", **fields)
        messages += [whole(reply)["choices"][0]["message"], user("More")]
    return messages


@pytest.mark.parametrize("skips", [True, False])
def test_routed_experts_are_kept_for_new_tokens_only(engine, start_route, skips):
    engine.skips_routing = skips
    tape = start_route(routed_experts=EXPERTS_PER_TOKEN)

    converse(engine, tape)

    (record,) = tape.records("one")
    assert record["routed_experts"] == routing_of(record["token_ids"][:-1]).tolist()
    stored = [len(e["generations"][0]["routed_experts"]) for e in tape.exchanges("one")]
    assert sum(stored) == len(record["token_ids"]) - 1
    sent = engine.seen[-1].json
    start = sent.get("routed_experts_start_len") or sent["routed_experts_prompt_start"]
    assert start == sum(stored[:2])


@pytest.mark.parametrize("engine", ["sglang"], indirect=True)
def test_a_history_under_another_adapter_gets_all_its_routing(engine, start_route):
    tape = start_route(routed_experts=EXPERTS_PER_TOKEN)

    converse(engine, tape, "one", 1, converse(engine, tape), lora_path="other")

    _, second = tape.records("one")
    assert second["routed_experts"] == routing_of(second["token_ids"][:-1]).tolist()


def test_a_history_from_another_trajectory_gets_all_its_routing(engine, start_route):
    tape = start_route(routed_experts=EXPERTS_PER_TOKEN)

    converse(engine, tape, "fork", 1, converse(engine, tape))

    (record,) = tape.records("fork")
    assert record["routed_experts"] == routing_of(record["token_ids"][:-1]).tolist()


def test_a_branch_has_all_its_routing(engine, start_route):
    tape = start_route(routed_experts=EXPERTS_PER_TOKEN)

    converse(engine, tape, turns=1, messages=[*converse(engine, tape)[:2], user("Other")])

    records = tape.records("one")
    assert len(records) == 2
    for record in records:
        assert record["routed_experts"] == routing_of(record["token_ids"][:-1]).tolist()


@only_sglang
def test_sampling_masks_are_exported_beside_their_tokens(engine, start_route, stream, tmp_path):
    tape = start_route(sampling_masks=True)

    converse(engine, tape, stream=stream)

    (record,) = tape.records("one")
    pairs = list(zip(record["token_ids"], record["loss_mask"], strict=True))
    assert record["sampling_mask"] == [[token, 7] for token, loss in pairs if loss]
    start = record["loss_mask"].index(1)
    expected = [[token, 7] if loss else [token] for token, loss in pairs[start:]]
    (trl,), (slime,) = (tape.api("/records", format=f)["data"] for f in ("trl-grpo", "slime"))
    ids, offsets = slime["rollout_top_p_token_ids"], slime["rollout_top_p_token_offsets"]
    assert trl["sampling_mask"] == [ids[a:b] for a, b in pairwise(offsets)] == expected
    assert run("export", tmp_path / "out", "--data-dir", tmp_path / "data").returncode == 0
    (shard,) = (tmp_path / "out").rglob("part-*.parquet")
    assert pq.read_table(shard)["sampling_mask"].to_pylist() == [record["sampling_mask"]]


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_a_closed_route_costs_the_masks_and_not_the_call(engine, start_route):
    tape = start_route(sampling_masks=True)

    converse(engine, tape, turns=1)

    assert [seen.path for seen in engine.seen] == ["/inference/v1/generate", "/v1/completions"]
    assert tape.exchanges("one")[0]["notes"] == {"extras_refused": True}
    assert tape.records("one")[0]["sampling_mask"] is None


@only_sglang
def test_an_older_sglang_stream_shows_where_the_weights_changed(engine, tape):
    engine.version_at = lambda count: "1" if count <= 5 else "2"
    engine.say("a b c d e f g h", END)

    reply = tape.chat([user("Hi")], stream=True)

    assert tape.exchanges(reply)[0]["generations"][0]["weight_versions"] == [
        {"version": "1", "start": 0, "end": 5},
        {"version": "2", "start": 5, "end": 9},
    ]


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_refused_masks_cost_neither_the_history_nor_the_top_logprobs(engine, start_route):
    tape = start_route(sampling_masks=True, top_logprobs=2, preserve_history=True)

    converse(engine, tape)

    outcomes = [e["notes"]["preserve_history"]["outcome"] for e in tape.exchanges("one")]
    assert outcomes == ["as_sent", "preserved", "preserved"]
    assert engine.sampling["logprobs"] == 2


@only_sglang
def test_masks_that_are_passed_over_are_said_to_be_missing(engine, start_route, caplog):
    answer = engine.answer

    def as_a_router(seen, reply):
        seen.body = seen.body.replace(b"return_sampling_mask", b"unknown")
        answer(seen, reply)

    engine.answer = as_a_router
    tape = start_route(sampling_masks=True)

    converse(engine, tape)

    assert tape.exchanges("one")[0]["notes"] == {"extras_missing": ["sampling_mask_ids"]}
    assert caplog.text.count("was asked for sampling_mask_ids") == 1


def test_another_model_gets_all_its_routing(engine, start_route):
    tape = start_route(routed_experts=EXPERTS_PER_TOKEN)

    converse(engine, tape, turns=1, messages=converse(engine, tape), model="other")

    assert [bool(record["routed_experts"]) for record in tape.records("one")] == [True, True]


@only_sglang
@pytest.mark.parametrize("first", ["1", None])
def test_an_older_sglang_whole_reply_does_not_hide_its_first_weights(engine, tape, first):
    def update(_):
        tape.post("/api/v1/pause", json={"drain": False})
        tape.post("/api/v1/resume", json={"weight_version": first and "2"})
        return "2"

    tape.put("/api/v1/weight-version", json={"weight_version": first})
    engine.version_at = update

    reply = tape.chat([user("Hi")])

    assert tape.exchanges(reply)[0]["generations"][0]["weight_versions"] == [
        {"version": first, "start": 0, "end": None},
        {"version": "2", "start": None, "end": len(engine.ids)},
    ]
