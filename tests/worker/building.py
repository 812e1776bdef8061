from functools import partial

from tokentape.capture_store import queries
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.capture_store.schema import trajectories
from tokentape.formats.registry import FormatOptions, Shaper
from tokentape.model.capture import Capture
from tokentape.model.trajectory import Filters
from tokentape.tokenization.records import build_outlines
from tokentape.worker.builder import Builder, derive
from tokentape.worker.reader import RecordReader


def ingest(database, *exchanges):
    Ingester(database).ingest([Capture(exchange) for exchange in exchanges])


def builder(database, tokenize=build_outlines):
    return Builder(database, partial(derive, database, tokenize))


def reader(database, tokenize=build_outlines, **options):
    return RecordReader(builder(database, tokenize), **options)


def info(database, name="t"):
    with database.reading() as connection:
        return queries.get_trajectory(connection, name)


def change(database, **columns):
    with database.writing() as write:
        write.connection.execute(trajectories.update().values(columns))


def feed(reader, after=(0, "")):
    """Return each trajectory's rows or why it has none, and the position after the last."""
    found = []
    for source in reader.changes(Filters(), FormatOptions(), after):
        shaped = Shaper(FormatOptions()).shape(source)
        found.append((source.trajectory.id, len(list(shaped.rows)) or next(iter(shaped.left_out))))
        after = (source.trajectory.revision, source.trajectory.id)
    return found, after
