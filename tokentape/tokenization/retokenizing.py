"""Rendering served conversations anew: after their text has changed, or for another model.

Nothing that an engine reported about tokens is kept. As with served ids, a reply is trained only
after the text that the template would put before it, so a template that drops earlier reasoning
gives several records.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from tokentape.engines.samples import Sample, samples_of
from tokentape.model import jsonio
from tokentape.model.exchange import EvidenceProblem, Exchange, Generation, Protocol
from tokentape.model.jsonio import Document, JsonObject
from tokentape.model.messages import (
    PROMPT_FIELDS,
    THINK_END,
    any_reasoning,
    calls_of,
    text_of,
    with_reasoning_apart,
)
from tokentape.model.record import REPLACED_RETRY, Record
from tokentape.tokenization.composer import tokenize_messages, whole_text
from tokentape.tokenization.failures import AttributionError, AttributionFailure
from tokentape.tokenization.histories.splits import Splits
from tokentape.tokenization.histories.tree import Tree, Turn
from tokentape.tokenization.templates.catalog import Tokenizers

_CUT_MIDWAY = "A reply was cut short where it may have been in a thought or a tool call."


def is_one_chat(exchange: Exchange) -> bool:
    """Whether a Chat request and its choices say all that the call holds."""
    samples = [Sample(exchange, generation) for generation in exchange.generations]
    if exchange.protocol is Protocol.COMPLETIONS or (len(samples) > 1 and samples[0].is_chained):
        return False
    return all(sample.has_chat_form for sample in samples)


def prompt_of(exchange: Exchange) -> JsonObject:
    """Return the fields that a call's prompt was made from."""
    request = exchange.chat_request | exchange.overrides
    return jsonio.fields_set(request, "messages", "prompt", *PROMPT_FIELDS)


def as_text(exchange: Exchange, change: Callable[[Any], Any] = lambda value: value) -> Exchange:
    """Return a Chat call with only the conversation, in which `change` has seen every text.

    It is made field by field, so that nothing else of the call can come along.
    """
    request, response = change(prompt_of(exchange)), {"usage": _usage(exchange)}
    return Exchange(
        id=exchange.id,
        trajectory_id=exchange.trajectory_id,
        protocol=Protocol.CHAT,
        model=change(exchange.model),
        status=exchange.status,
        http_status=exchange.http_status,
        started_at=exchange.started_at,
        ended_at=exchange.ended_at,
        request_body=Document(lambda: jsonio.dumps(request), lambda: request),
        response_body=Document.of(response),
        generations=[_without_tokens(g, change(g.message)) for g in exchange.generations],
        parent_id=exchange.parent_id,
        thread=change(exchange.thread),
        purpose=change(exchange.purpose),
        engine=exchange.engine,
        base_model=exchange.base_model,
        reward=exchange.reward,
        metadata=change(exchange.metadata),
    )


def _usage(exchange: Exchange) -> JsonObject:
    """A call has one usage, so several choices all count as long as the longest."""
    samples = list(samples_of(exchange))
    lengths = [length for sample in samples if (length := sample.most_tokens) is not None]
    total = {"total_tokens": max(lengths)} if len(lengths) == len(samples) else {}
    return (samples[0].counts if len(samples) == 1 else {}) | total


def _without_tokens(generation: Generation, message: JsonObject) -> Generation:
    problem = generation.evidence_problem
    is_sound = problem is None or problem.spares_ids
    return Generation(
        index=generation.index,
        finish_reason=generation.finish_reason,
        evidence_problem=EvidenceProblem.TOKEN_IDS_MISSING if is_sound else problem,
        message=message,
    )


class Rendered(NamedTuple):
    records: list[Record]
    failures: list[AttributionError]
    """One for each record that could not be made."""


def render_anew(
    exchanges: Collection[Exchange],
    tokenizers: Tokenizers,
    replaced: Collection[tuple[str, int]],
    *,
    edited: bool,
) -> Rendered:
    """Take calls that `as_text` made, and the replies among them that the agent never used."""
    tree, records, failures = Tree(exchanges), [], []
    record_ids: dict[Turn, str] = {}
    for history in tree.histories:
        for turns in _parts(history.turns[history.first_own :], tokenizers):
            first, last = turns[0].sample, turns[-1].sample
            placed = {turn.sample.message_index: turn.sample for turn in turns}
            try:
                if _is_cut_midway(last, tokenizers):
                    raise AttributionError(AttributionFailure.AMBIGUOUS_BOUNDARY, _CUT_MIDWAY)
                record = tokenize_messages(
                    _whole(last),
                    placed,
                    tokenizers,
                    model=last.exchange.model,
                    edited=edited,
                    whole=True,
                )
                if len(record.generations) < len(turns):
                    raise AttributionError(AttributionFailure.AMBIGUOUS_BOUNDARY)
            except AttributionError as error:
                failures.append(error)
                continue
            except Exception as fault:  # One conversation must not stop an export.
                failures.append(AttributionError(AttributionFailure.INTERNAL_ERROR, repr(fault)))
                continue
            is_replaced = (last.exchange.id, last.generation.index) in replaced
            record.purpose = first.exchange.purpose or (REPLACED_RETRY if is_replaced else None)
            records.append((first, record))
            for turn, g in zip(turns, record.generations, strict=True):
                record_ids[turn.rendered_as(record.token_ids, g)] = record.id
    splits = Splits(
        tree, record_ids, {record.id: [] for _, record in records}, tokenizers.chat_template_kwargs
    )
    for first, record in records:
        record.split_reason = splits.reason(first)
    records.sort(key=lambda pair: pair[0].exchange.started_at)
    return Rendered([record for _, record in records], failures)


def _parts(turns: list[Turn], tokenizers: Tokenizers) -> Iterator[list[Turn]]:
    """Cut a history wherever the template writes the turns so far otherwise than it did."""
    start, before = 0, _text(turns[0].sample, tokenizers) if turns[1:] else None
    for at, turn in enumerate(turns[1:], 1):
        text = _text(turn.sample, tokenizers)
        is_cut = any(_is_cut_midway(one.sample, tokenizers) for one in (turns[at - 1], turn))
        if before is None or text is None or not text.startswith(before) or is_cut:
            yield turns[start:at]
            start = at
        before = text
    yield turns[start:]


def _is_cut_midway(sample: Sample, tokenizers: Tokenizers) -> bool:
    """Whether a template would close a thought or a call that the model never did."""
    if not sample.generation.is_cut_short:
        return False
    reply = with_reasoning_apart(sample.reply)
    answer = text_of(reply).strip()
    if calls_of(reply) or not answer or answer.startswith("<think>"):
        return True
    # Where the generation prompt opens the thought, a server without a parser shows no tag at all.
    before = (_text(sample, tokenizers) or "").rpartition(answer)[0]
    return not any_reasoning(reply) and before.rstrip().endswith(THINK_END)


def _text(sample: Sample, tokenizers: Tokenizers) -> str | None:
    try:
        return whole_text(_whole(sample), sample, tokenizers)
    except Exception:  # Rendering the turn by itself then tells the cause.
        return None


def _whole(sample: Sample) -> JsonObject:
    ending = {"add_generation_prompt": False, "continue_final_message": False}
    return sample.chat_request | ending | {"messages": sample.conversation}
