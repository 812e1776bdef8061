"""Harbor's Agent Trajectory Interchange Format, out and in.

Its models refuse fields that they do not know, so ours stand under `extra.tokentape`.
"""

import json
import math
from collections.abc import Iterator
from typing import Any

from tokentape.engines.evidence import read_ids
from tokentape.engines.samples import Sample
from tokentape.formats.conversations import fields_of, list_in, parsed, read_tools
from tokentape.formats.dump import Chat, Reply
from tokentape.formats.openai_chat import Conversation, conversations, why_not_text
from tokentape.formats.selection import Material
from tokentape.model import clock
from tokentape.model.exchange import are_known
from tokentape.model.jsonio import JsonObject, as_object, fields_set, objects, without_nulls
from tokentape.model.messages import (
    any_reasoning,
    calls_of,
    name_and_arguments,
    texts_in,
    with_call_ids,
)
from tokentape.protocols.translating import chat_call, text_part

VERSION = "ATIF-v1.8"

_OURS = "tokentape"
_SOURCES = {"system": "system", "developer": "system", "assistant": "agent"}
_GENERATION: dict[str, Any] = {
    "finish_reason": str,
    "stop_reason": int | str,
    "stop_tokens": int,
    "weight_versions": list,
}
_EXCHANGE: dict[str, Any] = {
    **dict.fromkeys(("engine", "base_model", "logprobs_mode", "thread", "purpose"), str),
    **dict.fromkeys(("sampling", "metadata"), dict),
    "reward": float | int,
}
_IDS = ("prompt_token_ids", "completion_token_ids")
_COUNTS = ("prompt_tokens", "completion_tokens")


def atif_rows(given: Material) -> list[JsonObject]:
    """The agent's first conversation is the root. Sub-agents and later ones are embedded in it."""
    info, kept = given.source.trajectory, []
    for conversation in conversations(given.source, given.wanted, given.left_out):
        if reason := why_not_text(conversation):
            given.left_out[reason] += 1
        else:
            kept.append(conversation)
    if not kept:
        return []
    kept.sort(key=lambda one: bool(one.last.exchange.thread or one.last.exchange.purpose))
    root, *others = documents = [_document(conversation) for conversation in kept]
    for number, (document, conversation) in enumerate(zip(others, kept[1:], strict=True), 1):
        document["trajectory_id"] = f"{info.id}/{number}"
        if conversation.last.exchange.thread:
            _refer_to(document, [one for one in documents if one is not document])
    root |= {"session_id": info.id, "trajectory_id": info.id, "steps": iter(root["steps"])}
    names = ("revision", "run", "group", "reward", "metrics", "metadata", "has_gap")
    root["extra"] = {_OURS: {name: getattr(info, name) for name in names}}
    return [root | ({"subagent_trajectories": iter(others)} if others else {})]


def _document(conversation: Conversation) -> JsonObject:
    steps: list[JsonObject] = []
    for at, message in enumerate(with_call_ids(conversation.messages)):
        if message.get("role") == "tool" and steps and steps[-1]["source"] == "agent":
            results = steps[-1].setdefault("observation", {"results": []})["results"]
            results.append(_result(message, steps[-1]))
        else:
            steps.append({"step_id": len(steps) + 1} | _step(message, conversation.trained.get(at)))
    request = conversation.last.chat_request
    agent = {
        **dict.fromkeys(("name", "version"), "unknown"),
        "model_name": conversation.last.exchange.model,
        "tool_definitions": objects(request.get("tools")) or None,
        "extra": _extra(fields_set(request, "chat_template_kwargs")),
    }
    counts = [step["metrics"] for step in steps if "metrics" in step]
    totals = {
        f"total_{name}": sum(metrics[name] for metrics in counts)
        for name in _COUNTS
        if counts and all(name in metrics for metrics in counts)
    }
    final = totals | {"total_steps": len(steps)}
    document = {"schema_version": VERSION, "agent": without_nulls(agent), "steps": steps}
    return document | {"final_metrics": final}


