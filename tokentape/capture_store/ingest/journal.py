"""The journal: append-only segment files of checksummed entries.

An entry is with the operating system before `append` returns, so it survives the death of the
process. After `flush` it is on the disk, and survives a power cut.

A process holds a lock on the segment that it appends to, and opens the next before it lets go.
So it needs no free descriptor to write a call, and the lock shows that it is alive. Any process
may read any segment, and whoever gets the lock may delete it once its entries are in SQL.

Beside each segment is its index, with a mark for each entry that says whose call it is. Damage to
the segment leaves the index to tell what is missing.
"""

import errno
import itertools
import os
import struct
import tempfile
import threading
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tokentape.capture_store.locks import Mode, lock
from tokentape.model.names import new_id

_MAGIC = b"TTJ"
_VERSION = 2
_READABLE = (1, 2)
_HEAD = struct.Struct("<3sBII")  # magic, format version, length of the entry, its CRC
_FRAME_SIZE = _HEAD.size + 4  # The head has its own CRC, to tell a torn entry from a wrong length.
_SEGMENT_BYTES = 8 << 20
_SUFFIX = ".journal"
_INDEX_SUFFIX = ".index"
_NO_DESCRIPTOR = (errno.EMFILE, errno.ENFILE)


@dataclass(frozen=True, slots=True)
class Segment:
    path: Path
    marks: list[bytes]
    entries: list[bytes]
    is_damaged: bool
    is_ours: bool
    """Whether we hold its lock, so that nothing more can be appended."""


@dataclass(slots=True)
class _Open:
    """A segment that this process writes, as descriptors."""

    path: Path
    file: int
    index: int
    folder: int
    size: int = 0
    synced_size: int = 0

    def sync(self) -> None:
        size = self.size
        if size > self.synced_size:
            os.fdatasync(self.file)
            if not self.synced_size:
                os.fsync(self.folder)
            self.synced_size = size

    def close(self) -> None:
        for file in (self.index, self.folder, self.file):
            os.close(file)


