"""Judging what an engine reported about one generation. Ids and logprobs are judged apart."""

import array
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np

from tokentape.model.exchange import (
    NATURAL_FINISHES,
    EvidenceProblem,
    Generation,
    Logprobs,
    TokenIds,
    are_known,
)
from tokentape.model.jsonio import JsonObject


@dataclass(slots=True)
class Report:
    """The evidence for one generation as it stood in the response, not yet checked."""

    prompt_carriers: list[Any] = field(default_factory=list)
    """Every place that may hold the prompt's ids. Those that do must agree."""
    output_carriers: list[Any] = field(default_factory=list)
    logprobs: list[Any] | None = None
    pieces: list[Any] = field(default_factory=list)
    """The text of each scored token."""
    piece_bytes: Iterable[Any] = ()
    """The bytes of each, where the protocol has them."""


def settle(generation: Generation, report: Report, *, ends_on_eos: bool = False) -> None:
    """Fill a generation's ids, logprobs and stop from a report, and note the first problem."""
    generation.prompt_token_ids, prompt_problem = _agreed_ids(report.prompt_carriers)
    generation.token_ids, output_problem = _agreed_ids(report.output_carriers)
    generation.logprobs = read_logprobs(report.logprobs) if report.logprobs else None
    generation.evidence_problem = (
        generation.evidence_problem or output_problem or prompt_problem or _absence(generation)
    )
    if generation.token_ids is None and report.logprobs:
        generation.pieces = _piece_bytes(report)
    if generation.token_ids is not None and generation.finish_reason in NATURAL_FINISHES:
        generation.stop_tokens = _stop_tokens(generation, generation.token_ids, report, ends_on_eos)


def check_counts(generations: list[Generation], usage: JsonObject) -> None:
    """Compare the ids of all of a response's generations with its usage, then with the logprobs."""
    outputs = [g.token_ids for g in generations if g.token_ids is not None]
    prompts = {g.prompt_index: g.prompt_token_ids for g in generations}
    prompt_lengths = [len(ids) for ids in prompts.values() if ids is not None]
    outputs_agree = prompts_agree = None
    if len(outputs) == len(generations) and isinstance(usage.get("completion_tokens"), int):
        outputs_agree = sum(map(len, outputs)) == usage["completion_tokens"]
    if len(prompt_lengths) == len(prompts) and isinstance(usage.get("prompt_tokens"), int):
        # Engines differ in whether a prompt counts once, or once for each of its choices.
        each = sum(len(g.prompt_token_ids) for g in generations if g.prompt_token_ids is not None)
        prompts_agree = usage["prompt_tokens"] in (sum(prompt_lengths), each)
    for generation in generations:
        if generation.evidence_problem:
            continue
        if outputs_agree is False:
            generation.evidence_problem = EvidenceProblem.TOKEN_COUNT_MISMATCH
        elif prompts_agree is False:
            generation.evidence_problem = EvidenceProblem.PROMPT_COUNT_MISMATCH
        else:
            generation.evidence_problem = _logprob_problem(generation, bool(outputs_agree))


def read_ids(value: Any) -> TokenIds:
    """Return a list of token ids as an array. Raise ValueError if it is anything else."""
    try:
        # Unsigned, since that converts three times as fast. One too large shows as negative.
        ids = np.frombuffer(array.array("I", value), np.int32) if type(value) is list else None
    except (TypeError, OverflowError):
        ids = None
    # Booleans pass for 0 and 1, so only those few places need a closer look.
    if ids is None or any(
        type(value[at]) is not int or ids[at] < 0 for at in (ids <= 1).nonzero()[0].tolist()
    ):
        raise ValueError("token ids must be a list of non-negative integers")
    return ids


def read_logprobs(values: list[Any]) -> Logprobs:
    numbers = [v if isinstance(v, float) or type(v) is int else math.nan for v in values]
    return np.array(numbers, np.float64)


def ids_in_pieces(pieces: list[Any]) -> list[Any] | None:
    """Return the ids of tokens spelled `token_id:N`, if all of them are."""
    if not pieces or not all(isinstance(p, str) and p.startswith("token_id:") for p in pieces):
        return None
    numbers = (piece.removeprefix("token_id:") for piece in pieces)
    return [int(text) if text.isascii() and text.isdigit() else text for text in numbers]


def likeliest(row: dict[Any, Any], count: int, leading: Any = None) -> list[tuple[Any, Any]]:
    """Return ids with their logprobs, given the logprobs of tokens spelled `token_id:N`.

    vLLM lists the sampled token, however unlikely it was. Where it then cuts the list, `leading`
    is that token, and as the least likely it may stand in another's place.
    """
    ranked = sorted(row, key=row.__getitem__, reverse=True)
    names = (ranked[:-1] if ranked[-1:] == [leading] else ranked)[:count]
    return list(zip(ids_in_pieces(names) or (), map(row.get, names), strict=True))


def _agreed_ids(carriers: list[Any]) -> tuple[TokenIds | None, EvidenceProblem | None]:
    try:
        given = (c for c in carriers if isinstance(c, np.ndarray) or c not in (None, []))
        found = [ids if isinstance(ids, np.ndarray) else read_ids(ids) for ids in given]
    except ValueError:
        return None, EvidenceProblem.IDS_MALFORMED
    if not found:
        return None, None
    agree = all(np.array_equal(found[0], other) for other in found[1:])
    return found[0], None if agree else EvidenceProblem.IDS_CONFLICT


def _piece_bytes(report: Report) -> list[str] | None:
    pairs = zip_longest(report.pieces, report.piece_bytes)
    try:
        found = [bytes(data) if type(data) is list else text.encode() for text, data in pairs]
    except (AttributeError, TypeError, ValueError):
        return None
    return [data.decode("latin-1") for data in found] or None


def _absence(generation: Generation) -> EvidenceProblem | None:
    if generation.token_ids is None:
        return EvidenceProblem.TOKEN_IDS_MISSING
    return EvidenceProblem.PROMPT_IDS_MISSING if generation.prompt_token_ids is None else None


def _logprob_problem(generation: Generation, usage_confirms_ids: bool) -> EvidenceProblem | None:
    logprobs, ids = generation.logprobs, generation.token_ids
    if logprobs is None or ids is None:
        return EvidenceProblem.LOGPROBS_MISSING
    if len(logprobs) != len(ids):
        # Without a third count, either list may be the one that lost entries.
        return (
            EvidenceProblem.LOGPROB_COUNT_MISMATCH
            if usage_confirms_ids
            else EvidenceProblem.TOKEN_COUNT_MISMATCH
        )
    return None if are_known(logprobs).all() else EvidenceProblem.LOGPROBS_NOT_FINITE


def _stop_tokens(generation: Generation, ids: TokenIds, report: Report, ends_on_eos: bool) -> int:
    stop = generation.stop_reason
    if stop is None:
        return int(ends_on_eos)
    if isinstance(stop, int):
        return int(ids[-1] == stop)
    if len(report.pieces) != len(ids):
        return 0
    tail = ""
    # The stop string ends in the last token, so it cannot reach back further than this.
    for count, piece in enumerate(reversed(report.pieces[-4 * len(stop) - 1 :]), 1):
        tail = f"{piece}{tail}"
        if stop in tail:
            return count
    return 0
