"""Reading trajectories from our own dump or from OpenAI's chat JSONL."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from tokentape.engines.base import Engine
from tokentape.engines.exchanges import Outcome, read_exchange
from tokentape.formats.dump import Incoming, checked_id, load_labels, load_trajectory
from tokentape.formats.textfiles import InputError, json_objects
from tokentape.model import clock, jsonio
from tokentape.model.exchange import Exchange, GroupedBy, Protocol
from tokentape.model.jsonio import JsonObject

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_REQUEST_FIELDS = ("model", "tools", "functions", "parallel_tool_calls", "chat_template_kwargs")


def read_trajectories(text: TextIO, defaults: JsonObject) -> Iterator[tuple[int, Incoming]]:
    """Yield each with its line. `defaults` has a model, run and group for rows without."""
    seen: Counter[str] = Counter()
    for line, given in json_objects(text):
        row = defaults | {k.strip().lower(): v for k, v in given.items() if v is not None}
        try:
            if "exchanges" in row:
                incoming = load_trajectory(row)
            elif "messages" in row:
                incoming = _from_chat(row, seen)
            else:
                raise ValueError('expected "messages" (OpenAI chat JSONL) or "exchanges" (a dump)')
        except ValueError as error:
            raise InputError(line, str(error)) from None
        yield line, incoming


def _from_chat(row: JsonObject, seen: Counter[str]) -> Incoming:
    """Make up a call for each reply. Ids come from the content, so importing twice is safe."""
    given = row["messages"]
    if not isinstance(given, list):
        raise ValueError("messages must be a list")
    messages = [_message(number, message) for number, message in enumerate(given, 1)]
    request = {name: row[name] for name in _REQUEST_FIELDS if name in row}
    if not isinstance(request.get("model", ""), str):
        raise ValueError("model must be text")
    if not isinstance(request.get("tools", []), list):
        raise ValueError("tools must be a list")
    labels = load_labels(row)
    if "trajectory_id" in row:
        name = checked_id("trajectory", row["trajectory_id"])
    else:
        content = _digest(request, messages, labels.get("run"), labels.get("group"))
        seen[content] += 1  # Equal rows are separate rollouts, perhaps with different rewards.
        name = f"import_{_digest(content, seen[content])}"
    exchanges: list[Exchange] = []
    key, started_at = _digest(name, request), clock.now()
    for position, message in enumerate(messages):
        key = _digest(key, message)
        if message["role"] == "assistant" and position and given[position].get("weight") != 0:
            call = request | {"messages": messages[:position]}
            fields = {"id": f"ex_{key}", "trajectory_id": name, "started_at": started_at + position}
            exchanges.append(_exchange(call, message, exchanges[-1] if exchanges else None, fields))
    if not exchanges:
        raise ValueError("there is no assistant message to learn from")
    return Incoming(name, labels | {"finished": True}, exchanges, is_text=True)


def _message(number: int, message: Any) -> JsonObject:
    role = message.get("role") if isinstance(message, dict) else None
    if not isinstance(role, str) or role.strip().lower() not in _ROLES:
        raise ValueError(f"message {number} needs a role, one of: {', '.join(_ROLES)}")
    if not isinstance(message.get("content"), str | list | None):
        raise ValueError(f"the content of message {number} must be text or a list of parts")
    # Tables write null for whatever key some other row has.
    kept = {key: value for key, value in message.items() if key != "weight" and value is not None}
    if kept.keys() == {"role"} and "content" not in message:
        raise ValueError(f"message {number} has no content")
    return {"content": None} | kept | {"role": role.strip().lower()}


def _exchange(
    request: JsonObject, reply: JsonObject, parent: Exchange | None, fields: JsonObject
) -> Exchange:
    finish_reason = "tool_calls" if reply.get("tool_calls") else "stop"
    choice = {"index": 0, "message": reply, "finish_reason": finish_reason}
    return read_exchange(
        Protocol.CHAT,
        jsonio.dumps(request),
        request,
        Outcome(200, {"object": "chat.completion", "choices": [choice]}),
        Engine(),
        ended_at=fields["started_at"],
        parent_id=parent and parent.id,
        grouped_by=GroupedBy.URL,
        notes={"imported": "openai"},
        **fields,
    )


def _digest(*values: Any) -> str:
    return hashlib.blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=12).hexdigest()
