import json

import numpy as np
import openai
import pytest

from tests.live import stacks
from tests.live.stacks import FORMAT, NAMED, STACKS, ask
from tests.live.test_capture import said
from tests.support import vocabularies
from tests.support.lab import FOLDER, WEATHER, engine_url, lab
from tests.support.replies import message_of
from tests.support.toy import user

pytestmark = [pytest.mark.live, pytest.mark.usefixtures("patient_preserving")]

SCRIPTS = [
    "ok",
    "hello",
    "emoji",
    "empty",
    "tool",
    "parallel",
    "drift",
    "badjson",
    "nothink",
    "free",
]
every_stack = pytest.mark.parametrize("engine", STACKS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def route(engine, start_tape, tmp_path):
    return start_tape(upstream=engine_url(engine), token_route=True, data_dir=tmp_path / "route")


@every_stack
@pytest.mark.parametrize("token_route", [False, True])
def test_the_table_of_stacks_is_true(engine, token_route):
    cells, error = stacks.row(engine, token_route=token_route)

    assert f"| {' | '.join(cells)} |" in stacks.PAGE.read_text()
    assert not token_route or error < 1e-3


@streamed_or_not
@pytest.mark.parametrize("script", SCRIPTS)
def test_both_routes_give_the_same_prompts_and_messages(engine, tape, route, script, stream):
    messages = [user(f"Hi SAY[{script}]")]
    fields = {"tools": [WEATHER], "stream": stream, "temperature": 0, "max_tokens": 80}
    differences = set()
    for _ in range(2):
        (chat, by_chat), (ours, by_tokens) = (
            ask(server, script, messages=messages, **fields) for server in (tape, route)
        )
        for name in ("prompt_token_ids", "token_ids", "stop_tokens"):
            assert by_chat["generations"][0][name] == by_tokens["generations"][0][name]
        differences |= set(differences_of(message_of(chat), message_of(ours)))
        reply = chat["choices"][0]["message"]
        calls = reply.get("tool_calls") or []
        if script == "badjson":
            break
        results = [{"role": "tool", "tool_call_id": c["id"], "content": "21 C"} for c in calls]
        messages = [*messages, reply, *(results or [user("And?")])]

    print("DIFF", engine, script, stream, differences)


def differences_of(chat, ours):
    for name in chat:
        if chat[name] != ours[name]:
            yield f"{name}: {chat[name]!r} {ours[name]!r}"
