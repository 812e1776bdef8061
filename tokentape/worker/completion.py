"""Having records built again once their tokenizer is there."""

import threading
from contextlib import suppress

from tokentape.capture_store import unattributed
from tokentape.capture_store.database import Database, StoreError
from tokentape.model.exchange import Exchange
from tokentape.tokenization.catalog import RETRY_SECONDS, Tokenizers


class Completion:
    def __init__(self, database: Database, tokenizers: Tokenizers) -> None:
        self._database = database
        self._tokenizers = tokenizers
        # Calls without ids that still have no record once their tokenizer is found never will.
        self._done: set[tuple[str | None, str | None]] = set()

    def requeue(self) -> None:
        with suppress(StoreError):  # Whoever builds or reads next reports it.
            with self._database.reading() as connection:
                waiting = unattributed.waiting_calls(connection)
            # A process without the tokenizer may build more unattributed records at any time.
            self._done -= {_key(call) for call in waiting if _has_ids(call)}
            for key in {_key(call) for call in waiting} - self._done:
                if self._tokenizers.has(*key):
                    with self._database.writing() as write:
                        unattributed.requeue(write, key[0])
                    self._done.add(key)

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(RETRY_SECONDS):
            self.requeue()


def _key(call: Exchange) -> tuple[str | None, str | None]:
    return call.model, call.base_model


def _has_ids(call: Exchange) -> bool:
    return call.evidence_problem is None or call.evidence_problem.spares_ids
