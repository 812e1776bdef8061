"""Locks on files, between processes. Each ends with its process, however that dies."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from pathlib import Path


class Mode(Enum):
    """The first two wait for the lock. The others give up at once if it is taken."""

    SHARED = fcntl.LOCK_SH
    EXCLUSIVE = fcntl.LOCK_EX
    TRY_SHARED = fcntl.LOCK_SH | fcntl.LOCK_NB
    TRY_EXCLUSIVE = fcntl.LOCK_EX | fcntl.LOCK_NB


def lock(descriptor: int, mode: Mode) -> bool:
    """Lock an open file until it is closed, and return whether that worked."""
    try:
        fcntl.flock(descriptor, mode.value)
    except BlockingIOError:
        return False
    return True


@contextmanager
def locked(path: Path, mode: Mode) -> Iterator[bool]:
    with path.open("w+") as file:
        yield lock(file.fileno(), mode)
