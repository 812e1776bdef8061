"""Finding the generations in a response.

A gateway can hide which engine is behind it, so every adapter's own fields are looked for.
"""

from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from tokentape.engines.base import NO_EXTRAS, Engine, Extras, OwnFields, RouteRequest
from tokentape.engines.evidence import (
    Report,
    check_counts,
    ids_in_pieces,
    likeliest,
    read_ids,
    read_logprobs,
    settle,
)
from tokentape.engines.native import read_messages, read_responses
from tokentape.engines.registry import ENGINES
from tokentape.engines.sampling import problem_of, settings_of
from tokentape.engines.token_calls import EVIDENCE
from tokentape.model.exchange import (
    IMAGES_NOTE,
    RESUME_NOTE,
    EvidenceProblem,
    Generation,
    Protocol,
    TokenIds,
)
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.protocols.choices import choice_count
from tokentape.protocols.completions import prompts_of
from tokentape.protocols.replies import first_choice

_NATIVE_READERS = {Protocol.MESSAGES: read_messages, Protocol.RESPONSES: read_responses}

MISREAD = (ValueError, TypeError, LookupError, AttributeError, EOFError, OverflowError)
"""What reading raises where a response is not as its engine's should be."""


class _Choice(NamedTuple):
    generation: Generation
    fields: JsonObject
    own: list[OwnFields]


def read_generations(
    engine: Engine,
    protocol: Protocol,
    request: JsonObject,
    response: JsonObject,
    extras: Extras = NO_EXTRAS,
) -> list[Generation]:
    """Return the generations of a whole response, each with its evidence judged."""
    if protocol in _NATIVE_READERS:
        generations = _NATIVE_READERS[protocol](engine, request, response)
    else:
        generations = _read_choices(engine, protocol, request, response, extras)
    if problem := problem_of(request):
        for generation in generations:
            generation.evidence_problem = problem
    return generations


def _read_choices(
    engine: Engine, protocol: Protocol, request: JsonObject, response: JsonObject, extras: Extras
) -> list[Generation]:
    is_chat = protocol is Protocol.CHAT
    prompts = [] if is_chat else prompts_of(request)
    choices = _choices(response, (1 if is_chat else len(prompts)) * choice_count(request))
    for choice in choices:
        if is_chat:
            _read_chat(engine, response, choice)
            engine.judge_end(choice.generation, request, response, choice.fields)
        else:
            _read_completion(engine, request, prompts, response, choice)
    generations = [choice.generation for choice in choices]
    check_counts(generations, as_object(response.get("usage")))
    for choice in choices:
        if choice.generation.prompt_token_ids is None or choice.generation.token_ids is None:
            continue
        # If they do not line up they stay unset, and the ids and logprobs are none the worse.
        with suppress(*MISREAD):
            _read_top(request, choice, extras.top_logprobs)
        with suppress(*MISREAD):
            _read_experts(request, choice, extras)
        with suppress(*MISREAD):
            _read_sampling_mask(choice)
    return generations


def sampling_settings(engine: Engine, request: JsonObject, response: JsonObject) -> JsonObject:
    """Return the request's own, and the model's defaults where the token route has sent them."""
    defaults = as_object(as_object(first_choice(response).get(EVIDENCE)).get("defaults"))
    return defaults | settings_of(
        request,
        obeys_strict=EVIDENCE not in request,
        constrains_every_call=engine.constrains_every_call(),
    )


def route_notes(response: JsonObject) -> JsonObject:
    """Return what the token route says of aborts and images, as an exchange's notes."""
    given = [as_object(choice.get(EVIDENCE)) for choice in objects(response.get("choices"))]
    seams = [evidence.get("seams", []) for evidence in given]
    reason, detail = next((e["gave_up"] for e in given if "gave_up" in e), (None, None))
    note = {"seams": seams, "gave_up": reason, "detail": detail}
    notes: JsonObject = {RESUME_NOTE: note} if reason or any(seams) else {}
    if added := next((e["added"] for e in given if "added" in e), None):
        notes[IMAGES_NOTE] = {"added": added}
    return notes


