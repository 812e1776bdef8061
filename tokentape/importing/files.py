"""Reading trajectories from a file: our own dump, a data set of chats, or ATIF."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, BinaryIO

from tokentape.engines.base import Engine
from tokentape.engines.exchanges import Outcome, read_exchange
from tokentape.formats.dump import (
    Chat,
    IncomingTrajectory,
    Reply,
    checked_id,
    load_labels,
    load_trajectory,
)
from tokentape.formats.textfiles import decoded, json_objects
from tokentape.importing.atif import read_atif
from tokentape.importing.chats import fields_of, filled_keys, has_chat, parsed, read_chat
from tokentape.model import clock, jsonio
from tokentape.model.exchange import IMPORT_NOTE, NO_IDS, SOURCE_NOTE, Exchange, GroupedBy, Protocol
from tokentape.model.jsonio import JsonObject, without_nulls
from tokentape.model.messages import with_call_ids

_EXPECTED = (
    'expected "messages" or "conversations" (a chat), "steps" (ATIF) or "exchanges" (a dump)'
)
_PAIR = (
    "a pair of chosen and rejected is not read. "
    "Give each side a line with prompt and completion, one group and its own reward"
)
_COUNT = "INSERT INTO seen VALUES (?, 1) ON CONFLICT DO UPDATE SET n = n + 1 RETURNING n"

Line = tuple[str, Callable[[], IncomingTrajectory]]
"""A place in a file, and what reads it. Its ValueErrors leave the rest of the file readable."""


def read_trajectories(file: BinaryIO, defaults: JsonObject, name: str = "") -> Iterator[Line]:
    """Yield the lines of a file. `defaults` has a model, run and group for those without.

    Take a line's exchanges before asking for the next.
    """
    # On disk, so that memory stays flat. Any thread may collect a generator that was left.
    with closing(sqlite3.connect("", check_same_thread=False)) as seen:
        seen.execute("CREATE TABLE seen (content PRIMARY KEY, n) WITHOUT ROWID")

        def occurrence(content: str) -> int:
            return int(seen.execute(_COUNT, [content]).fetchone()[0])

        for place, given in _rows(file):
            source = f"{place} of {name}" if name else place
            read: IncomingTrajectory | ValueError
            try:
                read = _trajectory(fields_of(given), defaults, occurrence, source)
            except ValueError as error:
                read = error
            yield place, _giving(read)


def _giving(read: IncomingTrajectory | ValueError) -> Callable[[], IncomingTrajectory]:
    def give() -> IncomingTrajectory:
        if isinstance(read, ValueError):
            raise read
        return read

    return give


def _rows(file: BinaryIO) -> Iterator[tuple[str, JsonObject]]:
    file.seek(0)
    is_parquet = file.read(4) == b"PAR1"
    file.seek(0)
    if is_parquet:
        from tokentape.importing.tables import parquet_rows  # pyarrow is slow to import.

        yield from ((f"row {n}", row) for n, row in enumerate(parquet_rows(file), 1))
        return
    text, last, count = decoded(file), 0, 0
    try:
        for line, row in json_objects(text, "exchanges", "steps"):
            last, count = line, count + 1 if line == last else 1
            yield f"line {line}" + (f", object {count}" if count > 1 else ""), row
    finally:
        if not file.closed:
            text.detach()  # Or it would close the file, which is read twice.


def _trajectory(
    row: JsonObject, defaults: JsonObject, occurrence: Callable[[str], int], source: str
) -> IncomingTrajectory:
    """Ids come from the content, so importing twice is safe."""
    for name in row.keys() & {"metrics", "metadata", "exchanges"}:
        row[name] = parsed(row[name])
    if "exchanges" in row:
        if isinstance(row["exchanges"], list | Iterator):
            row["exchanges"] = map(parsed, row["exchanges"])
        return load_trajectory(defaults | row)
    unread: set[str] = set()
    if has_chat(row):
        row = defaults | row
        kind, chats = "openai", [read_chat(row, unread)]
    elif "steps" in row:
        kind, (row, chats) = "atif", read_atif(row, defaults, unread)
    else:
        raise ValueError(_PAIR if {"chosen", "rejected"} <= row.keys() else _EXPECTED)
    labels = load_labels(row)
    known = {"trajectory_id", "revision", *IncomingTrajectory.LABELS}
    unread.update(filled_keys(row, known))
    if "trajectory_id" in row:
        name = checked_id("trajectory", row["trajectory_id"])
    else:
        held = (part for chat in chats for part in (chat.request, chat.messages))
        content = _digest(*held, labels.get("run"), labels.get("group"))
        # Equal rows are separate rollouts, perhaps with different rewards.
        name = f"import_{_digest(content, occurrence(content))}"
    exchanges = _exchanges(name, chats, {IMPORT_NOTE: kind, SOURCE_NOTE: source})
    return IncomingTrajectory(name, labels | {"finished": True}, exchanges, chats, unread)


def _exchanges(name: str, chats: Iterable[Chat], notes: JsonObject) -> Iterator[Exchange]:
    """Make up a call for each reply that is trained."""
    began = clock.now()
    for number, chat in enumerate(chats):
        key = _digest(name, chat.request, *[number] if number else [])
        messages, parent_id, earliest = with_call_ids(chat.messages), None, 0
        for n, given in enumerate(chat.messages):
            key, began = _digest(key, given), began + 1
            if (reply := chat.replies.get(n)) is None:
                continue
            if reply.token_ids is not None:
                key = _digest(key, reply.token_ids.tolist())
            # The order of a conversation's calls is that of their times.
            started_at = max(reply.started_at or earliest or began, earliest)
            fields: JsonObject = {"id": f"ex_{key}", "trajectory_id": name, "parent_id": parent_id}
            fields |= {"started_at": started_at, "ended_at": started_at, "notes": notes}
            request = chat.request | without_nulls({"model": reply.model})
            yield _exchange(request | {"messages": messages[:n]}, messages[n], reply, fields)
            parent_id, earliest = f"ex_{key}", started_at + 1


def _exchange(request: JsonObject, message: JsonObject, reply: Reply, own: JsonObject) -> Exchange:
    finish_reason = "tool_calls" if message.get("tool_calls") else "stop"
    finish_reason = reply.generation.get("finish_reason", finish_reason)
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    response: JsonObject = {"object": "chat.completion", "choices": [choice]}
    response |= {"usage": reply.usage} if reply.usage else {}
    evidence = {
        "prompt_token_ids": reply.prompt_token_ids,
        "token_ids": reply.token_ids,
        "logprobs": {"content": [{"logprob": logprob} for logprob in reply.logprobs or ()]},
    }
    exchange = read_exchange(
        Protocol.CHAT,
        jsonio.dumps(request),
        request,
        Outcome(200, response | {"choices": [choice | evidence]}, jsonio.dumps(response)),
        Engine(),
        grouped_by=GroupedBy.URL,
        **own,
    )
    (generation,) = exchange.generations
    if (problem := generation.evidence_problem) and not (problem.spares_ids or problem in NO_IDS):
        raise ValueError(f"the token ids of {reply.name} disagree with its counts or its logprobs")
    exchange.generations = [replace(generation, **reply.generation)]
    return replace(exchange, **reply.exchange)


def _digest(*values: Any) -> str:
    return hashlib.blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=12).hexdigest()
