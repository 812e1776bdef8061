"""From a trajectory's exchanges to its records."""

import logging
from collections.abc import Container, Iterable, Mapping

from tokentape.model.arrays import shared_prefix_length
from tokentape.model.exchange import Exchange, Protocol
from tokentape.model.jsonio import JsonObject, objects
from tokentape.model.messages import continued, text_of
from tokentape.model.record import Record
from tokentape.model.split import SplitReason
from tokentape.protocols.completions import prompts_of
from tokentape.tokenization.attribution.attributor import Attributor, chat_request_of
from tokentape.tokenization.composer import tokenize_messages, tokenize_text
from tokentape.tokenization.failures import AttributionError, AttributionFailure
from tokentape.tokenization.histories.purposes import REPLACED_RETRY, replaced_turns
from tokentape.tokenization.histories.splits import split_cause, split_reasons
from tokentape.tokenization.histories.threads import Thread, threads_of
from tokentape.tokenization.histories.tree import History, Sample, Turn, arrange, exact_turns
from tokentape.tokenization.outlines import Outline, generation_of
from tokentape.tokenization.templates.catalog import Tokenizers

logger = logging.getLogger(__name__)


def build_records(
    exchanges: Iterable[Exchange],
    tokenizers: Tokenizers | None = None,
    *,
    wanted: Container[str] | None = None,
) -> list[Record]:
    """Generations that lack ids give a record only if their tokenizer is to be had.

    `wanted` names the records that will be read. The others are not attributed.
    """
    by_id = {exchange.id: exchange for exchange in exchanges}
    outlines = build_outlines(by_id.values(), tokenizers, wanted=wanted)
    return [outline.assemble(by_id) for outline in outlines]


def build_outlines(
    exchanges: Iterable[Exchange],
    tokenizers: Tokenizers | None = None,
    *,
    wanted: Container[str] | None = None,
) -> list[Outline]:
    by_id, tokenizers = {e.id: e for e in exchanges}, tokenizers or Tokenizers()
    turns = exact_turns(by_id.values())
    histories = arrange(turns)
    reasons = dict(zip(histories, split_reasons(turns, histories), strict=True))
    replaced, attributor = replaced_turns(turns), Attributor(turns, tokenizers)
    built: list[tuple[Thread, Outline]] = []
    for thread in reversed(threads_of(list(by_id.values()), histories)):
        record, history = None if thread.is_exact else _composed(thread, tokenizers), thread.history
        outline = Outline.of(record, by_id) if record else None
        if outline is None and history is not None:
            outline = Outline.from_ids(history)
            if wanted is None or thread.id in wanted:
                _attribute(outline, history, attributor)
            is_mismatch = outline.attribution_failure == AttributionFailure.PROMPT_MISMATCH
            if is_mismatch and tokenizers.overrides_requests:
                record = _composed(thread, tokenizers, edited=True)
                outline = Outline.of(record, by_id) if record else outline
            if history.turns[-1] in replaced:
                outline.purpose = outline.purpose or REPLACED_RETRY
        if outline is not None:
            outline.split_reason = reasons[history] if history else None
            built.append((thread, outline))
    built.reverse()
    if not all(outline.split_reason for _, outline in built[1:]):
        records = [(thread, outline.assemble(by_id)) for thread, outline in built]
        for at, (_, outline) in enumerate(built):
            outline.split_reason = outline.split_reason or _split(*records[at], records[:at])
    return [outline for _, outline in built]


def _attribute(outline: Outline, history: History, attributor: Attributor) -> None:
    try:
        attributor.attribute(outline, history)
    except AttributionError as error:
        logger.debug("%s is not attributed: %s", outline.id, error)
        outline.attribution_failure = error.failure


def _composed(thread: Thread, tokenizers: Tokenizers, *, edited: bool = False) -> Record | None:
    last = thread.sources[-1]
    model = last.exchange.model
    try:
        if last.exchange.protocol is Protocol.COMPLETIONS:
            record = tokenize_text(_text_parts(thread.sources), tokenizers, model=model)
        else:
            request = chat_request_of(last)
            asked = list(objects(request.get("messages")))
            reply = {"role": "assistant"} | last.generation.message
            if asked and request.get("continue_final_message"):
                reply = continued(asked.pop(), reply)
            request |= {"messages": [*asked, reply]}
            sources = {source.message_index: source for source in thread.sources}
            record = tokenize_messages(request, sources, tokenizers, model=model, edited=edited)
    except AttributionError as error:
        logger.debug("%s cannot be rendered: %s", thread.id, error)
        return None
    kept = {(placed.exchange_id, placed.index) for placed in record.generations}
    exact = thread.history.turns if thread.history and not edited else []
    if any((turn.exchange.id, turn.generation.index) not in kept for turn in exact):
        logger.debug("%s is not rendered, since that would lose a draw with exact ids.", thread.id)
        return None
    record.generations = thread.marked(record.generations)
    record.id, record.purpose = thread.id, thread.sources[thread.first_own].exchange.purpose
    return record if record.generations else None


def _text_parts(sources: list[Sample]) -> list[str | Sample]:
    parts: list[str | Sample] = []
    covered = 0
    for source in sources:
        prompt = prompts_of(source.exchange.chat_request)[source.generation.prompt_index]
        text = prompt if isinstance(prompt, str) else ""
        parts += [text[covered:], source]
        covered = len(text) + len(text_of(source.generation.message))
    return parts


def _split(
    thread: Thread, record: Record, built: list[tuple[Thread, Record]]
) -> SplitReason | None:
    """Say where a record that has rendered tokens, or follows only such, parts from the others."""
    if not built:
        return None
    shared = [shared_prefix_length(other.token_ids, record.token_ids) for _, other in built]
    token = max(shared)
    closest, other = built[shared.index(token)]
    before, turn = _turn_at(closest, other, token), _turn_at(thread, record, token)
    return SplitReason(split_cause(before, turn, token), token, other.id)


def _turn_at(thread: Thread, record: Record, token: int) -> Turn:
    placed = next((g for g in record.generations if g.end > token), record.generations[-1])
    key = (placed.exchange_id, placed.index)
    source = next(s for s in thread.sources if (s.exchange.id, s.generation.index) == key)
    ids = record.token_ids
    return Turn(*source, ids[: placed.start], ids[placed.start : placed.end])


def describe_history(record: Record, exchanges: Mapping[str, Exchange]) -> JsonObject:
    """The last request holds the whole conversation, so that and its reply are the history."""
    last = record.generations[-1]
    exchange = exchanges[last.exchange_id]
    generation = generation_of(exchange, last.index)
    request = Sample(exchange, generation).chat_request
    history = {
        "id": record.id,
        "trajectory_id": record.trajectory_id,
        "model": record.model,
        "protocol": exchange.protocol,
        "purpose": record.purpose,
        "exchange_ids": [placed.exchange_id for placed in record.generations],
        "split_reason": record.split_reason and record.split_reason.to_json(),
    }
    if exchange.protocol is Protocol.COMPLETIONS:
        prompt = prompts_of(request)[generation.prompt_index]
        return history | {"prompt": prompt, "completion": text_of(generation.message)}
    messages = [*objects(request.get("messages")), generation.message]
    return history | {"messages": messages, "tools": request.get("tools")}
