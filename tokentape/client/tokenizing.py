"""The options of `tokenize()`, and the worker's own way to records under them."""

import os
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypedDict

from tokentape.client.errors import HistoryError, advised
from tokentape.client.record import Record
from tokentape.model.exchange import Exchange
from tokentape.model.jsonio import JsonObject
from tokentape.tokenization.failures import AttributionError, AttributionFailure
from tokentape.tokenization.histories.tree import History, Tree
from tokentape.tokenization.records import Outlines, build_outlines
from tokentape.tokenization.templates.catalog import Tokenizers

# With these, a record has the served prompt, whatever template was asked for.
_NOT_RENDERED = (
    AttributionFailure.NO_TOKENIZER,
    AttributionFailure.NO_CHAT_TEMPLATE,
    AttributionFailure.TEMPLATE_ERROR,
    AttributionFailure.UNSUPPORTED_CONTENT,
    AttributionFailure.PROMPT_MISMATCH,
)


class Options(TypedDict, total=False):
    """What is left out comes from the request, and then from the model that the engine named."""

    base_model: str | os.PathLike[str] | None
    """A hub id or a folder."""
    tokenizer: Any
    """A loaded Hugging Face tokenizer."""
    chat_template: str | None
    chat_template_kwargs: JsonObject | None
    trust_remote_code: bool


def tokenizers_for(options: Options) -> Tokenizers:
    if unknown := options.keys() - Options.__annotations__:
        raise TypeError(
            f"{min(unknown)!r} is no option. They are: {', '.join(Options.__annotations__)}."
        )
    tokenizer, base_model = options.get("tokenizer"), options.get("base_model")
    tokenizers = Tokenizers(
        base_model and os.fspath(base_model) if tokenizer is None else tokenizer,
        chat_template=options.get("chat_template"),
        chat_template_kwargs=options.get("chat_template_kwargs"),
        trust_remote_code=options.get("trust_remote_code", False),
        override=True,
    )
    # A worker makes do without a tokenizer, but one that is named here must be there.
    if isinstance(tokenizers.tokenizer, str | Path):
        with explained():
            tokenizers.find(None, None)
    return tokenizers


def checked_tree(exchanges: Sequence[Exchange]) -> Tree:
    """Take answered calls. A worker goes on without a generation whose ids are unsound."""
    tree = Tree(exchanges)
    for exchange, generation in (sample for sample in tree.samples if sample not in tree.turns):
        if exchange.generations:
            raise HistoryError(
                f"The exchange {exchange.id} is unsound: {generation.evidence_problem}. "
                "Remove it from `exchanges` to go on."
            )
    return tree


def built_outlines(
    exchanges: Sequence[Exchange], tokenizers: Tokenizers, wanted: Container[str] | None = None
) -> Outlines:
    """Build a trajectory's records as a worker does, but raise if a template is not applied."""
    outlines = build_outlines(exchanges, tokenizers, wanted=wanted)
    for built in outlines if tokenizers.overrides_requests else ():
        if built.attribution_failure in _NOT_RENDERED:
            cause = f"The template options cannot be applied: {built.attribution_failure}."
            raise HistoryError(advised(cause, built.attribution_failure))
    return outlines


def records_of(
    histories: Sequence[History],
    exchanges: Sequence[Exchange],
    tokenizers: Tokenizers,
    labels: JsonObject,
) -> list[Record]:
    """Return the records of some of a trajectory's histories."""
    wanted = {history.id for history in histories}
    built = {found.id: found for found in built_outlines(exchanges, tokenizers, wanted)}
    for history in histories:
        found, last = built.get(history.id), history.turns[-1].exchange
        if found is None or found.generations[-1].exchange_id != last.id:
            with explained():
                tokenizers.find(last.model, last.base_model)
            raise HistoryError(f"The exchange {last.id} lacks ids, and cannot be rendered.")
    by_id = {exchange.id: exchange for exchange in exchanges}
    records = (built[history.id].assemble(by_id) for history in histories)
    return [Record._of(record, record_count=len(built), **labels) for record in records]


def one_model(exchanges: Iterable[Exchange], selector: str | None) -> str | None:
    """Return the model that a name or a glob selects, or the only one. Raise unless it is one."""
    models = list(dict.fromkeys(exchange.model for exchange in exchanges))
    if selector is not None and selector in models:
        return selector
    matches = [m for m in models if selector is None or fnmatchcase(m or "", selector)]
    if len(matches) == 1 or not models:
        return next(iter(matches), None)
    if not matches:
        raise HistoryError(f"No model matches {selector!r}. The exchanges have {models}.")
    raise HistoryError(f"There are {len(matches)} models, {matches}. Choose one with model=.")


@contextmanager
def explained() -> Iterator[None]:
    """Word a failure to render with the library's options in place of the command's."""
    try:
        yield
    except AttributionError as error:
        cause = f"The history cannot be rendered: {error.failure}. {error.detail}"
        raise HistoryError(advised(cause, error.failure)) from error
