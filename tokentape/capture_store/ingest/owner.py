"""Which database a journal is for.

Whoever drains a folder takes every call in it. So all its servers must use one database, and none
may come with another while calls wait.
"""

import os
from contextlib import ExitStack, suppress
from pathlib import Path

from tokentape.capture_store.database import StoreError
from tokentape.capture_store.ingest.gaps import has_gaps
from tokentape.capture_store.ingest.journal import Journal
from tokentape.capture_store.locks import Mode, lock

_NAME = "database"
"""Holds the database's name. Each running server has a shared lock on it."""
_REACHED = "database-reached"
"""Until this exists the name may be a mistake, which the next server is free to correct."""


def owner_of(journal: Journal) -> str:
    with suppress(OSError):
        return (journal.folder / _NAME).read_text()
    return ""


def claim(journal: Journal, name: str) -> ExitStack:
    """Keep the journal for this database until the result is closed, or raise StoreError."""
    # The recorder tells of a journal that cannot be written.
    with suppress(OSError), ExitStack() as held, ExitStack() as deciding:
        journal.create_folder()
        deciding.callback(os.close, folder := os.open(journal.folder, os.O_RDONLY))
        lock(folder, Mode.EXCLUSIVE)
        path = journal.folder / _NAME
        held.callback(os.close, file := os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        if (owner := owner_of(journal)) != name:
            if owner:
                _check_is_free(journal, owner, file)
            _reached(journal).unlink(missing_ok=True)
            path.write_text(name)
        lock(file, Mode.SHARED)
        return held.pop_all()
    return ExitStack()


def note_reached(journal: Journal) -> None:
    with suppress(OSError):
        if not _reached(journal).exists():
            _reached(journal).touch(0o600)


def _check_is_free(journal: Journal, owner: str, file: int) -> None:
    data_dir = journal.folder.parent
    if not lock(file, Mode.TRY_EXCLUSIVE):
        raise StoreError(
            f"A server with another database ({owner}) is running in {data_dir}. Give this one "
            "its own --data-dir."
        )
    if _reached(journal).exists() and (journal.paths() or has_gaps(journal)):
        raise StoreError(
            f"{data_dir} holds calls for another database ({owner}). Use another --data-dir, or "
            "drain them first with `tokentape worker --once` and that --db. If this is the same "
            f"database under a new name, delete {_reached(journal)}."
        )


def _reached(journal: Journal) -> Path:
    return journal.folder / _REACHED
