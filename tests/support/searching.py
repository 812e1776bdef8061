"""Stores to search in, filled without a server."""

from functools import partial

import numpy as np

from tokentape.capture_store import queries
from tokentape.capture_store.ingest.ingester import Ingester
from tokentape.capture_store.trajectories import set_labels
from tokentape.model import clock
from tokentape.model.capture import Capture
from tokentape.model.exchange import Exchange, Generation, Protocol, Status
from tokentape.model.jsonio import Document
from tokentape.model.names import new_id
from tokentape.model.trajectory import Filters
from tokentape.tokenization.records import build_outlines
from tokentape.worker.builder import Builder, derive
from tokentape.worker.reader import RecordReader


def said(content, **more):
    return {"role": "assistant", "content": content} | more


def call(messages, reply=None, tokens=3, **fields):
    """A call of Chat, or without messages one of Completions. One of its tokens is sampled."""
    ids = np.arange(tokens, dtype=np.int32)
    generation = Generation(0, ids[:-1], ids[-1:], np.zeros(1), finish_reason="stop")
    generation.message = reply or said("OK.")
    protocol = Protocol.COMPLETIONS if messages is None else Protocol.CHAT
    request = Document.of(({} if messages is None else {"messages": messages}) | fields)
    times = (clock.now(), clock.now())
    head = (new_id("ex"), "", protocol, "policy", Status.COMPLETE, 200, *times)
    return Exchange(*head, request, Document(b"{}"), [generation])


class Shelf:
    def __init__(self, database, indexer=None):
        self.database = database
        builder = Builder(database, partial(derive, database, build_outlines))
        self.reader = RecordReader(builder, indexer=indexer)

    def add(self, name, *calls, **labels):
        for one in calls:
            one.trajectory_id = name
        Ingester(self.database).ingest(list(map(Capture, calls)))
        if labels:
            with self.database.writing() as write:
                set_labels(write, name, labels)

    def find(self, **filters):
        self.reader.prepare_fully(Filters(**filters))
        with self.database.reading() as connection:
            return [info.id for info in queries.list_trajectories(connection, Filters(**filters))]
