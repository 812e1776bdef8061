"""`create_app` in a user's own server, and the library's records beside its worker's."""

import asyncio
import threading
from contextlib import contextmanager

import anthropic
import httpx
import openai
import pytest
import uvicorn
from fastapi import FastAPI

import tokentape
from tests.support import toy, toy_tokenizer
from tests.support.servers import wait_until
from tests.support.wired import turns
from tokentape.app.serving import bind, url_of


@contextmanager
def under_stock_uvicorn(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    listener = bind("127.0.0.1", 0)
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        wait_until(lambda: server.started)
        yield url_of(listener)
    finally:
        server.should_exit = True
        thread.join()


def chat_with_a_branch(rollout):
    create = openai.OpenAI(base_url=rollout.base_url, api_key="unused").chat.completions.create
    for messages in (turns("q"), turns("q", "OK.", "r"), turns("q", "OK.", "s")):
        list(create(model="policy", messages=messages, stream=True))


def messages_with_a_retry(rollout):
    create = anthropic.Anthropic(base_url=rollout.anthropic_base_url, api_key="x").messages.create
    for messages in (turns("q"), turns("q"), turns("q", "OK.", "r")):
        create(model="policy", max_tokens=9, messages=messages)


def responses_by_id(rollout):
    create = openai.OpenAI(base_url=rollout.base_url, api_key="unused").responses.create
    create(model="policy", input="r", previous_response_id=create(model="policy", input="q").id)


def unrevised(records):
    """Building a trajectory's records gives it a new revision."""
    return [record.to_json() | {"revision": 0} for record in records]


def test_mounted_in_a_trainer_it_builds_the_records_that_the_library_builds(upstream, tmp_path):
    folder = toy_tokenizer.save(tmp_path / "my tokenizer")
    upstream.answer = toy_tokenizer.answer
    tape = tokentape.create_app(
        upstream=upstream.url,
        data_dir=tmp_path / "data",
        tokenizer=folder,
        chat_template_kwargs={"enable_thinking": False},
        pin={"temperature": 0.5},
    )
    trainer = FastAPI(lifespan=tape.lifespan)
    trainer.get("/step")(lambda: 7)
    trainer.mount("/my/tape", tape)

    with under_stock_uvicorn(trainer) as url, tokentape.Client(f"{url}/my/tape") as client:
        for agent in (chat_with_a_branch, messages_with_a_retry, responses_by_id):
            rollout = client.rollout(group="task 7")
            agent(rollout)
            rollout.finish(reward=1)
        group = client.group("task 7")
        served = [record for member in group for record in client.records(member.id)]
        assert httpx.get(f"{url}/step").json() == 7
        assert 'href="/my/tape/ui/' in httpx.get(f"{client.url}/ui/").text

    options = {"tokenizer": toy_tokenizer.chat_model()}
    one_by_one = [history.tokenize(**options) for member in group for history in member.histories()]
    assert [record.content_attribution_complete for record in served] == [True] * 5
    assert unrevised(group.tokenize(multi_history=True, **options)) == unrevised(served)
    assert unrevised(one_by_one) == unrevised(served)
    assert upstream.seen[0].json["temperature"] == 0.5


def test_served_by_itself_it_starts_once_and_repeats_no_header_of_the_host(upstream, tmp_path):
    engines = {"server": "uvicorn", "date": "Thu, 01 Jan 1970 00:00:00 GMT"}
    upstream.answer = lambda seen, reply: reply.send(toy.completion(seen.json, {}), 200, engines)
    app = tokentape.create_app(upstream=upstream.url, data_dir=tmp_path, no_worker=True)

    with under_stock_uvicorn(app) as url, tokentape.Client(url) as client:
        reply = httpx.post(f"{url}/t/a/v1/chat/completions", json={"messages": turns("q")})
        assert client.info("a").exchange_count == 1

    assert [len(reply.headers.get_list(name)) for name in engines] == [1, 1]
    with pytest.raises(RuntimeError, match="runs only once"):
        asyncio.run(app.lifespan().__aenter__())


def test_mounted_without_its_lifespan_it_says_so(upstream, tmp_path):
    trainer = FastAPI()
    trainer.mount("/tape", tokentape.create_app(upstream=upstream.url, data_dir=tmp_path))

    with (
        under_stock_uvicorn(trainer) as url,
        tokentape.Client(f"{url}/tape", timeout=2) as client,
        pytest.raises(tokentape.ApiError, match=r"lifespan=app\.lifespan"),
    ):
        client.rollout()


@pytest.mark.parametrize(
    ("option", "cause"), [("port", "of the ASGI server"), ("upstreams", "no option")]
)
def test_an_option_that_would_do_nothing_is_refused(upstream, tmp_path, option, cause):
    with pytest.raises(TypeError, match=f"'{option}' is .*{cause}"):
        tokentape.create_app(upstream=upstream.url, data_dir=tmp_path, **{option: 1})
