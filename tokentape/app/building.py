"""Wiring the parts that build records."""

import threading

from tokentape.app.settings.worker import BuildSettings, WorkerSettings
from tokentape.capture_store.database import Database
from tokentape.tokenization.records import build_records
from tokentape.worker import loop
from tokentape.worker.builder import Builder
from tokentape.worker.reader import RecordReader


def make_builder(settings: BuildSettings, database: Database) -> Builder:
    return Builder(database, build_records)


def make_reader(settings: BuildSettings, database: Database) -> RecordReader:
    """Return a reader that builds in this process whatever is behind."""
    return RecordReader(database, make_builder(settings, database).build)


def work(settings: WorkerSettings, builder: Builder, stop: threading.Event) -> None:
    loop.run(builder, settings.build_after, stop)