class Journal:
    def __init__(self, folder: Path, max_bytes: int | None = None, *, syncs: bool = True) -> None:
        self.folder = folder
        self.syncs = syncs
        self.writer = new_id("segment")
        self.backlog_bytes = 0
        """As last measured, plus what this process has appended since."""
        self.failed_up_to = 0
        """The number of the last entry that a failed sync may have lost."""
        self.sync_error: OSError | None = None
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._flushing = threading.Lock()
        self._current: _Open | None = None
        self._ended: list[_Open] = []
        """Segments that get no more entries, and stay open until they are synced."""
        self._segment_numbers = itertools.count()
        self._count = 0

    def open(self) -> None:
        """Be ready for the next entry, or raise OSError."""
        with self._lock:
            self._current = self._current or self._create_segment()

    def append(self, entry: bytes, mark: bytes | None = None) -> int:
        """Write one entry and return its number, from 1. Or raise OSError."""
        data = frame(entry)
        with self._lock:
            self._check_limit(len(data))
            self._current = segment = self._current or self._create_segment()
            self.backlog_bytes += len(data)
            try:
                _write(segment.file, data)
                if mark:
                    _write(segment.index, frame(mark))
            except OSError:
                self._end_segment(is_broken=True)  # A torn entry is always a segment's last.
                raise
            segment.size += len(data)
            self._count += 1
            if segment.size >= _SEGMENT_BYTES:
                self._end_segment()
            return self._count

    def flush(self) -> None:
        """Put every entry so far on the disk. A failure moves `failed_up_to`."""
        with self._flushing:
            with self._lock:
                ended, self._ended = self._ended, []
                segments = [*ended, self._current] if self._current else ended
            try:
                for segment in segments if self.syncs else ():
                    segment.sync()
            except OSError as error:
                # The kernel reports a lost page once, so a later sync of this file proves nothing.
                with self._lock:
                    self.sync_error, self.failed_up_to = error, self._count
                    self._end_segment(is_broken=True)
            finally:
                for segment in ended:
                    segment.close()

    def seal(self) -> None:
        """End the current segment, so that it can be drained and deleted."""
        with self._lock:
            segment = self._current
            if segment and (segment.size or not os.fstat(segment.file).st_nlink):
                self._end_segment()
        self.flush()

    def close(self) -> None:
        with self._lock:
            self._retire(self._current)
            self._current = None
        self.flush()

    def create_folder(self) -> None:
        if not self.folder.is_dir():
            self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            self.folder.mkdir(0o700, exist_ok=True)
            for above in self.folder.absolute().parents[:2] if self.syncs else ():
                with suppress(PermissionError):  # It cannot be read, so we did not make it.
                    sync_folder(above)

    def measure(self) -> None:
        self.backlog_bytes = sum(map(_size_of, self.all_paths()))

    def check_room(self, size: int) -> None:
        """Raise OSError unless an entry of this size could be appended."""
        self._check_limit(size)
        self.open()
        with tempfile.TemporaryFile(dir=self.folder) as trial:
            trial.write(bytes(size))
            trial.flush()

    def all_paths(self) -> list[Path]:
        """Return every process's segments, each process's in the order of their writing."""
        return sorted(self.folder.glob(f"*{_SUFFIX}"))

    def paths(self) -> list[Path]:
        """Return the segments that hold anything."""
        return [path for path in self.all_paths() if _size_of(path)]

    def is_still_written(self, segment: Segment) -> bool:
        """Whether the process that wrote this segment is alive."""
        checked = {segment.path}
        writer = writer_of(segment.path)
        while segment.is_ours:
            # It may move on to another segment while we look, so we look until there is none.
            fresh = {path for path in self.all_paths() if writer_of(path) == writer} - checked
            if not fresh:
                return False
            if any(map(_is_locked, sorted(fresh)[-2:])):
                break
            checked |= fresh
        return True

    def set_aside(self, entry: bytes) -> Path:
        """Keep an entry that SQL refused. Moving its file back into the journal tries it again."""
        path = self._rejected() / f"{new_id('entry')}{_SUFFIX}"
        path.touch(0o600)
        path.write_bytes(frame(entry))
        return path

    def discard(self, segment: Segment, *, keep: bool) -> None:
        """Remove a drained segment, or keep it aside for what may be left in it."""
        segment.path.with_suffix(_INDEX_SUFFIX).unlink(missing_ok=True)
        if keep:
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

    def _end_segment(self, *, is_broken: bool = False) -> None:
        try:
            following = self._current and self._create_segment()
        except OSError as error:
            if error.errno in _NO_DESCRIPTOR and not is_broken:
                return  # Better a long segment than none.
            following = None
        self._retire(self._current)
        self._current = following

    def _retire(self, segment: _Open | None) -> None:
        if segment is None:
            return
        if not segment.size:
            _remove(segment.path)
        if segment.size and self.syncs:
            self._ended.append(segment)
        else:
            segment.close()

    def _create_segment(self) -> _Open:
        self.create_folder()
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
        while True:
            path = self.folder / f"{self.writer}.{next(self._segment_numbers):012}{_SUFFIX}"
            with ExitStack() as undo:
                undo.callback(os.close, folder := os.open(self.folder, os.O_RDONLY))
                undo.callback(os.close, file := os.open(path, flags, 0o600))
                undo.callback(_remove, path)
                # A drain may have taken the empty file for an abandoned one before we locked it.
                if _claim(file):
                    index = os.open(path.with_suffix(_INDEX_SUFFIX), flags, 0o600)
                    undo.pop_all()
                    return _Open(path, file, index, folder)


def writer_of(path: Path) -> str:
    return path.name.partition(".")[0]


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
        if not (is_ours or even_if_in_use):
            yield None
            return
        # The index is written last and read first, so that it never lists more than is there.
        marks: list[bytes] = []
        with suppress(FileNotFoundError):
            marks, _ = parse(path.with_suffix(_INDEX_SUFFIX).read_bytes())
        yield Segment(path, marks, *parse(file.read()), is_ours)


def frame(entry: bytes) -> bytes:
    head = _HEAD.pack(_MAGIC, _VERSION, len(entry), zlib.crc32(entry))
    return b"".join((head, zlib.crc32(head).to_bytes(4, "little"), entry))


def parse(data: bytes) -> tuple[list[bytes], bool]:
    """Return the sound entries, and whether anything but a torn last entry was wrong."""
    entries = []
    is_damaged = False
    position = 0
    while 0 <= position <= len(data) - _FRAME_SIZE:
        magic, version, length, checksum = _HEAD.unpack_from(data, position)
        start = position + _FRAME_SIZE
        head, head_checksum = data[position : start - 4], data[start - 4 : start]
        is_known = magic == _MAGIC and version in _READABLE
        if not is_known or zlib.crc32(head).to_bytes(4, "little") != head_checksum:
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


def sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _write(file: int, data: bytes) -> None:
    written = os.write(file, data)
    while written < len(data):
        written += os.write(file, memoryview(data)[written:])


def _remove(path: Path) -> None:
    with suppress(OSError):  # A drain will.
        path.with_suffix(_INDEX_SUFFIX).unlink(missing_ok=True)
        path.unlink(missing_ok=True)


def _size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _is_locked(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return not lock(file.fileno(), Mode.TRY_SHARED)
    return False


def _claim(file: int) -> bool:
    """Lock a segment, unless another process holds it or has deleted it."""
    return lock(file, Mode.TRY_EXCLUSIVE) and os.fstat(file).st_nlink > 0