def _read_chat(engine: Engine, response: JsonObject, read: _Choice) -> None:
    generation, choice, own_fields = read
    logprobs = as_object(choice.get("logprobs"))
    entries = objects(logprobs.get("content")) + objects(logprobs.get("refusal"))
    pieces = [entry.get("token") for entry in entries]
    report = Report(
        [choice.get("prompt_token_ids"), response.get("prompt_token_ids")],
        [choice.get("token_ids"), ids_in_pieces(pieces)],
        [entry.get("logprob") for entry in entries],
        pieces,
        (entry.get("bytes") for entry in entries),
    )
    for own in own_fields:
        report.prompt_carriers.append(own.prompt_ids)
        report.output_carriers += own.output_ids
        if own.logprobs:
            report.logprobs, report.pieces = _as_list(own.logprobs), _as_list(own.pieces)
    if entries and all("token_id" in entry for entry in entries):
        report.output_carriers.append([entry["token_id"] for entry in entries])
    generation.message = dict(as_object(choice.get("message")))
    settle(generation, report, ends_on_eos=engine.ends_on_eos)


def _read_completion(
    engine: Engine, request: JsonObject, prompts: list[Any], response: JsonObject, read: _Choice
) -> None:
    generation, choice, _ = read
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
        is_alone = len(objects(response.get("choices"))) == 1
        count = as_object(response.get("usage")).get("completion_tokens") if is_alone else None
        _cut_echo(generation, report, count)
        # Asked for ids, vLLM echoes nothing, and the reply may well begin like the prompt.
        is_echoed = engine.echoes_with_ids or choice.get("token_ids") is None
        text = text.removeprefix(prompt) if isinstance(prompt, str) and is_echoed else text
    if request.get("suffix") or request.get("max_tokens") == 0:
        generation.evidence_problem = EvidenceProblem.NOT_A_SAMPLE
    report.output_carriers.append(ids_in_pieces(report.pieces))
    generation.message = {"role": "assistant", "content": text}
    settle(generation, report, ends_on_eos=engine.ends_on_eos)


def _choices(response: JsonObject, expected: int) -> list[_Choice]:
    """Start a generation for each choice, with what both protocols say in the same way."""
    choices = objects(response.get("choices"))
    indices = [choice.get("index", 0) for choice in choices]
    is_numbered = (
        all(type(i) is int for i in indices)
        and len(indices) == expected
        and sorted(indices) == list(range(len(indices)))
    )
    started = []
    for position, choice in enumerate(choices):
        index = indices[position] if is_numbered else position
        finish = choice.get("finish_reason")
        own = [adapter.own_fields(response, choice, index) for adapter in ENGINES.values()]
        own += [RouteRequest.own_fields(choice)] if EVIDENCE in choice else []
        stops = (fields.stop for fields in own if isinstance(fields.stop, int | str))
        versions = (objects(fields.weight_versions) for fields in own)
        generation = Generation(
            index,
            finish_reason=finish if isinstance(finish, str) else None,
            stop_reason=next(stops, None),
            weight_versions=next(filter(None, versions), None),
            evidence_problem=None if is_numbered else EvidenceProblem.CHOICES_MALFORMED,
        )
        started.append(_Choice(generation, choice, own))
    return started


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


