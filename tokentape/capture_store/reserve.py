"""Room kept beside a SQLite file for pruning, since SQLite must write in order to delete."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tokentape.capture_store.locks import Mode, lock

_KEPT_BELOW_BYTES = 1 << 30
_MAX_BYTES = 64 << 20


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(path.parent).free


def is_filling_up(path: Path) -> bool:
    return free_bytes(path) < _KEPT_BELOW_BYTES


class Reserve:
    """A file of zeros, which exists only on a disk that is filling up."""

    def __init__(self, database: Path | None) -> None:
        self._path = database and database.with_name(f"{database.name}.reserve")

    def keep(self) -> None:
        with suppress(OSError):
            if self._path is None or not is_filling_up(self._path):
                return
            with open(self._path, "ab", opener=_private) as file:
                size = file.tell()
                wanted = min((free_bytes(self._path) + size) // 4, _MAX_BYTES)
                if size < wanted // 2 and lock(file.fileno(), Mode.TRY_EXCLUSIVE):
                    file.write(bytes(wanted - size))

    @contextmanager
    def released(self) -> Iterator[None]:
        """Give the room back, and keep every process from taking it again until the block ends."""
        if self._path is None or not self._path.exists():
            yield
            return
        with open(self._path, "ab", opener=_private) as file:
            lock(file.fileno(), Mode.SHARED)
            file.truncate(0)
            yield


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
