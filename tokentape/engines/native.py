"""Finding the generations in a reply from an upstream's own Responses or Messages route."""

from itertools import pairwise
from typing import Any

from tokentape.engines.base import Engine
from tokentape.engines.evidence import Report, check_counts, ids_in_pieces, settle
from tokentape.model.exchange import EvidenceProblem, Exchange, Generation, Protocol
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.model.messages import arguments_text
from tokentape.protocols.responses import chat_messages, convertible, reply_message
from tokentape.protocols.translating import assistant_message, chat_call

_FINISHES = {"cancelled": "abort", "failed": "error"}


def read_responses(engine: Engine, request: JsonObject, response: JsonObject) -> list[Generation]:
    """Return the generations in the order in which they were sampled, each judged."""
    if not isinstance(response.get("output"), list):
        return []
    output = [as_object(item) for item in response["output"]]
    entries = objects(response.get("token_generations"))
    spans = output_indices(response)
    is_sound = response.get("token_generations") is None or _covers(response)
    generations = []
    for index, span in enumerate(spans):
        items = [output[at] for at in span]
        generation = Generation(index, message=reply_message(items))
        generation.finish_reason = _finish(generation, response, is_last=index == len(spans) - 1)
        report = _in_text(items)
        if len(spans) == 1:
            _add_raw_messages(generation, report, response)
        if not is_sound:
            generation.evidence_problem = EvidenceProblem.CHOICES_MALFORMED
        elif entries:
            _add_entry(report, entries[index])
        # vLLM says `completed` after a stop string and after an abort too, so no EOS is proved.
        settle(generation, report)
        generations.append(generation)
    _check_counts(generations, as_object(response.get("usage")))
    return generations


def output_indices(response: JsonObject) -> list[list[int]]:
    """Return, for each generation, the indices of the output items that it wrote."""
    if _covers(response):
        return [entry.get("output_indices") or [] for entry in response["token_generations"]]
    output = response.get("output")
    return [list(range(len(output))) if isinstance(output, list) else []]


def turns_before(exchange: Exchange, generation: Generation) -> list[JsonObject]:
    """Return the Chat messages that came between the request and this generation.

    They are the earlier generations of its response, each with what the server's tools answered.
    """
    if exchange.protocol is not Protocol.RESPONSES or not generation.index:
        return []
    response = as_object(exchange.response)
    output = objects(response.get("output"))
    starts = [span[0] if span else len(output) for span in output_indices(response)]
    earlier, turns = exchange.generations[: generation.index], []
    for before, (start, end) in zip(earlier, pairwise(starts), strict=False):
        said = chat_messages(convertible(output[start:end]))
        turns += [before.message, *(message for message, _ in said if message["role"] == "tool")]
    return turns


def _covers(response: JsonObject) -> bool:
    """Whether `token_generations` accounts, in order, for all output but server-side results."""
    entries, output = response.get("token_generations"), response.get("output")
    if not entries or objects(entries) != entries or not isinstance(output, list):
        return False
    spans = [entry.get("output_indices") or [] for entry in entries]
    if not all(isinstance(span, list) for span in spans) or not all(spans[:-1]):
        return False
    claimed = [at for span in spans for at in span]
    written = {at for at, item in enumerate(output) if not _is_result(as_object(item))}
    return (
        all(type(at) is int and 0 <= at < len(output) for at in claimed)
        and claimed == sorted(set(claimed))
        and written <= set(claimed)
    )


def _is_result(item: JsonObject) -> bool:
    return str(item.get("type")).endswith("_output")


def _finish(generation: Generation, response: JsonObject, *, is_last: bool) -> str | None:
    status = response.get("status", "completed") if is_last else "completed"
    if status == "completed":
        return "tool_calls" if generation.message.get("tool_calls") or not is_last else "stop"
    if status == "incomplete":
        reason = as_object(response.get("incomplete_details")).get("reason")
        return "content_filter" if reason == "content_filter" else "length"
    return _FINISHES.get(str(status))


def _in_text(items: list[JsonObject]) -> Report:
    """Start a report from the logprobs on the text parts, which every server may give."""
    parts = (part for item in items for part in objects(item.get("content")))
    scored = [entry for part in parts for entry in objects(part.get("logprobs"))]
    pieces = [entry.get("token") for entry in scored]
    logprobs = [entry.get("logprob") for entry in scored]
    return Report([], [], logprobs, pieces, [entry.get("bytes") for entry in scored])


def _add_raw_messages(generation: Generation, report: Report, response: JsonObject) -> None:
    """Read vLLM's `input_messages` and `output_messages`."""
    prompts, outputs = (
        [message["tokens"] for message in objects(response.get(key)) if "tokens" in message]
        for key in ("input_messages", "output_messages")
    )
    if len(prompts) > 1 or len(outputs) > 1 or (outputs and _ran_tools(response)):
        # Several model calls, with nothing to say which ids were sampled after which.
        generation.evidence_problem = EvidenceProblem.CHOICES_MALFORMED
        return
    report.prompt_carriers += prompts
    report.output_carriers += outputs
    if not outputs and not response.get("token_generations"):
        report.output_carriers.append(ids_in_pieces(report.pieces))


def _ran_tools(response: JsonObject) -> bool:
    kinds = {str(item.get("type")) for item in objects(response["output"])}
    return bool(kinds - {"reasoning", "message", "function_call", "custom_tool_call"})


def _add_entry(report: Report, entry: JsonObject) -> None:
    tokens: list[Any] = entry.get("output_tokens") or []
    tokens = [as_object(token) for token in tokens] if isinstance(tokens, list) else [{}]
    report.prompt_carriers.append(entry.get("prompt_token_ids"))
    report.output_carriers += [entry.get("token_ids"), [token.get("token_id") for token in tokens]]
    logprobs = [token.get("logprob") for token in tokens]
    if all(logprob is None for logprob in logprobs):
        logprobs = entry.get("compact_logprobs") or []
    if logprobs and isinstance(logprobs, list):
        report.logprobs, report.piece_bytes = logprobs, []
        report.pieces = [token.get("text") for token in tokens]


def _check_counts(generations: list[Generation], usage: JsonObject) -> None:
    counts = {"completion_tokens": usage.get("output_tokens")}
    if len(generations) == 1:
        # Over several model calls, servers differ in what they count as input.
        counts["prompt_tokens"] = usage.get("input_tokens")
    check_counts(generations, counts)


_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}
_PROMPT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
"""Messages counts apart what came from the cache or went into it."""


def read_messages(engine: Engine, _request: JsonObject, response: JsonObject) -> list[Generation]:
    """Stock engines put no ids there, but others do."""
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
    check_counts([generation], chat_usage(as_object(response.get("usage"))))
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
            arguments_text(block.get("input") or {}),
        )
        for block in blocks
        if block.get("type") == "tool_use"
    ]
    return assistant_message(reasoning, text, calls)


def chat_usage(usage: JsonObject) -> JsonObject:
    """Give the usage of Messages or Responses under Chat's names."""
    counts = [n for name in _PROMPT_COUNTS if type(n := usage.get(name)) is int and n >= 0]
    return {"prompt_tokens": sum(counts) or None, "completion_tokens": usage.get("output_tokens")}
