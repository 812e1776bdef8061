"""A document in Harbor's Agent Trajectory Interchange Format, as Chat."""

from collections.abc import Iterator
from typing import Any

from tokentape.engines.evidence import read_ids
from tokentape.engines.samples import COUNTS
from tokentape.formats.atif import EXCHANGE, GENERATION, IDS, OURS, VERSION
from tokentape.formats.dump import Chat, Reply
from tokentape.importing.chats import fields_of, list_in, parsed, read_tools
from tokentape.model import clock
from tokentape.model.jsonio import JsonObject, as_object, fields_set, objects, without_nulls
from tokentape.model.messages import arguments_text, texts_in
from tokentape.model.trajectory import is_reward
from tokentape.protocols.translating import chat_call, text_part

_UNNAMED = "sidechain"
_IN_A_DOCUMENT = {
    *("schema_version", "session_id", "trajectory_id", "agent", "steps", "notes", "extra"),
    *("final_metrics", "continued_trajectory_ref", "subagent_trajectories"),
}


def read_atif(
    document: JsonObject, defaults: JsonObject, unread: set[str]
) -> tuple[JsonObject, list[Chat]]:
    """Return a document's labels and conversations. Raise ValueError, naming the cause."""
    # A file of documents may have labels beside ATIF's fields, as a file of chats has.
    beside = {name: value for name, value in document.items() if name not in _IN_A_DOCUMENT}
    defaults = defaults | without_nulls({"model": _typed(beside, "model", str, "the document")})
    beside.pop("model", None)
    labels = fields_set(defaults, "run", "group") | beside | fields_of(_ours(document))
    if name := document.get("trajectory_id") or document.get("session_id"):
        labels["trajectory_id"] = name
    chats = [chat for chat in _chats(document, defaults.get("model"), unread) if chat.replies]
    if not chats:
        raise ValueError("there is no agent step to learn from")
    return labels, chats


def _chats(document: JsonObject, model: str | None, unread: set[str]) -> Iterator[Chat]:
    if not str(version := document.get("schema_version", VERSION)).startswith("ATIF-v1."):
        raise ValueError(f"the schema_version {version!r} is not one of ATIF-v1")
    agent = fields_of(as_object(parsed(document.get("agent"))))
    request = without_nulls({"model": _typed(agent, "model_name", str, "the agent") or model})
    if tools := read_tools(list_in(agent, "tool_definitions"), []):
        request["tools"] = tools
    request |= _all_typed(_ours(agent), {"chat_template_kwargs": dict}, "the agent")
    steps = document.get("steps")
    threads: dict[str | None, tuple[Chat, bool]] = {None: (Chat(request, [], {}), True)}
    given = map(parsed, steps) if isinstance(steps, Iterator) else list_in(document, "steps")
    for number, step in enumerate(map(fields_of, map(as_object, given)), 1):
        name, source = f"step {number}", step.get("source")
        if source not in ("system", "user", "agent"):
            raise ValueError(f"{name} needs a source, one of: system, user, agent")
        thread = _thread_of(step)
        # Sub-agents without ids may run at once, and cannot be told apart.
        chat, is_known = threads.setdefault(thread, (Chat(request, [], {}), thread != _UNNAMED))
        if as_object(_extra_of(step).get("context_management")).get("boundary"):
            yield chat
            # Agents differ in what they keep, so from here only ids show what the model saw.
            chat, is_known = threads[thread] = Chat(request, [], {}), False
        else:
            chat.messages.append(_message(step, name))
        if source == "agent" and (reply := _reply(step, name)):
            reply.exchange |= without_nulls({"thread": thread})
            if len(chat.messages) > 1 and (is_known or reply.prompt_token_ids is not None):
                chat.replies[len(chat.messages) - 1] = reply
            else:
                unread.add("agent steps whose context is not known")
        chat.messages += _results(step, name, unread)
    yield from (chat for chat, _ in threads.values())
    if document.get("continued_trajectory_ref"):
        unread.add("continued_trajectory_ref")
    for child in list_in(document, "subagent_trajectories"):
        thread = str(as_object(child).get("trajectory_id"))
        for own in _chats(fields_of(as_object(child)), model, unread):
            for reply in own.replies.values():
                reply.name += f" of the sub-agent {thread!r}"
                # Our own documents say whether it is a sub-agent's, or a later conversation.
                reply.exchange = reply.exchange or {"thread": thread}
            yield own


def _thread_of(step: JsonObject) -> str | None:
    """Harbor puts the steps of Claude Code's sub-agents among the agent's own, in order of time."""
    extra = _extra_of(step)
    return str(extra.get("agent_id") or _UNNAMED) if extra.get("is_sidechain") else None


