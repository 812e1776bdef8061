"""Finding the generations in a Chat or Completions response, wherever an engine puts the ids."""

from collections.abc import Callable
from typing import Any

from tokentape.engines.base import Engine
from tokentape.engines.evidence import Report, check_counts, ids_in_pieces, read_logprobs, settle
from tokentape.engines.extras import read_extras
from tokentape.engines.native_messages import read_messages
from tokentape.engines.native_responses import read_responses
from tokentape.model.exchange import EvidenceProblem, Generation, Protocol
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.protocols.choices import choice_count
from tokentape.protocols.completions import prompts_of

_SAMPLING_SETTINGS = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "n", "stop", "stop_token_ids"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "ignore_eos"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias"),
)


def read_generations(
    engine: Engine, protocol: Protocol, request: JsonObject, response: JsonObject
) -> list[Generation]:
    """Return the generations of a whole response, each with its evidence judged."""
    return _READERS[protocol](engine, request, response)


def sampling_settings(request: JsonObject) -> JsonObject:
    return {name: request[name] for name in _SAMPLING_SETTINGS if request.get(name) is not None}


def _read_chat(engine: Engine, request: JsonObject, response: JsonObject) -> list[Generation]:
    extension = as_object(response.get("sglext"))
    all_outputs = extension.get("output_ids")
    generations = _generations(response, choice_count(request))
    for generation, choice in zip(generations, objects(response.get("choices")), strict=True):
        logprobs = as_object(choice.get("logprobs"))
        entries = objects(logprobs.get("content")) + objects(logprobs.get("refusal"))
        pieces = [entry.get("token") for entry in entries]
        report = Report(
            [choice.get("prompt_token_ids"), response.get("prompt_token_ids")],
            [choice.get("token_ids"), choice.get("response_token_ids"), ids_in_pieces(pieces)],
            [entry.get("logprob") for entry in entries],
            pieces,
            (entry.get("bytes") for entry in entries),
        )
        report.prompt_carriers.append(extension.get("input_ids"))
        if isinstance(all_outputs, list):
            report.output_carriers += all_outputs[generation.index : generation.index + 1]
        if entries and all("token_id" in entry for entry in entries):
            report.output_carriers.append([entry["token_id"] for entry in entries])
        generation.message = dict(as_object(choice.get("message")))
        settle(generation, report, ends_on_eos=engine.ends_on_eos)
        read_extras(generation, request, response, choice)
    check_counts(generations, as_object(response.get("usage")))
    return generations


def _read_completions(
    engine: Engine, request: JsonObject, response: JsonObject
) -> list[Generation]:
    prompts = prompts_of(request)
    generations = _generations(response, len(prompts) * choice_count(request))
    for generation, choice in zip(generations, objects(response.get("choices")), strict=True):
        generation.prompt_index = _prompt_index(generation, choice, prompts, choice_count(request))
        prompt = prompts[generation.prompt_index]
        logprobs = as_object(choice.get("logprobs"))
        report = Report(
            [choice.get("prompt_token_ids"), response.get("prompt_token_ids")],
            [choice.get("token_ids")],
            _as_list(logprobs.get("token_logprobs")),
            _as_list(logprobs.get("tokens")),
        )
        if isinstance(prompt, list) and not request.get("truncate_prompt_tokens"):
            report.prompt_carriers.append(prompt)
        text = str(choice.get("text") or "")
        if request.get("echo"):
            _cut_echo(generation, report)
            # Asked for ids, vLLM echoes nothing, and the reply may well begin like the prompt.
            is_echoed = engine.echoes_with_ids or choice.get("token_ids") is None
            text = text.removeprefix(prompt) if isinstance(prompt, str) and is_echoed else text
        if request.get("suffix") or request.get("max_tokens") == 0:
            generation.evidence_problem = EvidenceProblem.NOT_A_SAMPLE
        report.output_carriers.append(ids_in_pieces(report.pieces))
        generation.message = {"role": "assistant", "content": text}
        settle(generation, report, ends_on_eos=engine.ends_on_eos)
        read_extras(generation, request, response, choice)
    check_counts(generations, as_object(response.get("usage")))
    return generations


def _generations(response: JsonObject, expected: int) -> list[Generation]:
    """Start a generation for each choice, with what both protocols say in the same way."""
    choices = objects(response.get("choices"))
    indices = [choice.get("index", 0) for choice in choices]
    is_numbered = all(type(i) is int for i in indices) and sorted(indices) == list(range(expected))
    generations = []
    for position, choice in enumerate(choices):
        index = indices[position] if is_numbered else position
        finish = choice.get("finish_reason")
        stop = choice.get("stop_reason", choice.get("matched_stop"))
        versions = choice.get("weight_versions")
        if versions is None and index == 0:
            versions = as_object(response.get("metadata")).get("weight_versions")
        generations.append(
            Generation(
                index,
                finish_reason=finish if isinstance(finish, str) else None,
                stop_reason=stop if isinstance(stop, int | str) else None,
                weight_versions=objects(versions) or None,
                evidence_problem=None if is_numbered else EvidenceProblem.CHOICES_MALFORMED,
            )
        )
    return generations


def _prompt_index(generation: Generation, choice: JsonObject, prompts: list[Any], n: int) -> int:
    stated = choice.get("prompt_index")
    if stated is not None:
        if type(stated) is int and 0 <= stated < len(prompts):
            return stated
        generation.evidence_problem = EvidenceProblem.CHOICES_MALFORMED
    served = choice.get("prompt_token_ids")
    if len(prompts) > 1 and served and prompts.count(served) == 1:
        return prompts.index(served)
    return min(generation.index // n, len(prompts) - 1)


def _cut_echo(generation: Generation, report: Report) -> None:
    """Remove the prompt's entries from the id list and the logprobs, where they provably are."""
    prompt = next((ids for ids in report.prompt_carriers if ids and isinstance(ids, list)), None)
    if prompt is None:
        return
    size = len(prompt)
    ids, scores = _as_list(report.output_carriers[0]), report.logprobs or []
    # No sampled token lacks a logprob, while the first token of a prompt always does.
    scores_prompt = len(scores) >= size and (scores[0] is None or len(scores) == len(ids) + size)
    ids_hold_prompt = ids[:size] == prompt and len(ids) == len(scores) + size * (not scores_prompt)
    if ids_hold_prompt and scores:
        report.output_carriers[0] = ids[size:]
    if scores_prompt:
        generation.prompt_logprobs = read_logprobs(scores[:size])
        report.logprobs, report.pieces = scores[size:], report.pieces[size:]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


_READERS: dict[Protocol, Callable[[Engine, JsonObject, JsonObject], list[Generation]]] = {
    Protocol.CHAT: _read_chat,
    Protocol.COMPLETIONS: _read_completions,
    Protocol.MESSAGES: read_messages,
    Protocol.RESPONSES: read_responses,
}
