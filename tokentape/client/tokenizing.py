"""The options of `tokenize()`, and the worker's own way to records under them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, TypedDict

from tokentape.client.errors import HistoryError
from tokentape.client.record import Record
from tokentape.model.exchange import Exchange
from tokentape.model.jsonio import JsonObject
from tokentape.tokenization.catalog import Tokenizers
from tokentape.tokenization.failures import AttributionError, AttributionFailure
from tokentape.tokenization.histories import generations_in_order
from tokentape.tokenization.records import build_records
from tokentape.tokenization.threads import Thread, threads_of

_ADVICE = {
    AttributionFailure.NO_TOKENIZER: "Pass base_model= (a hub id or a folder) or tokenizer=.",
    AttributionFailure.NO_CHAT_TEMPLATE: "Pass chat_template=.",
}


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
    return Tokenizers(
        base_model and os.fspath(base_model) if tokenizer is None else tokenizer,
        chat_template=options.get("chat_template"),
        chat_template_kwargs=options.get("chat_template_kwargs"),
        trust_remote_code=options.get("trust_remote_code", False),
        override=True,
    )


def checked_threads(exchanges: Sequence[Exchange]) -> list[Thread]:
    """Return the histories. A worker goes on without a generation whose ids are unsound."""
    threads = threads_of(exchanges)
    placed = {source for thread in threads for source in thread.sources}
    for source in generations_in_order(exchanges):
        if source not in placed:
            raise HistoryError(
                f"The exchange {source.exchange.id} is unsound: "
                f"{source.generation.evidence_problem}. Remove it from `exchanges` to go on."
            )
    return threads


def records_of(
    threads: Sequence[Thread],
    exchanges: Sequence[Exchange],
    tokenizers: Tokenizers,
    labels: JsonObject,
) -> list[Record]:
    """Build all of a trajectory's records, as a worker does, and return those of some threads."""
    built = {record.id: record for record in build_records(exchanges, tokenizers)}
    for thread in threads:
        record, last = built.get(thread.id), thread.sources[-1].exchange
        if record is None or record.generations[-1].exchange_id != last.id:
            with explained():
                tokenizers.find(last.model, last.base_model)
            raise HistoryError(f"The exchange {last.id} lacks ids, and cannot be rendered.")
    return [Record._of(built[t.id], record_count=len(built), **labels) for t in threads]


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
        raise HistoryError(f"{cause} {_ADVICE.get(error.failure, '')}".strip()) from error
