"""From a trajectory's exchanges to its records."""

import logging
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tokentape.engines.samples import Sample
from tokentape.model.exchange import IMPORT_NOTE, SOURCE_NOTE, Exchange, ends_cut_short
from tokentape.model.jsonio import JsonObject, objects
from tokentape.model.messages import text_of
from tokentape.model.record import REPLACED_RETRY, Record
from tokentape.model.trajectory import TrajectoryInfo
from tokentape.tokenization.attribution.attributor import Attributor, chat_request_of
from tokentape.tokenization.composer import tokenize_messages, tokenize_text
from tokentape.tokenization.failures import ADVICE, AttributionError, AttributionFailure
from tokentape.tokenization.histories.splits import Splits
from tokentape.tokenization.histories.tree import History, Tree, Turn
from tokentape.tokenization.images import ImageDescriber
from tokentape.tokenization.outlines import Outline
from tokentape.tokenization.templates.catalog import Tokenizers

logger = logging.getLogger(__name__)


class Refusal(NamedTuple):
    """Why an imported conversation has no record."""

    line: str
    cause: str


class Outlines(list[Outline]):
    refusal: Refusal | None = None

    @property
    def error(self) -> str | None:
        """The refusal, as a trajectory's `build_error` words it."""
        return ": ".join(self.refusal) if self.refusal else None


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
) -> Outlines:
    by_id, tokenizers = {e.id: e for e in exchanges}, tokenizers or Tokenizers()
    tree = Tree(by_id.values())
    replaced, attributor = tree.replaced_turns(), Attributor(tree, tokenizers)
    built: list[tuple[Sample, Outline]] = []
    record_ids: dict[Turn, str] = {}
    describer = ImageDescriber()
    outlines = Outlines()
    for history in reversed(tree.histories):
        exact, outline = history.exact_part, None
        record = None if exact is history else _composed(history, tokenizers, outlines)
        if record is None and exact is not None:
            outline = Outline.from_ids(exact)
            if exact.turns[-1].media:
                outline.images = describer.describe(exact.turns[-1].sample)
            if wanted is None or history.id in wanted:
                _attribute(outline, exact, attributor)
            is_mismatch = outline.attribution_failure == AttributionFailure.PROMPT_MISMATCH
            if is_mismatch and tokenizers.overrides_requests:
                record = _composed(history, tokenizers, outlines, edited=True)
        outline = Outline.of(record, by_id) if record else outline
        if outline is None:
            continue
        if history.turns[-1] in replaced:
            outline.purpose = outline.purpose or REPLACED_RETRY
        turns = (
            _own_turns(history, record) if record else (exact or history).turns[history.first_own :]
        )
        record_ids |= dict.fromkeys(turns, outline.id)
        built.append((turns[0].sample, outline))
    images = {outline.id: outline.images for _, outline in built}
    splits = Splits(tree, record_ids, images, tokenizers.chat_template_kwargs)
    for first_own, outline in built:
        outline.split_reason = splits.reason(first_own)
    outlines.extend(outline for _, outline in reversed(built))
    return outlines


def describe_history(record: Record, exchanges: Mapping[str, Exchange]) -> JsonObject:
    """The last request holds the whole conversation, so that and its reply are the history."""
    last = Sample.of(exchanges[record.generations[-1].exchange_id], record.generations[-1].index)
    history = {
        "id": record.id,
        "trajectory_id": record.trajectory_id,
        "model": record.model,
        "protocol": last.exchange.protocol,
        "purpose": record.purpose,
        "exchange_ids": [placed.exchange_id for placed in record.generations],
        "split_reason": record.split_reason and record.split_reason.to_json(),
    }
    if last.is_raw:
        return history | {"prompt": last.raw_prompt, "completion": text_of(last.reply)}
    messages = [*objects(last.messages), last.generation.message]
    return history | {"messages": messages, "tools": last.chat_request.get("tools")}


def _attribute(outline: Outline, history: History, attributor: Attributor) -> None:
    try:
        attributor.attribute(outline, history)
    except AttributionError as error:
        logger.debug("%s is not attributed: %s", outline.id, error)
        outline.attribution_failure = error.failure
    except Exception:  # Labels are an extra, and must not cost the engine's evidence.
        logger.exception("%s could not be labelled.", outline.id)
        outline.runs, outline.spans = Outline.from_ids(history).runs, []
        outline.attribution_failure = AttributionFailure.INTERNAL_ERROR


def _composed(
    history: History, tokenizers: Tokenizers, outlines: Outlines, *, edited: bool = False
) -> Record | None:
    samples = history.samples
    last, model = samples[-1], samples[-1].exchange.model
    is_imported = IMPORT_NOTE in last.exchange.notes
    try:
        if last.is_raw:
            record = tokenize_text(_text_parts(samples), tokenizers, model=model)
        else:
            request = chat_request_of(last) | {"messages": last.conversation}
            placed = {sample.message_index: sample for sample in samples}
            record = tokenize_messages(
                request, placed, tokenizers, model=model, edited=edited, whole=is_imported
            )
    except AttributionError as error:
        logger.debug("%s cannot be rendered: %s", history.id, error)
        if is_imported and error.failure is not AttributionFailure.NO_TOKENIZER:
            source = last.exchange.notes.get(SOURCE_NOTE, "an imported line")
            outlines.refusal = Refusal(str(source), error.detail or ADVICE[error.failure])
        return None
    except Exception:  # The trajectory's other records must still be built.
        logger.exception("%s could not be rendered.", history.id)
        return None
    kept = {(placed.exchange_id, placed.index) for placed in record.generations}
    exact = history.exact_part.samples if history.exact_part and not edited else []
    if any((exchange.id, generation.index) not in kept for exchange, generation in exact):
        logger.debug("%s is not rendered, since that would lose exact ids.", history.id)
        return None
    record.generations = history.marked(record.generations)
    record.id, record.purpose = history.id, samples[history.first_own].exchange.purpose
    return record if any(placed.trained for placed in record.generations) else None


def _text_parts(samples: list[Sample]) -> list[str | Sample]:
    parts: list[str | Sample] = []
    covered = 0
    for sample in samples:
        text = sample.raw_prompt if isinstance(sample.raw_prompt, str) else ""
        parts += [text[covered:], sample]
        covered = len(text) + len(text_of(sample.reply))
    return parts


def _own_turns(history: History, record: Record) -> list[Turn]:
    """Return them with the ids that they were given by rendering."""
    turns = {(turn.exchange.id, turn.sample.generation.index): turn for turn in history.turns}
    return [
        turns[g.exchange_id, g.index].rendered_as(record.token_ids, g)
        for g in record.generations
        if g.trained
    ]


def as_built(info: TrajectoryInfo, outlines: Outlines, calls: Sequence[Exchange]) -> TrajectoryInfo:
    """Return a trajectory with what a build has found out about it."""
    count, truncated = len(outlines), ends_cut_short(calls)
    return replace(info, record_count=count, build_error=outlines.error, truncated=truncated)
