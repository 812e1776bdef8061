"""Real changes of weights in mid-reply, on engines that no other test shares."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import numpy as np
import pytest

import tokentape
from tests.support import vocabularies
from tests.support.lab import HOME, forward_pass, lab
from tests.support.recordings import chunks_of
from tests.support.replies import message_of, whole
from tests.support.servers import wait_until
from tests.support.toy import user

pytestmark = [pytest.mark.live, pytest.mark.usefixtures("patient_preserving")]

LENGTH = 400
CHAT = {"model": "tiny-qwen3", "messages": [user("SAY[free]")], "max_tokens": LENGTH}
CHAT |= {"temperature": 1, "ignore_eos": True, "logprobs": True}
TOLERANCE, CLEARLY_OTHER = 1e-3, 0.1
_PERTURB = """
import sys, torch
from safetensors.torch import load_file, save_file
torch.manual_seed(0)
weights = {k: v + 0.1 * torch.randn_like(v) for k, v in load_file(sys.argv[1]).items()}
save_file(weights, sys.argv[2], {"format": "pt"})
"""


class Trainer:
    """The admin routes of an engine. `mode` is SGLang's name for a way of pausing."""

    def __init__(self, url):
        self.url = url

    def post(self, path, body=None, **query):
        key = {"authorization": "Bearer lab-admin"}
        reply = httpx.post(self.url + path, json=body, params=query, headers=key, timeout=300)
        assert reply.is_success, reply.text


class Sglang(Trainer):
    port, flags = "18171", ("--admin-api-key", "lab-admin")

    def pause(self, mode):
        self.post("/pause_generation", {"mode": mode})

    def load(self, folder, version, mode):
        body = {"model_path": str(folder), "weight_version": version}
        self.post("/update_weights_from_disk", body | {"flush_cache": mode != "in_place"})

    def go_on(self):
        self.post("/continue_generation", {})


class Vllm(Trainer):
    port, flags = "18172", ("--enable-scale-out",)

    def pause(self, mode):
        own = "abort" if mode == "abort" else "keep"
        self.post("/pause", mode=own, clear_cache=mode != "in_place")

    def load(self, folder, version, mode):
        kwargs = {"weights_path": str(folder)}
        self.post("/collective_rpc", {"method": "reload_weights", "kwargs": kwargs})
        if version:
            self.post("/update_weight_version", {"new_version": version})

    def go_on(self):
        self.post("/resume")


@pytest.fixture(scope="module", params=["sglang", "vllm"])
def trainer(request):
    kind = {"sglang": Sglang, "vllm": Vllm}[request.param]
    was_up = f":{kind.port}" in lab.__wrapped__("status")
    with mock.patch.dict(os.environ, VLLM_SERVER_DEV_MODE="1"):
        yield kind(lab.__wrapped__("up", request.param, "--port", kind.port, "--", *kind.flags))
    if not was_up:
        lab.__wrapped__("down", "--port", kind.port)


@pytest.fixture(scope="module")
def old():
    return lab("model")


@pytest.fixture(scope="module")
def new(trainer, old, tmp_path_factory):
    folder = shutil.copytree(old, tmp_path_factory.mktemp("weights") / "new")
    files = (f"{each}/model.safetensors" for each in (old, folder))
    subprocess.run([HOME / "venvs/vllm/bin/python", "-c", _PERTURB, *files], check=True)
    return folder


@pytest.fixture
def start(trainer, old, start_tape):
    def with_old_weights(version="old", **settings):
        trainer.pause("abort")
        trainer.load(old, version, "abort")
        trainer.go_on()
        return start_tape(upstream=trainer.url, tokenizer=[old], **settings)

    return with_old_weights


def stream_across(tape, update, **fields):
    """Call `update` once the agent has some of its reply."""
    seen, body = b"", CHAT | {"stream": True} | fields
    with tape.stream("POST", "/t/one/v1/chat/completions", json=body) as reply:
        for data in reply.iter_bytes():
            seen += data
            if update and seen.count(b"\n\n") > 12:
                update()
                update = None
    return httpx.Response(200, headers=reply.headers, content=seen)


def updating(tape, trainer, new, mode, version="new"):
    def update():
        with tokentape.Client(tape.url) as client:
            client.pause(drain=False)
            trainer.pause(mode)
            trainer.load(new, version, mode)
            trainer.go_on()
            client.resume("new")

    return update