def _message(step: JsonObject, name: str) -> JsonObject:
    role = "assistant" if step["source"] == "agent" else step["source"]
    if "message" not in step:
        raise ValueError(f"{name} has no message")
    message = {"role": role, "content": _text(step["message"], name)} | _own_names(step, name)
    if role == "assistant" != message["role"]:
        raise ValueError(f"{name} is the agent's, so its role cannot be {message['role']!r}")
    if reasoning := _typed(step, "reasoning_content", str, name):
        message["reasoning_content"] = reasoning
    if calls := list_in(step, "tool_calls"):
        message["tool_calls"] = [_read_call(fields_of(as_object(call)), name) for call in calls]
    return message


def _read_call(call: JsonObject, name: str) -> JsonObject:
    place = f"a tool call of {name}"
    fields = _all_typed(call, {"tool_call_id": str, "function_name": str}, place)
    arguments = parsed(call.get("arguments", {}))
    if len(fields) < 2 or not isinstance(arguments, dict):
        raise ValueError(
            f"{place} needs a tool_call_id, a function_name and an object of arguments"
        )
    text = _typed(_ours(call), "arguments", str, place)
    if text is None or as_object(parsed(text)) != arguments:
        text = arguments_text(arguments)
    return chat_call(fields["tool_call_id"], fields["function_name"], text)


def _results(step: JsonObject, name: str, unread: set[str]) -> Iterator[JsonObject]:
    """A result of no call is the user's next message, as it is in Harbor's own data sets."""
    for result in list_in(fields_of(as_object(parsed(step.get("observation")))), "results"):
        result = fields_of(as_object(result))
        references = list_in(result, "subagent_trajectory_ref")
        if any(not as_object(one).get("trajectory_id") for one in references):
            unread.add("sub-agents in other files")
        if "content" in result:
            call_id = _typed(result, "source_call_id", str, name)
            own = {"role": "tool", "tool_call_id": call_id} if call_id else {"role": "user"}
            yield own | {"content": _text(result["content"], name)} | _own_names(result, name)


def _reply(step: JsonObject, name: str) -> Reply | None:
    calls = _typed(step, "llm_call_count", int, name)
    if _typed(step, "is_copied_context", bool, name) or calls == 0:
        return None
    ours = _ours(step)
    reply = Reply(
        name,
        model=_typed(step, "model_name", str, name),
        started_at=_time(step, "timestamp", name),
        generation=_all_typed(ours, GENERATION, name),
        exchange=_all_typed(ours, EXCHANGE, name),
    )
    reply.exchange |= without_nulls({"ended_at": _time(ours, "ended_at", name)})
    if not is_reward(reply.exchange.get("reward", 0)):
        raise ValueError(f"the reward of {name} must be a finite number")
    metrics = as_object(parsed(step.get("metrics"))) if calls in (None, 1) else {}
    reply.usage = _all_typed(metrics, dict.fromkeys(COUNTS, int), name)
    if all(metrics.get(key) for key in IDS):
        try:
            reply.prompt_token_ids, reply.token_ids = (read_ids(metrics[key]) for key in IDS)
        except ValueError as error:
            raise ValueError(f"in {name}, {error}") from None
        reply.logprobs = _typed(metrics, "logprobs", list, name)
        if not 0 <= reply.generation.get("stop_tokens", 0) <= len(reply.token_ids):
            raise ValueError(f"the stop_tokens of {name} must count some of its ids")
    if objects(versions := reply.generation.get("weight_versions", [])) != versions:
        raise ValueError(f"the weight_versions of {name} must be objects")
    return reply


def _time(item: JsonObject, key: str, name: str) -> int | None:
    text = _typed(item, key, str, name)
    try:
        return clock.from_iso(text) if text else None
    except ValueError as error:
        raise ValueError(f"in the {key} of {name}, {error}") from None


def _text(content: Any, name: str) -> str | list[JsonObject]:
    if isinstance(content, str):
        return content
    parts = objects(content)
    if parts != content or not all(texts_in({"content": [part]}) for part in parts):
        raise ValueError(f"{name} holds something other than text, such as an image's path")
    return list(map(text_part, texts_in({"content": parts})))


def _own_names(item: JsonObject, name: str) -> JsonObject:
    return _all_typed(_ours(item), dict.fromkeys(("role", "name", "tool_call_id"), str), name)


def _extra_of(item: JsonObject) -> JsonObject:
    return as_object(parsed(item.get("extra")))


def _ours(item: JsonObject) -> JsonObject:
    return as_object(_extra_of(item).get(OURS))


def _typed(item: JsonObject, key: str, kind: Any, place: str) -> Any:
    if not isinstance(value := item.get(key), kind | None):
        raise ValueError(f"the {key} of {place} has the wrong type")
    return value


def _all_typed(item: JsonObject, kinds: dict[str, Any], place: str) -> JsonObject:
    return without_nulls({key: _typed(item, key, kind, place) for key, kind in kinds.items()})
