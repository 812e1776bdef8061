"""Follows each guide with real processes, and checks what it promises. `guides.py` says how."""

import itertools
import json
import subprocess
from statistics import mean

import httpx
import pyarrow.parquet as pq
import pytest

import tokentape
from tests.docs.guides import FOLDER, blocks_in, following
from tests.support import toy, toy_tokenizer
from tests.support.lab import engine_url
from tests.support.postgres import free_port
from tests.support.servers import Tape
from tests.support.toy_engine import ids_of, sent_ids
from tests.support.upstream import Upstream


def fake_engine(tokenizer):
    """It says "OK.", but to every third second turn it repeats the first, so rewards differ."""
    second_turns = itertools.count()

    def answer(seen, reply):
        request = seen.json
        first, *later = request["messages"]
        text = first["content"] if later and next(second_turns) % 3 == 0 else "OK."
        ids = sent_ids(request) or toy_tokenizer.prompt_ids(request), ids_of(text, "<e>")
        whole = toy.completion(request, {"content": text}, ids=ids)
        reply.stream(toy.chunks(whole)) if request.get("stream") else reply.send(whole)

    return Upstream(answer=answer, base_model=str(tokenizer))


@pytest.fixture(params=["fake", pytest.param("vllm", marks=pytest.mark.live)])
def engine(request, tmp_path):
    if request.param == "vllm":
        yield engine_url("vllm")
        return
    with fake_engine(toy_tokenizer.save(tmp_path / "tokenizer")) as fake:
        yield fake.url


@pytest.fixture
def card(engine):
    return httpx.get(f"{engine}/v1/models", trust_env=False).json()["data"][0]


@pytest.fixture
def follow(card, tmp_path):
    def run(name, addresses, **variables):
        page = (FOLDER / name).read_text().replace('"policy"', json.dumps(card["id"]))
        return following(page, tmp_path, addresses, **variables)

    return run


@pytest.fixture
def follow_on_one_server(follow, engine):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    addresses = {"http://localhost:8000": engine, "http://localhost:8400": url}
    return url, lambda name: follow(name, addresses, TOKENTAPE_PORT=str(port))


def test_training_online(follow_on_one_server, card, tmp_path):
    url, follow = follow_on_one_server
    with follow("train-online.md"), Tape(url) as tape:
        rows = json.loads((tmp_path / "step-0.json").read_text())["data"]

        assert sorted(row["group"] for row in rows) == ["apple-0"] * 4 + ["river-0"] * 4
        assert card["id"] != "policy" or any(row["advantage"] for row in rows)
        for row in rows:
            rewards = [other["reward"] for other in rows if other["group"] == row["group"]]
            calls = [call["generations"][0] for call in tape.exchanges(row["trajectory_id"])]
            tokens = zip(row["completion_ids"], row["logprobs"], row["env_mask"], strict=True)
            trained = [(token, logprob) for token, logprob, mask in tokens if mask]
            assert len(calls) == 2
            assert trained == [
                pair
                for call in calls
                for pair in zip(call["token_ids"], call["logprobs"], strict=True)
            ]
            assert row["advantage"] == pytest.approx(row["reward"] - mean(rewards))
            assert row["sampling"][0]["temperature"] == 1
        assert tape.api("/control")["weight_version"] == "step-2"
        assert tape.get("/ui/").status_code == 200


def test_building_a_nightly_data_set(follow_on_one_server, card, tmp_path):
    url, follow = follow_on_one_server
    name = "nightly-data-set.md"
    with follow(name) as variables, Tape(url) as tape:
        assert len(tape.trajectories(q="ada@example.com")) == 1
        line = dict(blocks_in((FOLDER / name).read_text()))["crontab"]
        job = line.split(maxsplit=5)[5].replace("/srv/tokentape", str(tmp_path))
        subprocess.run(["sh", "-c", job], env=variables, check=True)

    tokenizer = tokentape.get_tokenizer(card["root"])
    first, second = (
        sorted(
            tokenizer.decode(ids)
            for file in night.glob("*.parquet")
            for ids in pq.read_table(file)["input_ids"].to_pylist()
        )
        for night in sorted((tmp_path / "data-set").iterdir())
    )
    assert ["I am [EMAIL_1]." in text for text in first] == [True, False]
    assert ["France" in text for text in first] == [False, True]
    assert ["Spain" in text for text in second] == [True]
    assert "ada@" not in "".join(first)


def test_deploying_for_a_cluster(follow, engine, postgres, tmp_path):
    first, second = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    engines = [engine, engine.replace("127.0.0.1", "localhost")]  # One engine plays both.
    addresses = {
        "postgresql://tokentape:PASSWORD@db/tokentape": postgres.new_database(),
        "http://gpu-1:8000": engines[0],
        "http://gpu-2:8000": engines[1],
        "http://localhost:8401": first,
        "http://localhost:8402": second,
    }
    with follow("deploy-cluster.md", addresses) as variables, Tape(second) as tape:
        assert tape.chat([toy.user("Go")]).status_code == 401
        tape.headers["authorization"] = f"Bearer {variables['TOKENTAPE_API_KEY']}"
        assert tape.get("/api/v1/trajectories").status_code == 401
        tape.headers["authorization"] = f"Bearer {variables['TOKENTAPE_ADMIN_KEY']}"

        assert sorted(one["url"] for one in tape.api("/upstreams")["data"]) == engines
        assert [(one["id"], one["reward"]) for one in tape.trajectories()] == [("check-1", 1)]
        calls = [call["generations"][0] for call in tape.exchanges("check-1")]
        records = json.loads((tmp_path / "records.json").read_text())["data"]
        trained = [
            token
            for record in records
            for token in itertools.compress(record["token_ids"], record["loss_mask"])
        ]
        assert trained == calls[0]["token_ids"] + calls[1]["token_ids"]


def test_every_guide_has_a_test_above():
    names = {"train-online.md", "nightly-data-set.md", "deploy-cluster.md"}

    assert {page.name for page in FOLDER.iterdir()} == names


@pytest.mark.parametrize(
    ("page", "error"),
    [
        ("```sh\nfalse\necho a\n```", AssertionError),
        ("```sh\necho a\n```\n```text\nb\n```", AssertionError),
        ("```python\nprint('never run')\n```", AssertionError),
        ("```sh\necho http://localhost:8400\n```", KeyError),
    ],
    ids=["a failing command", "other output", "an untested block", "an unknown address"],
)
def test_a_wrong_guide_fails(page, error, tmp_path):
    with pytest.raises(error), following(page, tmp_path, {}):
        pass
