"""Having records built again once their tokenizer is there."""

import threading
from contextlib import suppress

from tokentape.capture_store import unattributed
from tokentape.capture_store.database import Database, StoreError
from tokentape.tokenization.catalog import RETRY_SECONDS, Tokenizers


class Completion:
    def __init__(self, database: Database, tokenizers: Tokenizers) -> None:
        self._database = database
        self._tokenizers = tokenizers
        # What still waits after its tokenizer was found cannot be helped by it.
        self._done: set[tuple[str | None, str | None]] = set()

    def requeue(self) -> None:
        with suppress(StoreError):  # Whoever builds or reads next reports it.
            with self._database.reading() as connection:
                waiting = unattributed.waiting_calls(connection)
            for key in {(call.model, call.base_model) for call in waiting} - self._done:
                if self._tokenizers.has(*key):
                    with self._database.writing() as write:
                        unattributed.requeue(write, key[0])
                    self._done.add(key)

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(RETRY_SECONDS):
            self.requeue()
