"""The trajectories that lack a call, remembered until SQL knows of it.

Gaps arise when the disk is full, so the file that holds them gets its space beforehand.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tokentape.capture_store.ingest.journal import Journal
from tokentape.capture_store.locks import Mode, lock
from tokentape.model.names import new_id

_RESERVED_BYTES = 128 << 10
_SUFFIX = ".gaps"


class Gaps:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._names: dict[str, None] = {}
        self._lock = threading.Lock()
        self._path = journal.folder / f"{new_id('reserve')}{_SUFFIX}"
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
        for path in set(self._journal.folder.glob(f"*{_SUFFIX}")) - {self._path}:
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
