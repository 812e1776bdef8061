"""Wiring the parts that build records."""

import threading
from collections.abc import Callable
from functools import partial

from tokentape.app.settings import BuildSettings, WorkerSettings, split_tokenizer
from tokentape.capture_store.database import Database
from tokentape.model import jsonio
from tokentape.tokenization.failures import AttributionError
from tokentape.tokenization.records import build_outlines
from tokentape.tokenization.templates.catalog import Tokenizers
from tokentape.worker import scheduler
from tokentape.worker.builder import Builder
from tokentape.worker.reader import RecordReader
from tokentape.worker.scheduler import Requeuer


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


def make_builder(settings: BuildSettings, database: Database) -> Builder:
    """Records that waited for a tokenizer which is now there count as behind from here on."""
    tokenizers = make_tokenizers(settings)
    Requeuer(database, tokenizers).requeue()
    return Builder(database, partial(build_outlines, tokenizers=tokenizers))


def make_reader(settings: BuildSettings, database: Database) -> RecordReader:
    """Return a reader that builds in this process whatever is behind."""
    return RecordReader(database, make_builder(settings, database).build)


def work(
    settings: WorkerSettings,
    builder: Builder,
    stop: threading.Event,
    beat: Callable[[], None] = lambda: None,
) -> None:
    requeuer = Requeuer(builder.database, make_tokenizers(settings))
    # In a thread of its own, since the hub can take long to answer.
    threading.Thread(target=requeuer.run, args=[stop], name="requeuer", daemon=True).start()
    scheduler.run(builder, settings.build_after, stop, beat)