def _step(message: JsonObject, sample: Sample | None) -> JsonObject:
    role = str(message.get("role"))
    source = _SOURCES.get(role, "user")
    step: JsonObject = {"source": source, "message": _content(message)}
    ours = fields_set(message, "name", "tool_call_id")
    ours |= {} if role in (source, "assistant") else {"role": role}
    if source == "agent":
        reasoning = any_reasoning(message) or any_reasoning(sample.reply if sample else {})
        step["reasoning_content"] = reasoning or None
        step["tool_calls"] = list(map(_call, calls_of(message))) or None
        step["is_copied_context"] = None if sample else True
    if sample:
        exchange, generation = sample
        step |= {"timestamp": clock.to_iso(exchange.started_at), "llm_call_count": 1}
        step["metrics"] = _metrics(sample) or None
        ours |= {name: getattr(generation, name) for name in _GENERATION}
        ours |= {name: getattr(exchange, name) for name in _EXCHANGE}
        ours |= {"engine": sample.engine.name, "ended_at": clock.to_iso(exchange.ended_at)}
    return without_nulls(step | {"extra": _extra(ours)})


def _metrics(sample: Sample) -> JsonObject:
    """Only ids that are proved exact are written, since ATIF cannot say that they are not."""
    exchange, generation = sample
    prompt, output, logprobs = (
        generation.prompt_token_ids,
        generation.token_ids,
        generation.logprobs,
    )
    if not generation.has_exact_ids or prompt is None or output is None:
        usage = as_object(as_object(exchange.response).get("usage"))
        is_own = len(exchange.generations) == 1
        return {name: usage[name] for name in _COUNTS if is_own and type(usage.get(name)) is int}
    metrics = dict(zip((*_COUNTS, *_IDS), (len(prompt), len(output), prompt, output), strict=True))
    is_scored = logprobs is not None and len(logprobs) == len(output) and are_known(logprobs).all()
    return metrics | ({"logprobs": logprobs} if is_scored else {})


def _content(message: JsonObject) -> str | list[JsonObject]:
    texts = texts_in(message)
    return list(map(text_part, texts)) if len(texts) > 1 else "".join(texts)


def _call(call: JsonObject) -> JsonObject:
    """ATIF's arguments are an object, so the model's own spelling of them stands beside it."""
    name, given = name_and_arguments(call)
    value = parsed(given)
    arguments = value if isinstance(value, dict) else {}
    is_usual = not isinstance(given, str) or given == _spelled(arguments)
    written = {"tool_call_id": str(call["id"]), "function_name": name, "arguments": arguments}
    return written | ({} if is_usual else {"extra": {_OURS: {"arguments": given}}})


def _result(message: JsonObject, step: JsonObject) -> JsonObject:
    call_id, ours = message.get("tool_call_id"), fields_set(message, "name")
    if all(call["tool_call_id"] != call_id for call in step.get("tool_calls", ())):
        call_id, ours = None, ours | {"role": "tool", "tool_call_id": call_id}
    result = {"source_call_id": call_id, "content": _content(message), "extra": _extra(ours)}
    return without_nulls(result)


def _refer_to(child: JsonObject, parents: list[JsonObject]) -> None:
    """A sub-agent belongs to the one tool call that has its task as an argument."""
    tasks = [
        text.strip()
        for step in child["steps"]
        if step["source"] == "user"
        for text in texts_in({"content": step["message"]})
    ]
    found = [
        (step, call["tool_call_id"])
        for parent in parents
        for step in parent["steps"]
        for call in step.get("tool_calls", ())
        if any(isinstance(v, str) and v and v.strip() in tasks for v in call["arguments"].values())
    ]
    for step, call_id in found if len(found) == 1 else ():
        results = step.setdefault("observation", {"results": []})["results"]
        if all(result.get("source_call_id") != call_id for result in results):
            results.append({"source_call_id": call_id})
        result = next(result for result in results if result.get("source_call_id") == call_id)
        reference = {"trajectory_id": child["trajectory_id"]}
        result.setdefault("subagent_trajectory_ref", []).append(reference)


def _extra(ours: JsonObject) -> JsonObject | None:
    filled = {name: value for name, value in ours.items() if value not in (None, {})}
    return {_OURS: filled} if filled else None


def _spelled(arguments: JsonObject) -> str:
    return json.dumps(arguments, ensure_ascii=False)


