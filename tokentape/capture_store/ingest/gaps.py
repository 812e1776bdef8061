"""The calls that are not in the journal, remembered by their marks until SQL knows of them.

Gaps arise when the disk is full, so the file that holds them gets its space beforehand. It
outlives its process, and the next one takes it over, since by then there may be no room for a
new one.
"""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from tokentape.capture_store.encoding.codec import decode_mark, encode_mark
from tokentape.capture_store.ingest.journal import Journal, frame, parse, sync_folder
from tokentape.capture_store.locks import Mode, lock
from tokentape.capture_store.reserve import free_bytes, is_filling_up
from tokentape.model import clock
from tokentape.model.capture import Capture, lost_call
from tokentape.model.names import new_id

_RESERVED_BYTES = 512 << 10
_RESERVED_ON_A_FILLING_DISK = 16 << 20
_ROOM_TO_GROW = 48
_SUFFIX = ".reserve"
_FORMAT_1_SUFFIX = ".gaps"

_Key = tuple[str, str | None, bool]
"""A trajectory's name and run, and whether this is its latest lost call or its first.

The first leads to the calls before the gap and the latest to those after it. Those between are
not kept, so that a long outage needs little room.
"""


class Gaps:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._lock = threading.Lock()
        self._marks: dict[_Key, bytes] = {}
        self._slots: dict[_Key, tuple[int, int]] = {}
        """Where each mark is in the file, and how much room it has there."""
        self._path: Path | None = None
        self._file: int | None = None
        self._size = 0
        self._is_synced = True
        self._is_whole = True
        """Whether the file has all the marks."""

    def reserve(self) -> None:
        """Get a file, and write what it lacks, as far as the disk allows."""
        with self._lock, suppress(OSError):
            if self._file is None:
                self._open()
            if not self._is_whole:
                self._rewrite()
            if self._file is not None and self._path and is_filling_up(self._path):
                size = os.fstat(self._file).st_size
                # Only a share, or the reserve itself would fill the disk.
                wanted = min((free_bytes(self._path) + size) // 8, _RESERVED_ON_A_FILLING_DISK)
                os.pwrite(self._file, bytes(max(wanted - size, 0)), size)

    def add(self, capture: Capture) -> None:
        with self._lock:
            self._write(self._remember(capture))

    def flush(self) -> None:
        if self._journal.syncs and self._file is not None and not self._is_synced:
            self._is_synced = True
            with suppress(OSError):
                os.fdatasync(self._file)

    def drain(self, store: Callable[[Sequence[Capture]], None], *, even_if_in_use: bool) -> None:
        """Store every process's gaps, and then forget them."""
        with self._lock:
            own = dict(self._marks)
        if own:
            store(list(map(decode_mark, own.values())))
            with self._lock:
                self._marks = {k: mark for k, mark in self._marks.items() if own.get(k) != mark}
                self._rewrite()
        for path in _paths_with_marks(self._journal) - {self._path}:
            with suppress(FileNotFoundError), path.open("r+b", buffering=0) as file:
                is_abandoned = lock(file.fileno(), Mode.TRY_EXCLUSIVE)
                if is_abandoned or even_if_in_use:
                    store(_calls_in(path, data := file.read()))
                if is_abandoned and path.suffix == _FORMAT_1_SUFFIX:
                    path.unlink(missing_ok=True)
                elif is_abandoned:
                    os.pwrite(file.fileno(), bytes(len(data.rstrip(b"\0"))), 0)

    def close(self) -> None:
        self.flush()
        with self._lock:
            if self._file is not None:
                os.close(self._file)
            self._file = self._path = None

    def _open(self) -> None:
        folder = self._journal.folder
        self._journal.create_folder()
        for path in [*folder.glob(f"*{_SUFFIX}"), folder / f"{new_id('gaps')}{_SUFFIX}"]:
            with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "rb") as file:  # noqa: PTH123
                if not lock(file.fileno(), Mode.TRY_EXCLUSIVE):
                    continue
                data = file.read()
                self._file, self._path = os.dup(file.fileno()), path
            for capture in _calls_in(path, data):
                self._remember(capture)
            self._size, self._is_whole = len(data.rstrip(b"\0")), False
            os.pwrite(self._file, bytes(max(_RESERVED_BYTES - len(data), 0)), len(data))
            if self._journal.syncs and not data:
                sync_folder(folder)
            return

    def _remember(self, capture: Capture) -> _Key:
        name = (capture.exchange.trajectory_id, capture.run)
        key = (*name, (*name, False) in self._marks)
        self._marks[key] = encode_mark(capture)
        return key

    def _write(self, key: _Key) -> None:
        data = frame(self._marks[key])
        offset, room = self._slots.get(key, (0, 0))
        if len(data) > room:
            offset, room = self._slots[key] = self._size, len(data) + key[2] * _ROOM_TO_GROW
            self._size += room
        self._is_whole &= self._put(data.ljust(room, b"\0"), offset)

    def _rewrite(self) -> None:
        data = b"".join(map(frame, self._marks.values()))
        used, self._size, self._slots = self._size, len(data), {}
        self._is_whole = self._put(data, 0)
        self._put(bytes(max(used - len(data), 0)), len(data))

    def _put(self, data: bytes, offset: int) -> bool:
        try:
            return self._file is not None and os.pwrite(self._file, data, offset) == len(data)
        except OSError:
            return False
        finally:
            self._is_synced = False


def has_gaps(journal: Journal) -> bool:
    return bool(_paths_with_marks(journal))


def _paths_with_marks(journal: Journal) -> set[Path]:
    found = set()
    for path in journal.folder.glob("*"):
        if path.suffix in (_SUFFIX, _FORMAT_1_SUFFIX):
            with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
                if any(file.read(1)):
                    found.add(path)
    return found


def _calls_in(path: Path, data: bytes) -> list[Capture]:
    if path.suffix == _SUFFIX:
        return list(map(decode_mark, parse(data)[0]))
    lines = data.partition(b"\0")[0].decode(errors="replace").split("\n")[:-1]
    names = (line.partition("/") for line in lines)
    return [Capture(lost_call(name, clock.now()), run or None) for name, _, run in names]
