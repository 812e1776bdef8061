"""One server on each database. Each test keeps to a run or trajectory of its own."""

import pytest
from jinja2 import Template

from tests.support import toy, toy_tokenizer
from tests.support.browser import chromium, shared_window
from tests.support.servers import in_thread
from tests.support.upstream import Upstream
from tokentape.model.jsonio import load_object

WORDED = "worded"
"""The one model whose tokenizer the server has."""


def answer(seen, reply):
    """Say what the request's `say` holds, or fail with what its `fail` holds."""
    request = load_object(seen.body) or {}
    if "fail" in request or "model" not in request:
        reply.send({"error": {"message": request.get("fail", "Unreadable")}}, 400)
        return
    whole = toy.completion(request, request.get("say", {"content": "OK."}))
    if request["model"] == WORDED:
        _respell(request, whole)
    if request.get("drop_ids"):
        del whole["choices"][0]["token_ids"]
    reply.send(whole)


def _respell(request, whole):
    """Report the ids of the toy tokenizer, so that the call can be attributed."""
    (choice,) = whole["choices"]
    message = choice["message"]
    prompt = Template(toy_tokenizer.TEMPLATE).render(request, add_generation_prompt=True)
    reasoning = f"<think>{message['reasoning']}</think>" if "reasoning" in message else ""
    encode = toy_tokenizer.backend().encode
    whole["prompt_token_ids"] = encode(prompt).ids
    choice["token_ids"] = encode(f"{reasoning}{message['content']}<e>").ids
    choice["logprobs"]["content"] = [{"token": "", "logprob": -1} for _ in choice["token_ids"]]
    del whole["usage"]


@pytest.fixture(scope="package")
def engine():
    with Upstream(answer=answer) as server:
        yield server


@pytest.fixture(scope="package", params=["sqlite", "postgresql"])
def store(request, tmp_path_factory):
    """The settings that name it."""
    settings = {"data_dir": tmp_path_factory.mktemp("viewer")}
    if request.param == "postgresql":
        template = request.getfixturevalue("migrated_template")
        settings["db"] = request.getfixturevalue("postgres").new_database(template)
    return settings


@pytest.fixture(scope="package")
def tokenizer(tmp_path_factory):
    return f"{WORDED}={toy_tokenizer.save(tmp_path_factory.mktemp('tokenizer'))}"


@pytest.fixture(scope="package")
def tape(engine, store, tokenizer):
    with in_thread(upstream=engine.url, tokenizer=[tokenizer], **store) as server:
        yield server


# Playwright keeps an event loop running in this thread, which must end before other tests start.
@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def new_tab(browser, tape):
    with shared_window(browser, tape.url) as opener:
        yield opener


@pytest.fixture
def page(new_tab):
    with new_tab() as opened:
        yield opened
