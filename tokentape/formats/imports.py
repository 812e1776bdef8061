"""Reading trajectories from our own dump or from OpenAI's chat JSONL."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from tokentape.engines.base import Engine
from tokentape.engines.exchanges import Outcome, read_exchange
from tokentape.formats.dump import IncomingTrajectory, checked_id, load_labels, load_trajectory
from tokentape.formats.textfiles import InputError, json_objects
from tokentape.model import clock, jsonio
from tokentape.model.exchange import Exchange, GroupedBy, Protocol
from tokentape.model.jsonio import JsonObject, as_object

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_SAID = {"content", "tool_calls", "function_call", "refusal", "reasoning", "reasoning_content"}
_REQUEST_FIELDS = ("model", "tools", "functions", "parallel_tool_calls", "chat_template_kwargs")


def read_trajectories(
    text: TextIO, defaults: JsonObject
) -> Iterator[tuple[int, IncomingTrajectory]]:
    """Yield each with its line. `defaults` has a model, run and group for rows without.

    Take its exchanges before asking for the next.
    """
    seen: Counter[str] = Counter()
    for line, given in json_objects(text, "exchanges"):
        row = defaults | _fields(given)
        try:
            if "exchanges" in row:
                incoming = load_trajectory(row)
            elif "messages" in row:
                incoming = _from_chat(row, seen)
            else:
                raise ValueError('expected "messages" (OpenAI chat JSONL) or "exchanges" (a dump)')
        except ValueError as error:
            raise InputError(line, str(error)) from None
        incoming.exchanges = _naming_line(line, incoming.exchanges)
        yield line, incoming


def _naming_line(line: int, exchanges: Iterable[Exchange]) -> Iterator[Exchange]:
    try:
        yield from exchanges
    except ValueError as error:
        raise InputError(line, str(error)) from None


def _from_chat(row: JsonObject, seen: Counter[str]) -> IncomingTrajectory:
    """Make up a call for each reply. Ids come from the content, so importing twice is safe."""
    given = row["messages"]
    if not isinstance(given, list):
        raise ValueError("messages must be a list")
    messages = [_message(number, message) for number, message in enumerate(given, 1)]
    weights = [message.pop("weight", 1) for message in messages]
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
    replies = {n for n, m in enumerate(messages) if n and m["role"] == "assistant" and weights[n]}
    if not replies:
        raise ValueError("there is no assistant message to learn from")

    def exchanges() -> Iterator[Exchange]:
        key, started_at, parent_id = _digest(name, request), clock.now(), None
        for n, message in enumerate(messages):
            key = _digest(key, message)
            if n in replies:
                fields = {"id": f"ex_{key}", "trajectory_id": name, "started_at": started_at + n}
                yield _exchange(request | {"messages": messages[:n]}, message, parent_id, fields)
                parent_id = f"ex_{key}"

    return IncomingTrajectory(name, labels | {"finished": True}, exchanges(), is_text=True)


def _fields(given: JsonObject) -> JsonObject:
    """Tables write null for whatever key some other row has."""
    return {key.strip().lower(): value for key, value in given.items() if value is not None}


def _message(number: int, given: Any) -> JsonObject:
    message = _fields(as_object(given))
    role = message.get("role")
    if not isinstance(role, str) or role.strip().lower() not in _ROLES:
        raise ValueError(f"message {number} needs a role, one of: {', '.join(_ROLES)}")
    if not isinstance(message.get("content"), str | list | None):
        raise ValueError(f"the content of message {number} must be text or a list of parts")
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"the weight of message {number} must be 0 or 1, without quotes")
    if not message.keys() & _SAID and "content" not in given:
        raise ValueError(f"message {number} has no content")
    return {"content": None} | message | {"role": role.strip().lower()}


def _exchange(
    request: JsonObject, reply: JsonObject, parent_id: str | None, fields: JsonObject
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
        parent_id=parent_id,
        grouped_by=GroupedBy.URL,
        notes={"imported": "openai"},
        **fields,
    )


def _digest(*values: Any) -> str:
    return hashlib.blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=12).hexdigest()