def read_atif(
    document: JsonObject, defaults: JsonObject, unread: set[str]
) -> tuple[JsonObject, list[Chat]]:
    """Return a document's labels and conversations. Raise ValueError, naming the cause."""
    ours = fields_of(_ours(document))
    labels = fields_set(defaults, "run", "group") | ours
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
    chat, is_known = Chat(request, [], {}), True
    given = map(parsed, steps) if isinstance(steps, Iterator) else list_in(document, "steps")
    for number, step in enumerate(map(fields_of, map(as_object, given)), 1):
        name, source = f"step {number}", step.get("source")
        if source not in ("system", "user", "agent"):
            raise ValueError(f"{name} needs a source, one of: system, user, agent")
        if as_object(_extra_of(step).get("context_management")).get("boundary"):
            yield chat
            # Agents differ in what they keep, so from here only ids show what the model saw.
            chat, is_known = Chat(request, [], {}), False
        else:
            chat.messages.append(_message(step, name))
        if source == "agent" and (reply := _reply(step, name)):
            if len(chat.messages) > 1 and (is_known or reply.prompt_token_ids is not None):
                chat.replies[len(chat.messages) - 1] = reply
            else:
                unread.add("agent steps whose context is not known")
        chat.messages += _results(step, name, unread)
    yield chat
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


def _message(step: JsonObject, name: str) -> JsonObject:
    role = "assistant" if step["source"] == "agent" else step["source"]
    if "message" not in step:
        raise ValueError(f"{name} has no message")
    message = {"role": role, "content": _text(step["message"], name)} | _own_names(step, name)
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
    spelled = _typed(_ours(call), "arguments", str, place)
    if spelled is None or as_object(parsed(spelled)) != arguments:
        spelled = _spelled(arguments)
    return chat_call(fields["tool_call_id"], fields["function_name"], spelled)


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
    ours, timestamp = _ours(step), _typed(step, "timestamp", str, name)
    reply = Reply(
        name,
        model=_typed(step, "model_name", str, name),
        started_at=clock.from_iso(timestamp) if timestamp else None,
        generation=_all_typed(ours, _GENERATION, name),
        exchange=_all_typed(ours, _EXCHANGE, name),
    )
    if ended_at := _typed(ours, "ended_at", str, name):
        reply.exchange["ended_at"] = clock.from_iso(ended_at)
    if not math.isfinite(reply.exchange.get("reward", 0)):
        raise ValueError(f"the reward of {name} must be a finite number")
    metrics = as_object(parsed(step.get("metrics"))) if calls in (None, 1) else {}
    reply.usage = _all_typed(metrics, dict.fromkeys(_COUNTS, int), name)
    if all(metrics.get(key) for key in _IDS):
        try:
            reply.prompt_token_ids, reply.token_ids = (read_ids(metrics[key]) for key in _IDS)
        except ValueError as error:
            raise ValueError(f"in {name}, {error}") from None
        reply.logprobs = _typed(metrics, "logprobs", list, name)
        if not 0 <= reply.generation.get("stop_tokens", 0) <= len(reply.token_ids):
            raise ValueError(f"the stop_tokens of {name} must count some of its ids")
    if objects(versions := reply.generation.get("weight_versions", [])) != versions:
        raise ValueError(f"the weight_versions of {name} must be objects")
    return reply


def _text(content: Any, name: str) -> str | list[JsonObject]:
    if isinstance(content, str):
        return content
    parts = objects(content)
    if parts != content or any(not isinstance(part.get("text"), str) for part in parts):
        raise ValueError(f"{name} holds something other than text, such as an image's path")
    return [text_part(part["text"]) for part in parts]


def _own_names(item: JsonObject, name: str) -> JsonObject:
    return _all_typed(_ours(item), dict.fromkeys(("role", "name", "tool_call_id"), str), name)


def _extra_of(item: JsonObject) -> JsonObject:
    return as_object(parsed(item.get("extra")))


def _ours(item: JsonObject) -> JsonObject:
    return as_object(_extra_of(item).get(_OURS))


def _typed(item: JsonObject, key: str, kind: Any, place: str) -> Any:
    if not isinstance(value := item.get(key), kind | None):
        raise ValueError(f"the {key} of {place} has the wrong type")
    return value


def _all_typed(item: JsonObject, kinds: dict[str, Any], place: str) -> JsonObject:
    return without_nulls({key: _typed(item, key, kind, place) for key, kind in kinds.items()})