def check_spans(records, old, new, mode):
    sequences = [record["token_ids"] for record in records]
    scored = zip(records, forward_pass(old, sequences), forward_pass(new, sequences), strict=True)
    for record, under_old, under_new in scored:
        (generation,) = record["generations"]
        first, second = generation["weight_versions"]
        seam = first["end"]
        assert first == {"version": "old", "start": 0, "end": seam}
        assert second == {"version": "new", "start": seam, "end": LENGTH}
        assert sum(record["loss_mask"]) == LENGTH
        start = generation["start"]

        def errors(scores, record=record, start=start):
            return np.abs(np.subtract(record["logprobs"][start:], scores[start:]))

        assert errors(under_old)[:seam].max() < TOLERANCE
        assert errors(under_new)[:seam].mean() > CLEARLY_OTHER
        assert errors(under_old)[seam:].mean() > CLEARLY_OTHER
        if mode == "in_place":
            assert errors(under_new)[seam:].max() > CLEARLY_OTHER
            # The last token of the old weights is first read by the new ones.
            (under_new,) = forward_pass(old, [record["token_ids"]], new, start + seam - 1)
        assert errors(under_new)[seam:].max() < TOLERANCE


@pytest.mark.parametrize("mode", ["abort", "retract", "in_place"])
def test_a_stream_survives_an_update_and_each_span_has_its_own_weights(
    trainer, start, old, new, mode
):
    tape = start(token_route=True, resume_aborted=True, top_logprobs=2)

    reply = stream_across(tape, updating(tape, trainer, new, mode))

    (record,) = tape.records("one")
    check_spans([record], old, new, mode)
    assert ("resume_aborted" in tape.exchanges("one")[0]["notes"]) == (mode == "abort")
    assert len(record["top_token_ids"]) == LENGTH
    finishes = [c["finish_reason"] for each in chunks_of(reply.content) for c in each["choices"]]
    assert list(filter(None, finishes)) == ["length"]
    seen = whole(reply)["choices"][0]["logprobs"]["content"]
    assert [entry["logprob"] for entry in seen] == record["logprobs"][-LENGTH:]
    said = vocabularies.tokenizer("qwen3").decode(record["token_ids"][-LENGTH:], True)
    assert message_of(whole(reply))["content"] == said


def test_whole_choices_go_on_when_the_engine_is_aborted_before_a_pause_that_drains(
    trainer, start, old, new
):
    tape = start(token_route=True, resume_aborted=True)
    tape.post("/v1/chat/completions", json=CHAT | {"max_tokens": 1})

    with ThreadPoolExecutor() as threads:
        reply = threads.submit(tape.post, "/t/one/v1/chat/completions", json=CHAT | {"n": 2})
        wait_until(lambda: tape.api("/upstreams")["data"][0]["in_flight"])
        # A call that is sent later and takes 20 steps shows that both choices have begun.
        tape.post("/v1/chat/completions", json=CHAT | {"max_tokens": 20})
        trainer.pause("abort")
        tape.post("/api/v1/pause", json={"timeout": 60}).raise_for_status()
        trainer.load(new, "new", "abort")
        tape.post("/api/v1/resume")
        trainer.go_on()

    assert reply.result().json()["usage"]["completion_tokens"] == 2 * LENGTH
    records = tape.records("one")
    assert len(records) == 2
    check_spans(records, old, new, "abort")


def test_an_abort_gives_the_boundary_also_if_the_engine_names_no_weights(trainer, start, old, new):
    tape = start("default", token_route=True, resume_aborted=True)
    tape.put("/api/v1/weight-version", json={"weight_version": "old"})

    stream_across(tape, updating(tape, trainer, new, "abort", None), logprobs=False)

    check_spans(tape.records("one"), old, new, "abort")


def test_a_kept_stream_on_the_chat_route_has_a_boundary_only_if_the_engine_says_it(
    trainer, start, old, new
):
    tape = start()
    tape.put("/api/v1/weight-version", json={"weight_version": "old"})

    stream_across(tape, updating(tape, trainer, new, "retract"))

    (record,) = tape.records("one")
    if isinstance(trainer, Vllm):
        check_spans([record], old, new, "retract")
    else:
        assert record["generations"][0]["weight_versions"] == [
            {"version": "old", "start": 0, "end": None},
            {"version": "new", "start": None, "end": LENGTH},
        ]
