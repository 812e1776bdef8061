"""The hashes, tags and ids that a release stores for fixed traffic, read from its tables.

A later release finds a stored reply, caller, tag or lock only if it computes the same value.
"""

import sqlite3
from contextlib import closing

from tests.support.toy import tool_call, user
from tests.support.toy_tokenizer import TEMPLATE
from tests.versions.traffic import CALL, CHAT_FILE, THOUGHT, TOOLS, Session, result, said

# Release 0.1.0 signed it with the admin key. It runs out in 2100.
_TRAJECTORY_KEY = (
    "ttk1.WyJzaWduZWQiLCJydW4iLCLDqSB0YXNrIiw0MTAyNDQ0ODAwMDAwMDAwXQ"
    ".YH9bjECVpvZpoZT4spyjqYkAtGYRn3PgDOgcNEC3uI0"
)
_REPLIES = {
    "text": said(" é xy\n"),
    "reasoning": THOUGHT,
    "think tags": said("<think>m</think>\nxy"),
    "numbered call": CALL,
    "random call": said(None, None, tool_call("call_9fK2mQ7xL", '{"b": 1, "a": [2]}')),
    "text and calls": said("x", "m", tool_call("call_9fK2mQ7xL"), tool_call("call_2", "{broken")),
}
_SYSTEM = {"role": "system", "content": "s"}
_METADATA = {"text": "é", "number": 1.5, "flag": True, "nested": {"b": [1], "a": None}}
_SESSIONS = {
    "Claude Code": {
        "x-claude-code-session-id": "one",
        "x-claude-code-agent-id": "sub",
        "x-claude-code-request-class": "compaction",
    },
    "Codex": {
        "session-id": "two",
        "thread-id": "sub",
        "x-codex-turn-metadata": '{"request_kind": "prewarm"}',
    },
    "opencode": {"x-opencode-session-id": "sub", "x-opencode-parent-session-id": "three"},
}


def stored(start, engine, folder):
    """Yield a line for each value."""
    # With --preserve-history a reply offers the keys for that, beside those for grouping.
    for mode, settings in (("preserving", {}), ("restoring", {"restore_tool_calls": True})):
        session = Session(start, engine, folder / mode, **settings)
        for case, response in _chats(session):
            yield from _keys(session, f"{mode}, {case}", response)
    for case, response in _other_calls(session):
        yield from _keys(session, case, response)

    for agent, headers in _SESSIONS.items():
        found = session.exchange(session.chat("", user("q"), headers=headers))
        yield f"{agent}: in {found['trajectory_id']}, {found['thread']}, for {found['purpose']}"

    configured = {"chat_template": TEMPLATE, "chat_template_kwargs": '{"b": 1, "a": "é"}'}
    other = Session(start, engine, folder / "configured", **configured)
    yield from _keys(other, "the server's template", other.chat("", user("q"), tools=TOOLS))

    for key, value in _METADATA.items():
        session.tape.label(key, metadata={key: value})
    for name, tag in _rows(session, "SELECT trajectory_id, tag FROM trajectory_tags"):
        yield f"metadata, {name}: tag {tag}"

    # Importing a file again adds nothing only while these stay.
    session.upload(CHAT_FILE | {"run": "imported"})
    (imported,) = session.tape.trajectories(run="imported")
    for found in (imported, *session.tape.exchanges(imported), *session.tape.records(imported)):
        yield f"imported chat: id {found['id']}"

    session.export(folder / "out", "--cursor=nightly", "--run=imported", "--file-type=jsonl")
    session.command("prune", "--older-than=9999w")
    yield from (f"lock: {path.name}" for path in session.data_dir.glob("*.lock"))


def _chats(session):
    for name, reply in _REPLIES.items():
        opening = [_SYSTEM, user(name)]
        yield name, session.chat("", *opening, reply=reply, tools=TOOLS)
        # Nobody gave these replies, so the keys that the call seeks are kept.
        results = [result(call["id"]) for call in reply.get("tool_calls", [])] or [user("r")]
        history = [user(name), reply, *results, reply, *results]
        yield f"after {name}", session.chat(f"/g/after {name}", *history)
    parts = [{"type": "text", "text": text} for text in "qr"]
    yield "parts", session.chat("/r/run/g/task", user(parts) | {"name": "n"})
    yield "arguments", session.chat("", user("q"), chat_template_kwargs={"b": 1, "a": "é"})


def _other_calls(session):
    for name, prompt in (("text", "é q"), ("long text", "q" * 300), ("ids", [1, 10, 3])):
        yield f"completions, {name}", session.call("/v1/completions", prompt=prompt)
    yield "messages", session.call("/v1/messages", system="s", messages=[user("m")], max_tokens=9)
    yield "responses", session.call("/v1/responses", instructions="s", input="r")
    for case, headers in {
        "no key": {"authorization": ""},
        "x-api-key": {"authorization": "", "x-api-key": "other"},
        "trajectory key": {"authorization": f"Bearer {_TRAJECTORY_KEY}"},
    }.items():
        yield case, session.chat("", user("q"), headers=headers)
    signed = session.tape.api("/trajectories/signed")
    assert (signed["run"], signed["group"]) == ("run", "é task")


def _keys(session, case, response):
    name = session.exchange(response)["id"]
    for (caller,) in _rows(session, "SELECT caller FROM exchanges WHERE id = ?", name):
        yield f"{case}: caller {caller!r}"
    for (key,) in _rows(session, "SELECT key FROM offered_keys WHERE exchange_id = ?", name):
        yield f"{case}: offers {key}"
    sought = "SELECT key, conclusive, must_be_unique FROM sought_keys WHERE exchange_id = ?"
    for key, conclusive, unique in _rows(session, sought, name):
        yield f"{case}: seeks {key}, conclusive {conclusive}, must be unique {unique}"


def _rows(session, query, *values):
    with closing(sqlite3.connect(session.data_dir / "tokentape.db")) as connection:
        return connection.execute(query, values).fetchall()
