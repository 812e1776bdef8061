"""A call as an entry of the journal, which holds only what is new in it.

An entry names its base, an earlier call of the same process, and has a delta in place of each
long section. A process's entries are drained in order, so by then the base is in SQL.

A trajectory can be deleted while its agent goes on, and the base with it. So the writer also
keeps its newest calls whole in memory, until they are drained.
"""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

from cachetools import LRUCache, TTLCache

from tokentape.capture_store.encoding import codec
from tokentape.capture_store.encoding.deltas import (
    BLOCK_BYTES,
    WrongBaseError,
    apply_delta,
    make_delta,
    signature,
)
from tokentape.capture_store.encoding.sections import Sections, pack, size_of, unpack
from tokentape.capture_store.ingest.journal import Journal
from tokentape.model import jsonio
from tokentape.model.capture import Capture

_SIGNATURE_BYTES = 32 << 20
_BYTES_TO_HOLD_ONE = 1024
_CONVERSATIONS = 32_768
_BASE_SECONDS = 3600  # What has been idle for longer may well have been pruned.
_WHOLE_BYTES = 64 << 20


class NoBaseError(Exception):
    def __init__(self, exchange_id: str, base_id: str) -> None:
        super().__init__(f"it was written against {base_id}, which is lost or deleted")
        self.exchange_id = exchange_id


class Entries:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._lock = threading.Lock()
        self._signatures: TTLCache[str, Sections] = TTLCache(
            _SIGNATURE_BYTES, _BASE_SECONDS, getsizeof=lambda s: size_of(s) + _BYTES_TO_HOLD_ONE
        )
        self._newest: LRUCache[tuple[str | None, ...], tuple[str, int]] = LRUCache(_CONVERSATIONS)
        self._whole: LRUCache[str, Sections] = LRUCache(_WHOLE_BYTES, size_of)

    def append(self, capture: Capture) -> int:
        """Write a call and return the number of its entry, or raise OSError."""
        exchange, sections = capture.exchange, codec.capture_sections(capture)
        long = [name for name in codec.RESENT if len(sections.get(name, b"")) >= 2 * BLOCK_BYTES]
        if not long:
            return self._journal.append(pack(sections), codec.encode_mark(capture))

        conversation = (exchange.trajectory_id, capture.run, exchange.thread)
        size = sum(len(sections[name]) for name in long)
        base_id, base = self._base(exchange.parent_id, conversation, size)
        deltas, signatures, whole = {}, {}, {}
        for name in long:
            if name in base:
                whole[name] = sections.pop(name)
                deltas[name], signatures[name] = make_delta(base[name], whole[name])
            else:
                signatures[name] = signature(sections[name])
        if deltas:
            sections |= {"base": jsonio.dumps([exchange.id, base_id]), "deltas": pack(deltas)}
            with self._lock, suppress(ValueError):  # It is larger than the whole cache.
                self._whole[exchange.id] = whole
        number = self._journal.append(pack(sections), codec.encode_mark(capture))
        # Only now can it be a base, or a later entry might come before it.
        with self._lock, suppress(ValueError):
            if base_id == exchange.parent_id:
                self._signatures.pop(base_id, None)
            self._signatures[exchange.id] = signatures
            self._newest[conversation] = exchange.id, size
        return number

    def read(self, entry: bytes, sections_of: Callable[[str], Sections | None]) -> Sections:
        """Return any process's entry with all its sections whole, or raise NoBaseError."""
        sections = unpack(entry)
        if "base" not in sections:
            return sections
        exchange_id, base_id, *_ = jsonio.loads(sections.pop("base"))
        deltas = unpack(sections.pop("deltas"))
        with self._lock:
            if whole := self._whole.get(exchange_id):
                return sections | whole
        if base := sections_of(base_id):
            with suppress(WrongBaseError):
                return sections | {n: apply_delta(base.get(n, b""), d) for n, d in deltas.items()}
        raise NoBaseError(exchange_id, base_id)

    def release(self, exchange_ids: Iterable[str]) -> None:
        """Note that these calls are in SQL."""
        with self._lock:
            for key in exchange_ids:
                if key in self._whole:
                    del self._whole[key]

    def forget_bases(self) -> None:
        """After a loss, write each conversation whole once, so that the loss goes no further."""
        with self._lock:
            self._signatures.clear()

    def _base(
        self, parent_id: str | None, conversation: tuple[str | None, ...], size: int
    ) -> tuple[str, Sections]:
        with self._lock:
            newest, its_size = self._newest.get(conversation, (None, 0))
            # A call that has not grown may begin the rollout anew, after its deletion.
            for key in (parent_id, newest if size > its_size else None):
                if key and (found := self._signatures.get(key)):
                    return key, found
        return "", {}
