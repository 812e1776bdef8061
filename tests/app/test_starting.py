"""What `tokentape serve` says when it starts."""

import json
import logging
from contextlib import contextmanager

import pytest

from tests.support.postgres import free_port
from tests.support.servers import as_process, wait_until
from tests.support.upstream import Upstream
from tokentape.cli.serve import _tell_addresses


@contextmanager
def started(tmp_path, url, *options, until="The upstream"):
    """Give the server once it has said `until`. Its `said()` has the lines so far."""
    log = tmp_path / "log"
    options = [f"--upstream={url}", f"--data-dir={tmp_path / 'data'}", "--no-worker", *options]
    with as_process(log, "--log-format=json", *options) as tape:
        tape.said = lambda level=None: [
            line["message"]
            for line in map(json.loads, log.read_text().split("\n")[:-1])
            if level in (None, line["level"])
        ]
        wait_until(lambda: until in log.read_text())
        yield tape


def test_it_gives_its_addresses_its_data_and_the_engine_without_sampling(upstream, tmp_path):
    upstream.routes["/version"] = {"version": "0.35.0"}
    upstream.base_model, upstream.adapters = "org/base", [{"id": "a\nb", "parent": "policy"}]

    with started(tmp_path, upstream.url) as tape:
        pass

    assert tape.said() == [
        f"Tokentape is listening on {tape.url}. For agents: OPENAI_BASE_URL={tape.url}/v1",
        f"The viewer is at {tape.url}/ui/",
        f"The data folder is {tmp_path / 'data'}",
        f"The upstream {upstream.url} is vLLM 0.35.0. It serves 'policy', 'a\\nb' with the "
        "tokenizer org/base.",
    ]
    assert upstream.seen == []


def test_workers_say_each_thing_once_and_no_password(upstream, tmp_path):
    away = f"127.0.0.1:{free_port()}"
    options = [f"--upstream=http://me:secret@{away}", f"--db=postgresql://me:secret@{away}/x"]
    upstream.base_model = "org/base"

    with started(tmp_path, upstream.url, "--workers=2", "--native", *options) as tape:
        # Each worker lists the models once. Its health checks begin when it has announced them.
        wait_until(lambda: upstream.models_asked >= 2)
        upstream.health = 500
        wait_until(lambda: tape.said().count(f"The upstream {upstream.url} is down.") == 2)

    said = "\n".join(tape.said())
    once = ("The viewer", "is vLLM", f"{away} does not answer", "With --native", "wait in the jou")
    assert [said.count(part) for part in once] == [1] * len(once)
    assert f"the database is postgresql+psycopg://me:***@{away}/x" in said
    assert "secret" not in said
    assert f"{away} is down" not in said


def test_an_engine_that_starts_later_is_warned_of_and_then_announced_without_a_call(tmp_path):
    port = free_port()

    with started(tmp_path, f"http://127.0.0.1:{port}", until="does not answer") as tape:
        with Upstream(port=port, base_model="org/base"):
            wait_until(lambda: "is vLLM. It serves 'policy'" in tape.said()[-1])

        assert len(tape.said("warning")) == 1


def test_the_server_does_not_wait_for_an_upstream(upstream, tmp_path):
    upstream.models_ready.clear()

    with started(tmp_path, upstream.url, until="The data folder") as tape:
        assert tape.get("/ui/").status_code == 200
        assert "The upstream" not in "".join(tape.said())


def sglang(**info):
    return {"owner": "sglang", "server_info": info}


@pytest.mark.parametrize(
    ("engine", "options", "warning"),
    [
        ({"owner": "local"}, [], "is neither vLLM nor SGLang"),
        ({"models_status": 401}, [], "wants a key: it answered HTTP 401"),
        ({"routes": {"/version": {"version": "0.9.2"}}}, [], "too old to give token ids on Chat"),
        (sglang(version="0.5.12"), [], "token ids on Chat. Pass --token-route."),
        (sglang(version="0.5.15.post1"), [], "token ids in Chat streams. Pass --token-route."),
        (sglang(router_manager=True), [], "is a router that drops token ids"),
        (sglang(version="0.5.12"), ["--token-route"], None),
        (sglang(version="1.0.1"), [], None),
        ({"base_model": None}, [], "is not known. Pass --tokenizer"),
        ({"base_model": "/no/such/folder"}, [], "is not on this machine. Pass --tokenizer"),
        ({"base_model": "/no/such/folder"}, ["--tokenizer=policy=org/own"], None),
    ],
)
def test_it_warns_at_once_of_what_keeps_calls_from_training(
    upstream, tmp_path, engine, options, warning
):
    vars(upstream).update({"base_model": "org/base"} | engine)

    with started(tmp_path, upstream.url, *options) as tape:
        pass

    assert [warning in line for line in tape.said("warning")] == [True] * bool(warning)
    assert upstream.seen == []


@pytest.mark.parametrize(("host", "usable"), [("0.0.0.0", "127.0.0.1"), ("::", "[::1]")])
def test_on_every_address_the_urls_can_be_connected_to(caplog, monkeypatch, host, usable):
    monkeypatch.setattr("socket.gethostname", lambda: "gpu-1")
    caplog.set_level(logging.INFO, "tokentape")

    _tell_addresses(host, 8400)

    endings = [line.replace("=", " ").split()[-1] for line in caplog.messages]
    assert endings == [
        f"http://{usable}:8400/v1",
        f"http://{usable}:8400/ui/",
        "http://gpu-1:8400/v1",
    ]
