"""The journal: append-only segment files of checksummed entries.

An entry is with the operating system before `append` returns, so it survives the death of the
process. After `flush` it is on the disk, and survives a power cut.

A process holds a lock on the segment that it appends to. Any process may read any segment, and
whoever gets the lock may delete it once its entries are in SQL.
"""

import errno
import os
import struct
import tempfile
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tokentape.capture_store.locks import Mode, lock
from tokentape.model.names import new_id

_MAGIC = b"TTJ\x01"  # The last byte is the format version.
_HEAD = struct.Struct("<4sII")  # magic, length of the entry, its CRC
_FRAME_SIZE = _HEAD.size + 4  # The head has its own CRC, to tell a torn entry from a wrong length.
_SEGMENT_BYTES = 8 << 20
_SUFFIX = ".journal"


@dataclass(frozen=True, slots=True)
class Segment:
    path: Path
    entries: list[bytes]
    is_damaged: bool
    is_ours: bool
    """Whether we hold its lock, so that nothing more can be appended."""


class Journal:
    def __init__(self, folder: Path, max_bytes: int | None = None, *, syncs: bool = True) -> None:
        self.folder = folder
        self.syncs = syncs
        self.backlog_bytes = 0
        """As last measured, plus what this process has appended since."""
        self.failed_up_to = 0
        """The number of the last entry that a failed sync may have lost."""
        self.sync_error: OSError | None = None
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._flushing = threading.Lock()
        self._file: int | None = None
        self._ended: list[int] = []
        """Segments that get no more entries, and stay open until they are synced."""
        self._size = 0
        self._count = 0
        self._flushed = 0
        self._has_new_name = False

    def append(self, entry: bytes) -> int:
        """Write one entry and return its number, from 1. Or raise OSError."""
        data = memoryview(frame(entry))
        with self._lock:
            self._check_limit(len(data))
            self.backlog_bytes += len(data)
            if self._file is None:
                self._file, self._size = self._create_segment(), 0
                self._has_new_name = True
            try:
                self._size += len(data)
                while data:
                    data = data[os.write(self._file, data) :]
            finally:
                # After a failed write too, so that a torn entry is always a segment's last.
                if data or self._size >= _SEGMENT_BYTES:
                    self._end_segment()
            self._count += 1
            return self._count

    def flush(self) -> None:
        """Put every entry so far on the disk. A failure moves `failed_up_to`."""
        with self._flushing:
            with self._lock:
                ended, self._ended = self._ended, []
                files = ended if self._file is None else [*ended, self._file]
                has_new_name, self._has_new_name = self._has_new_name, False
                flushed, self._flushed = self._flushed, self._count
            try:
                if self.syncs and flushed < self._flushed:
                    for file in files:
                        os.fdatasync(file)
                if self.syncs and has_new_name:
                    _sync_folder(self.folder)
            except OSError as error:
                # The kernel reports a lost page once, so a later sync of this file proves nothing.
                with self._lock:
                    self.sync_error, self.failed_up_to = error, self._count
                    self._end_segment()
            finally:
                for file in ended:
                    os.close(file)

    def seal(self) -> None:
        """End the current segment, so that it can be drained and deleted."""
        with self._lock:
            self._end_segment()
        self.flush()

    def create_folder(self) -> None:
        self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.folder.mkdir(0o700, exist_ok=True)

    def measure(self) -> None:
        total = 0
        for path in self.paths():
            with suppress(FileNotFoundError):
                total += path.stat().st_size
        self.backlog_bytes = total

    def check_room(self, size: int) -> None:
        """Raise OSError unless an entry of this size could be appended."""
        self._check_limit(size)
        self.create_folder()
        with tempfile.TemporaryFile(dir=self.folder) as trial:
            trial.write(bytes(size))
            trial.flush()

    def paths(self) -> list[Path]:
        """Return every process's segments, oldest first."""
        return sorted(self.folder.glob(f"*{_SUFFIX}"))

    def set_aside(self, entry: bytes) -> Path:
        """Keep an entry that SQL refused. Moving its file back into the journal tries it again."""
        path = self._rejected() / f"{new_id('entry')}{_SUFFIX}"
        path.touch(0o600)
        path.write_bytes(frame(entry))
        return path

    def discard(self, segment: Segment) -> None:
        """Remove a drained segment. A damaged one is kept aside, for what may be left in it."""
        if segment.is_damaged:
            segment.path.rename(self._rejected() / segment.path.name)
        else:
            segment.path.unlink(missing_ok=True)

    def _check_limit(self, size: int) -> None:
        if self._max_bytes and self.backlog_bytes + size > self._max_bytes:
            raise OSError(errno.ENOSPC, f"The journal is full ({self._max_bytes >> 20} MiB)")

    def _rejected(self) -> Path:
        folder = self.folder / "rejected"
        folder.mkdir(0o700, exist_ok=True)
        return folder

    def _end_segment(self) -> None:
        file, self._file = self._file, None
        if file is not None and self.syncs:
            self._ended.append(file)
        elif file is not None:
            os.close(file)

    def _create_segment(self) -> int:
        self.create_folder()
        while True:
            path = self.folder / f"{new_id('segment')}{_SUFFIX}"
            file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
            # A drain may have taken the empty file for an abandoned one before we could lock it.
            if _claim(file):
                return file
            os.close(file)