def _cut_echo(generation: Generation, report: Report, sampled_count: object) -> None:
    """Remove the prompt's entries from the id list and the logprobs, where they provably are."""
    prompt = next((ids for ids in report.prompt_carriers if ids and isinstance(ids, list)), None)
    if prompt is None:
        return
    size = len(prompt)
    ids, scores = _as_list(report.output_carriers[0]), report.logprobs or []
    # No sampled token lacks a logprob, while the first token of a prompt always does.
    scores_prompt = len(scores) >= size and (scores[0] is None or len(scores) == len(ids) + size)
    if not scores_prompt and len(scores) == len(ids) and ids[:size] == prompt:
        # The reply may begin like its prompt. Only a count of the sampled tokens can tell.
        scores_prompt = sampled_count == len(ids) - size
        if not scores_prompt and sampled_count != len(ids):
            generation.evidence_problem = EvidenceProblem.ECHO_AMBIGUOUS
    ids_hold_prompt = ids[:size] == prompt and len(ids) == len(scores) + size * (not scores_prompt)
    if ids_hold_prompt and scores:
        report.output_carriers[0] = ids[size:]
    if scores_prompt:
        generation.prompt_logprobs = read_logprobs(scores[:size])
        report.logprobs, report.pieces = scores[size:], report.pieces[size:]


def _read_top(request: JsonObject, read: _Choice, wanted: int) -> None:
    generation, choice, own = read
    output = _ids(generation.token_ids)
    scored = next((fields.top_logprobs for fields in own if fields.top_logprobs), ())
    rows = [[(token_id, logprob) for logprob, token_id, *_ in row] for row in scored]
    rows = (rows or _top_rows(request, choice, wanted))[-len(output) :]
    if len(rows) == len(output) and any(rows):
        shape = (len(rows), max(map(len, rows)))
        ids, logprobs = np.full(shape, -1, np.int32), np.full(shape, np.nan)
        for position, row in enumerate(rows):
            ids[position, : len(row)] = [token_id for token_id, _ in row]
            logprobs[position, : len(row)] = read_logprobs([logprob for _, logprob in row])
        generation.top_token_ids, generation.top_logprobs = ids, logprobs


def _read_experts(request: JsonObject, read: _Choice, extras: Extras) -> None:
    generation = read.generation
    # Beside a stream's choices stand those of whichever began first.
    is_unowned = request.get("stream") and choice_count(request) * len(prompts_of(request)) > 1
    for own in read.own if extras.experts_per_token else ():
        if own.routed_experts and not (own.are_experts_shared and is_unowned):
            length = len(_ids(generation.prompt_token_ids)) + len(_ids(generation.token_ids))
            experts = own.routed_experts(extras)
            if experts.ndim == 3 and len(experts) == length - 1 - own.first_routed:
                generation.routed_experts = experts.astype(np.int16)


def _read_sampling_mask(read: _Choice) -> None:
    rows = next((own.sampling_mask for own in read.own if own.sampling_mask), None)
    if rows is None:
        return
    sampled = _ids(read.generation.token_ids).tolist()
    if all(token in row for token, row in zip(sampled, rows, strict=True)):
        ends = np.cumsum(list(map(len, rows)))
        flat = read_ids(list(chain.from_iterable(rows)))
        read.generation.sampling_mask_ids = np.insert(flat, ends, -1)


def _ids(ids: TokenIds | None) -> TokenIds:
    assert ids is not None
    return ids


def _top_rows(request: JsonObject, choice: JsonObject, wanted: int) -> list[list[tuple[Any, Any]]]:
    """Return each position's ids with their logprobs. Tokens that come without ids give none."""
    logprobs = as_object(choice.get("logprobs"))
    entries = logprobs.get("content")
    if entries and as_object(entries[0]).get("top_logprobs"):
        rows = [{top["token"]: top["logprob"] for top in e["top_logprobs"]} for e in entries]
        count, sampled = request.get("top_logprobs"), [entry["token"] for entry in entries]
    else:
        rows, count = objects(logprobs.get("top_logprobs")), request.get("logprobs")
        sampled = [None] * len(rows)
    # With that field they are the tokens that the caller has listed.
    if not (rows and count and ids_in_pieces(list(rows[0]))) or request.get("logprob_token_ids"):
        return []
    count = min(count, wanted or count)
    return [likeliest(row, count, token) for row, token in zip(rows, sampled, strict=True)]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
