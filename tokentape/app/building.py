"""Wiring the parts that build records."""

from collections.abc import Callable
from functools import partial

from tokentape.app.settings import BuildSettings, split_tokenizer
from tokentape.capture_store.database import Database
from tokentape.capture_store.records import Draft
from tokentape.model import jsonio
from tokentape.tokenization.failures import AttributionError
from tokentape.tokenization.records import build_outlines
from tokentape.tokenization.templates.catalog import Tokenizers
from tokentape.worker.builder import Builder, derive
from tokentape.worker.reader import RecordReader
from tokentape.worker.requeuer import Requeuer


def make_tokenizers(settings: BuildSettings) -> Tokenizers:
    named = dict(map(split_tokenizer, settings.tokenizer or []))
    return Tokenizers(
        named.get(None),
        by_model={model: name for model, name in named.items() if model is not None},
        chat_template=settings.chat_template,
        chat_template_kwargs=jsonio.load_object(settings.chat_template_kwargs or "{}"),
        trust_remote_code=settings.trust_remote_code,
        retry_in_reads=False,
    )


def token_bytes(
    tokenizers: Tokenizers, model: str | None, base_model: str | None, ids: list[int]
) -> list[bytes] | None:
    """Spell tokens with the tokenizer that built the records. A server runs this in its worker."""
    try:
        return tokenizers.find(model, base_model).vocabulary.pieces(ids)
    except AttributionError:
        return None


def make_derive(settings: BuildSettings, database: Database) -> Callable[[str], Draft | None]:
    """Records that waited for a tokenizer which is now there count as behind from here on."""
    tokenizers = make_tokenizers(settings)
    Requeuer(database, tokenizers).requeue()
    return partial(derive, database, partial(build_outlines, tokenizers=tokenizers))


def make_builder(settings: BuildSettings, database: Database) -> Builder:
    """Return a builder that derives records in this process."""
    return Builder(database, make_derive(settings, database))


def make_reader(settings: BuildSettings, database: Database) -> RecordReader:
    return RecordReader(make_builder(settings, database))