@contextmanager
def open_segment(path: Path, *, even_if_in_use: bool) -> Iterator[Segment | None]:
    """Read a segment, and hold its lock if that can be had. Give None if it is gone or skipped."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        yield None
        return
    with file:
        is_ours = _claim(file.fileno())
        yield Segment(path, *parse(file.read()), is_ours) if is_ours or even_if_in_use else None


def frame(entry: bytes) -> bytes:
    head = _HEAD.pack(_MAGIC, len(entry), zlib.crc32(entry))
    return b"".join((head, zlib.crc32(head).to_bytes(4, "little"), entry))


def parse(data: bytes) -> tuple[list[bytes], bool]:
    """Return the sound entries, and whether anything but a torn last entry was wrong."""
    entries = []
    is_damaged = False
    position = 0
    while 0 <= position <= len(data) - _FRAME_SIZE:
        _, length, checksum = _HEAD.unpack_from(data, position)
        start = position + _FRAME_SIZE
        head, head_checksum = data[position : start - 4], data[start - 4 : start]
        if not head.startswith(_MAGIC) or zlib.crc32(head).to_bytes(4, "little") != head_checksum:
            is_damaged = True
            position = data.find(_MAGIC, position + 1)
            continue
        entry = data[start : start + length]
        position = start + length
        if zlib.crc32(entry) == checksum:
            entries.append(entry)
        elif len(entry) == length:
            is_damaged = True
    return entries, is_damaged


def _sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _claim(file: int) -> bool:
    """Lock a segment, unless another process holds it or has deleted it."""
    return lock(file, Mode.TRY_EXCLUSIVE) and os.fstat(file).st_nlink > 0


_RESERVED_BYTES = 128 << 10
_GAPS_SUFFIX = ".gaps"


class Gaps:
    """The trajectories that lack a call, remembered until SQL knows of it.

    Gaps arise when the disk is full, so the file that holds them gets its space beforehand.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._names: dict[str, None] = {}
        self._lock = threading.Lock()
        self._path = journal.folder / f"{new_id('reserve')}{_GAPS_SUFFIX}"
        self._file: int | None = None
        self._size = 0

    def reserve(self) -> None:
        with suppress(OSError):
            self._journal.create_folder()
            # Locked before it gets its name, or a drain might take it for a dead process's.
            partial = self._path.with_suffix(".new")
            self._file = os.open(partial, os.O_WRONLY | os.O_CREAT, 0o600)
            lock(self._file, Mode.TRY_EXCLUSIVE)
            partial.rename(self._path)
            os.write(self._file, bytes(_RESERVED_BYTES))

    def add(self, trajectory_id: str) -> None:
        with self._lock:
            if trajectory_id not in self._names:
                self._names[trajectory_id] = None
                self._append(f"{trajectory_id}\n".encode())

    @contextmanager
    def taken(self, *, even_if_in_use: bool) -> Iterator[set[str]]:
        """Give every process's gaps. They are forgotten if the block succeeds."""
        with self._lock:
            own = set(self._names)
        found, abandoned = set(own), []
        for path in set(self._journal.folder.glob(f"*{_GAPS_SUFFIX}")) - {self._path}:
            with suppress(FileNotFoundError), path.open("rb") as file:
                if is_abandoned := lock(file.fileno(), Mode.TRY_EXCLUSIVE):
                    abandoned.append(path)
                if is_abandoned or even_if_in_use:
                    found.update(_names_in(file.read()))
        yield found
        for path in abandoned:
            path.unlink(missing_ok=True)
        with self._lock:
            if own and own == self._names.keys():
                self._names.clear()
                used, self._size = self._size, 0
                self._append(bytes(used))
                self._size = 0

    def close(self) -> None:
        if self._file is not None:
            if not self._names:
                self._path.unlink(missing_ok=True)
            os.close(self._file)
            self._file = None

    def _append(self, data: bytes) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._size += os.pwrite(self._file, data, self._size)


def _names_in(data: bytes) -> list[str]:
    return [name.decode(errors="replace") for name in data.partition(b"\0")[0].split(b"\n")[:-1]]
