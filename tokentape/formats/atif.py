"""Harbor's Agent Trajectory Interchange Format.

Its models refuse fields that they do not know, so ours stand under `extra.tokentape`.
"""

import json
from typing import Any

from tokentape.engines.samples import COUNTS, Sample
from tokentape.formats.openai_chat import Conversation, Settings, arguments_of, text_conversations
from tokentape.formats.selection import Material
from tokentape.model import clock
from tokentape.model.exchange import are_known
from tokentape.model.jsonio import JsonObject, fields_set, without_nulls
from tokentape.model.messages import (
    any_reasoning,
    arguments_text,
    calls_of,
    name_and_arguments,
    texts_in,
    with_call_ids,
)

VERSION = "ATIF-v1.8"

OURS = "tokentape"
_SOURCES = {"system": "system", "developer": "system", "assistant": "agent"}
GENERATION: dict[str, Any] = {
    "finish_reason": str,
    "stop_reason": int | str,
    "stop_tokens": int,
    "weight_versions": list,
}
EXCHANGE: dict[str, Any] = {
    **dict.fromkeys(("engine", "base_model", "logprobs_mode", "thread", "purpose"), str),
    **dict.fromkeys(("sampling", "metadata"), dict),
    "reward": float | int,
}
IDS = ("prompt_token_ids", "completion_token_ids")


def atif_rows(given: Material) -> list[JsonObject]:
    """The agent's first conversation is the root. Sub-agents and later ones are embedded in it."""
    info = given.source.trajectory
    kept = list(text_conversations(given.source, given.wanted, given.left_out))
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
    root["extra"] = {OURS: {name: getattr(info, name) for name in names}}
    return [root | ({"subagent_trajectories": iter(others)} if others else {})]


def _document(conversation: Conversation) -> JsonObject:
    steps: list[JsonObject] = []
    for at, message in enumerate(with_call_ids(conversation.messages)):
        if message.get("role") == "tool" and steps and steps[-1]["source"] == "agent":
            results = steps[-1].setdefault("observation", {"results": []})["results"]
            results.append(_result(message, steps[-1]))
        else:
            steps.append({"step_id": len(steps) + 1} | _step(message, conversation.trained.get(at)))
    model, tools, arguments = Settings.of(conversation.last)
    agent = {
        **dict.fromkeys(("name", "version"), "unknown"),
        "model_name": model,
        "tool_definitions": json.loads(tools) or None,
        "extra": _extra({"chat_template_kwargs": arguments} if arguments else {}),
    }
    counts = [step["metrics"] for step in steps if "metrics" in step]
    totals = {
        f"total_{name}": sum(metrics[name] for metrics in counts)
        for name in COUNTS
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
        ours |= {name: getattr(generation, name) for name in GENERATION}
        ours |= {name: getattr(exchange, name) for name in EXCHANGE}
        ours |= {"engine": sample.engine.name, "ended_at": clock.to_iso(exchange.ended_at)}
    return without_nulls(step | {"extra": _extra(ours)})


def _metrics(sample: Sample) -> JsonObject:
    """Only ids that are proved exact are written, since ATIF cannot say that they are not."""
    generation = sample.generation
    prompt, output, logprobs = (
        generation.prompt_token_ids,
        generation.token_ids,
        generation.logprobs,
    )
    if not generation.has_exact_ids or prompt is None or output is None:
        return sample.usage
    metrics = sample.counts | dict(zip(IDS, (prompt, output), strict=True))
    is_scored = logprobs is not None and len(logprobs) == len(output) and are_known(logprobs).all()
    return metrics | ({"logprobs": logprobs} if is_scored else {})


def _content(message: JsonObject) -> str | list[JsonObject]:
    texts = texts_in(message)
    return [{"type": "text", "text": t} for t in texts] if len(texts) > 1 else "".join(texts)


def _call(call: JsonObject) -> JsonObject:
    """ATIF's arguments are an object, so the model's own spelling of them stands beside it."""
    name, given = name_and_arguments(call)
    arguments = arguments_of(call) or {}
    is_usual = not isinstance(given, str) or given == arguments_text(arguments)
    written = {"tool_call_id": str(call["id"]), "function_name": name, "arguments": arguments}
    return written | ({} if is_usual else {"extra": {OURS: {"arguments": given}}})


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
    return {OURS: filled} if filled else None
