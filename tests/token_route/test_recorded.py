"""What each release really answered to "Hi SAY[hello]", in the lab."""

import pytest

from tests.support import recordings
from tests.support.replies import message_of, whole
from tests.support.servers import run
from tests.support.token_engine import END, TokenEngine, ids_of
from tests.support.toy import user

RELEASES = ["vllm-0.35.0", "vllm-0.24.0", "sglang-1.0.1", "sglang-0.5.15", "sglang-0.5.12"]
HI = [user("Hi SAY[hello]")]
SAMPLED = ids_of("<think>\nA greeting.\n</think>\n\n", "Hello there!", END)


@pytest.fixture
def engine(release):
    with TokenEngine(release.partition("-")[0]) as server:
        yield server


def recorded(release, kind):
    return (recordings.FOLDER / "token-route" / f"{release}.{kind}.txt").read_bytes()


@pytest.mark.parametrize("release", RELEASES)
def test_each_releases_answer_is_read(engine, start_route, release, stream):
    body = recorded(release, "stream" if stream else "whole")
    kind = {"content-type": "text/event-stream"} if stream else {}
    engine.answer = lambda _, reply: reply.send(body, headers=kind)
    tape = start_route(top_logprobs=1)

    reply = tape.chat(HI, stream=stream)

    message = message_of(whole(reply))
    assert (message["reasoning"], message["content"]) == ("\nA greeting.\n", "\n\nHello there!")
    (record,) = tape.records(reply)
    assert record["token_ids"] == engine.prompt + SAMPLED
    assert record["generations"][0]["evidence_problem"] is None
    logprobs = record["logprobs"][len(engine.prompt) :]
    assert all(own < top < 0 for own, (top,) in zip(logprobs, record["top_logprobs"], strict=True))


@pytest.mark.parametrize("release", ["sglang-0.5.15"])
def test_without_the_flag_an_older_sglang_is_asked_in_its_own_way(engine, start_tape, release):
    engine.server_info = {"version": "0.5.15.post1"}
    engine.answer = lambda _, reply: reply.send(recorded(release, "chat"))
    tape = start_tape(upstream=engine.url)

    reply = tape.chat(HI)
    tape.chat(HI, "/t/streamed", stream=True)

    assert [seen.json.get("return_meta_info") for seen in engine.seen] == [True, None]
    assert {"meta_info", "prompt_token_ids"}.isdisjoint(reply.json()["choices"][0])
    (record,) = tape.records(reply)
    assert record["token_ids"][-sum(record["loss_mask"]) :] == SAMPLED


@pytest.mark.parametrize("release", ["sglang-0.5.12"])
def test_where_chat_gives_no_ids_the_flag_is_named(engine, start_tape, caplog):
    by_tokens, choice = engine.answer, {"message": {"content": "Hi"}, "finish_reason": "stop"}

    def answer(seen, reply):
        if seen.path == "/generate":
            by_tokens(seen, reply)
        else:
            reply.send({"choices": [choice]})

    engine.answer = answer
    tape = start_tape(upstream=engine.url)

    tape.chat(HI)

    assert "Pass --token-route" in caplog.text
    assert "--token-route" in tape.get("/ui/").text
    without, flagged = (
        run("doctor", "--upstream", engine.url, *f) for f in ([], ["--token-route"])
    )
    assert (without.returncode, flagged.returncode) == (1, 0)
    assert "Fix: Pass --token-route" in without.stdout
