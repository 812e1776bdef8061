import base64
import io
import json

import duckdb
import numpy as np
import pytest

from tests.support import toy
from tests.support.draws import A, B, draw
from tests.support.exports import manifest_of, rows_of
from tests.support.toy import user
from tokentape.formats.registry import Format
from tokentape.model import jsonio

TABLES = [format for format in Format if format.shape.columns]


def as_json(row):
    """Undo what Parquet does differently: NaN for null, and free-form values as JSON text."""
    row = json.loads(jsonio.dumps_strict(row))
    for generation in row.get("generations", ()):
        for name in ("sampling", "weight_versions", "metadata"):
            generation[name] = json.loads(generation[name] or "null")
    for name in ("trajectory_metrics", "trajectory_metadata"):
        row[name] = json.loads(row[name])
    if "sampling" in row:
        row["sampling"] = list(map(json.loads, row["sampling"]))
    return row


def test_parquet_jsonl_duckdb_and_rest_give_the_same_rows(store, tape_on_each_db):
    sampling = {"sampling": {"temperature": 0.5, "stop": ["\n"]}}
    store.add("a", draw(*A, **sampling), draw(B[0], B[1], [23, 2]), group="g", reward=1.0)
    store.add("b", draw(*A), group="g", reward=0.0)

    for format in sorted(set(Format) - {Format.DPO}):
        lines = rows_of(store.export(f"--format={format}", "--file-type=jsonl"))

        assert len(lines) >= 2
        assert tape_on_each_db.api("/records", format=format)["data"] == lines
        if format in TABLES:
            folder = store.export(f"--format={format}")
            assert list(map(as_json, rows_of(folder))) == lines
            table = duckdb.read_parquet(f"{folder}/*.parquet")
            read = [dict(zip(table.columns, row, strict=True)) for row in table.fetchall()]
            assert list(map(as_json, read)) == lines


def test_rest_pages_through_the_rows_of_one_trajectory(sqlite_store, tape):
    sqlite_store.add("a", draw(A[0], [20, 2], [21, 2], [22, 2], [23] * 9))
    asked = {"format": "verl", "limit": 2, "max_tokens": 5}

    first = tape.api("/records", **asked)
    second = tape.api("/records", cursor=first["next_cursor"], **asked)

    assert [row["response_ids"][0] for row in first["data"] + second["data"]] == [20, 21, 22]
    assert (first["left_out"], second["left_out"]) == ({}, {"too_long": 1})
    assert (first["has_more"], second["has_more"]) == (True, False)


@pytest.mark.parametrize("file_type", ["parquet", "jsonl"])
def test_the_manifest_describes_the_shards_and_what_was_left_out(sqlite_store, file_type):
    for number in range(12):
        sqlite_store.add(f"t{number}", draw(*A), run="r", metadata={"k": "v"})
    sqlite_store.add("long", draw(*A), draw(*B), run="r", metadata={"k": "v"})
    sqlite_store.add("empty", run="r", metadata={"k": "v"})
    sqlite_store.add("other", draw(*A))
    options = ["--run=r", "--metadata=k=v", "--max-tokens=6", "--shard-mb=0.002"]

    folder = sqlite_store.export(f"--file-type={file_type}", *options)

    manifest = manifest_of(folder)
    assert [row["trajectory_id"] for row in rows_of(folder)] == [f"t{n}" for n in range(12)]
    assert len(manifest["shards"]) > 1
    assert (manifest["schema_version"], manifest["format"]) == (1, "records")
    assert manifest["filters"] == {"run": "r", "metadata": ["k=v"]}
    assert manifest["counts"] == {"rows": 12, "trajectories": 14, "waiting": 0}
    assert manifest["left_out"] == {"too_long": 1, "no_records": 1}


def test_text_that_is_no_unicode_does_not_stop_an_export(sqlite_store):
    request = {"messages": [user("half \ud83d and \0")]}
    sqlite_store.add("a", draw(*A, model="m\ud83d", request=request))

    (record,) = rows_of(sqlite_store.export())
    (chat,) = rows_of(sqlite_store.export("--format=openai"))

    assert record["model"] == "m\\ud83d"
    assert chat["messages"][0] == request["messages"][0]


def test_what_online_rl_captures_reaches_the_files(sqlite_store, upstream, start_tape):
    def routing(ids):
        return [[[token, layer] for layer in range(3)] for token in ids[:-1]]

    def answer(seen, reply):
        whole = toy.completion(seen.json, {"content": "OK."})
        (choice,) = whole["choices"]
        for token, entry in zip(choice["token_ids"], choice["logprobs"]["content"], strict=True):
            tops = [{"token": f"token_id:{token + n}", "logprob": -1.0 - n} for n in range(2)]
            entry |= {"token": f"token_id:{token}", "top_logprobs": tops}
        np.save(file := io.BytesIO(), routing(whole["prompt_token_ids"] + choice["token_ids"]))
        choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
        reply.send(whole)

    upstream.answer = answer
    switches = {"top_logprobs": 2, "routed_experts": 2, "logprobs_mode": "processed"}
    tape = start_tape(upstream=upstream.url, pin=["temperature=0.5"], **switches)
    messages = []
    for version in ("1", "2"):
        tape.put("/api/v1/weight-version", json={"weight_version": version})
        messages.append(user("Go"))
        messages.append(tape.chat(messages, "/g/g/t/a").json()["choices"][0]["message"])
    tape.label("a", reward=1)

    rows = {f: as_json(*rows_of(sqlite_store.export(f"--format={f}"))) for f in TABLES}

    ids = rows["records"]["token_ids"]
    sampled = [token for token, bit in zip(ids, rows["records"]["loss_mask"], strict=True) if bit]
    for format, row in rows.items():
        assert row["top_token_ids"] == [[token, token + 1] for token in sampled]
        assert row["top_logprobs"] == [[-1, -2]] * 8
        if Format(format).is_rl:
            assert (row["weight_versions"], row["logprobs_mode"]) == (["1", "2"], "processed")
            assert row["sampling"] == [{"temperature": 0.5}]
    assert [
        (g["weight_versions"][0]["version"], g["sampling"], g["logprobs_mode"])
        for g in rows["records"]["generations"]
    ] == [(version, {"temperature": 0.5}, "processed") for version in "12"]
    assert rows["records"]["routed_experts"] == rows["verl"]["routed_experts"] == routing(ids)
    assert rows["slime"]["rollout_routed_experts"] == routing(ids)
