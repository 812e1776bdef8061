"""Finding the generation in a Messages response. Stock engines put no ids there, but others do."""

import json

from tokentape.engines.base import Engine
from tokentape.engines.evidence import Report, check_counts, settle
from tokentape.model.exchange import Generation
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.protocols.translating import assistant_message, chat_call

_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}
_PROMPT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


def read_messages(engine: Engine, _request: JsonObject, response: JsonObject) -> list[Generation]:
    if not isinstance(response.get("content"), list):
        return []
    # vLLM leaves the reason out when it aborts a request.
    reason = response.get("stop_reason", "abort")
    stop, logprobs = response.get("stop_sequence"), response.get("logprobs")
    generation = Generation(
        finish_reason=_FINISH_REASONS.get(reason, reason) if isinstance(reason, str) else None,
        stop_reason=stop if isinstance(stop, str) else None,
        message=_message(objects(response["content"])),
    )
    report = Report(
        [response.get("prompt_token_ids")],
        [response.get("token_ids")],
        logprobs if isinstance(logprobs, list) else None,
    )
    settle(generation, report, ends_on_eos=engine.ends_on_eos)
    check_counts([generation], _chat_usage(as_object(response.get("usage"))))
    return [generation]


def _message(blocks: list[JsonObject]) -> JsonObject:
    """Return what Chat can hold of a reply. The response itself keeps the other blocks."""
    reasoning, text = (
        "".join(str(block.get(kind) or "") for block in blocks if block.get("type") == kind)
        for kind in ("thinking", "text")
    )
    calls = [
        chat_call(
            str(block.get("id") or ""),
            str(block.get("name") or ""),
            json.dumps(block.get("input") or {}, ensure_ascii=False),
        )
        for block in blocks
        if block.get("type") == "tool_use"
    ]
    return assistant_message(reasoning, text, calls)


def _chat_usage(usage: JsonObject) -> JsonObject:
    counts = [usage[name] for name in _PROMPT_COUNTS if isinstance(usage.get(name), int)]
    return {"prompt_tokens": sum(counts) or None, "completion_tokens": usage.get("output_tokens")}
