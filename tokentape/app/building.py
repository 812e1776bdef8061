"""Wiring the parts that build records."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tokentape.app.settings import BuildSettings, split_tokenizer
from tokentape.capture_store import tallies
from tokentape.capture_store.database import Database
from tokentape.capture_store.records import Draft
from tokentape.model import jsonio
from tokentape.model.exchange import Exchange
from tokentape.model.jsonio import JsonObject
from tokentape.tokenization.failures import AttributionError
from tokentape.tokenization.records import Outlines, build_outlines
from tokentape.tokenization.templates.catalog import Tokenizers
from tokentape.worker.builder import Builder, derive
from tokentape.worker.reader import RecordReader
from tokentape.worker.requeuer import Requeuer

_BUILD_OPTIONS = ("tokenizer", "chat_template", "chat_template_kwargs")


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


def build_options(settings: BuildSettings) -> JsonObject:
    """Return those that are set, in a form that holds in another working directory."""
    entries = [
        (model, str(Path(name).resolve()) if Path(name).is_dir() else name)
        for model, name in map(split_tokenizer, settings.tokenizer or [])
    ]
    named = sorted(name if model is None else f"{model}={name}" for model, name in entries)
    options = {name: getattr(settings, name) for name in _BUILD_OPTIONS}
    return jsonio.without_nulls(options | {"tokenizer": named or None})


def note_build_options(settings: BuildSettings, database: Database) -> None:
    """A server or a worker calls this, so that an export stores the records that it would."""
    with database.reading() as connection:
        noted = tallies.build_options(connection)
    if (options := build_options(settings)) != noted:
        with database.writing() as write:
            tallies.note_build_options(write, options)


def as_the_server(settings: BuildSettings, database: Database) -> BuildSettings | None:
    """Return the settings with the server's build options, if it has any.

    Only a command's own flag lets it run a tokenizer's code.
    """
    with database.reading() as connection:
        noted = tallies.build_options(connection)
    return with_build_options(settings, noted) if noted else None


def with_build_options(settings: BuildSettings, options: JsonObject) -> BuildSettings:
    return settings.model_copy(update=dict.fromkeys(_BUILD_OPTIONS) | options)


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


def make_stand_in(settings: BuildSettings, database: Database) -> RecordReader:
    """Return a reader that stores what a server without build options would.

    Only where that would lack a tokenizer do the settings' options complete the records.
    """
    plain = replace(make_tokenizers(with_build_options(settings, {})), warns=False)
    own = make_tokenizers(settings)
    Requeuer(database, own).requeue()

    def build(calls: Sequence[Exchange]) -> Outlines:
        try:
            for call in (call for call in calls if call.generations):
                plain.find(call.model, call.base_model)
        except AttributionError:
            return build_outlines(calls, own)
        return build_outlines(calls, plain)

    return RecordReader(Builder(database, partial(derive, database, build)))


def make_builder(settings: BuildSettings, database: Database) -> Builder:
    """Return a builder that derives records in this process."""
    return Builder(database, make_derive(settings, database))


def make_reader(settings: BuildSettings, database: Database) -> RecordReader:
    return RecordReader(make_builder(settings, database))
