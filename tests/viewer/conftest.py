"""One server for the tests of this folder. Each test keeps to a run or trajectory of its own."""

import pytest

from tests.support import toy
from tests.support.browser import chromium, watched_page
from tests.support.servers import in_thread
from tests.support.upstream import Upstream
from tokentape.model.jsonio import load_object


def answer(seen, reply):
    """Say what the request's `say` holds, or fail with what its `fail` holds."""
    request = load_object(seen.body) or {}
    if "fail" in request or "model" not in request:
        reply.send({"error": {"message": request.get("fail", "Unreadable")}}, 400)
        return
    whole = toy.completion(request, request.get("say", {"content": "OK."}))
    if request.get("drop_ids"):
        del whole["choices"][0]["token_ids"]
    reply.send(whole)


@pytest.fixture(scope="package")
def engine():
    with Upstream(answer=answer) as server:
        yield server


@pytest.fixture(scope="package")
def data_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("viewer")


@pytest.fixture(scope="package")
def tape(engine, data_dir):
    with in_thread(upstream=engine.url, data_dir=data_dir) as server:
        yield server


# Playwright keeps an event loop running in this thread, which must end before other tests start.
@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser, tape):
    with watched_page(browser, tape.url) as opened:
        yield opened
