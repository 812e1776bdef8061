"""What a run remembers of the trajectories so far. It lies on disk, and a cursor keeps it."""

import hashlib
import sqlite3
from collections.abc import Sequence
from typing import Any

from tokentape.capture_store.export_cursors import Cursor
from tokentape.model import jsonio

_AT_ONCE = 1000


def digest(value: Any) -> str:
    return hashlib.blake2b(jsonio.dumps(value), digest_size=16).hexdigest()


class Notes:
    def __init__(self, scratch: sqlite3.Connection, cursor: Cursor | None) -> None:
        self._scratch, self._cursor = scratch, cursor
        scratch.execute("CREATE TABLE notes (name PRIMARY KEY, value) WITHOUT ROWID")
        scratch.execute("CREATE INDEX by_value ON notes (value)")

    def get(self, name: str) -> str | None:
        for (value,) in self._scratch.execute("SELECT value FROM notes WHERE name = ?", [name]):
            return None if value is None else str(value)
        return self._cursor.note(name) if self._cursor else None

    def set(self, name: str, value: str | None) -> None:
        self._scratch.execute("REPLACE INTO notes VALUES (?, ?)", [name, value])

    def remove_with(self, values: Sequence[str]) -> list[str]:
        """Remove the notes that have one of these values, and return their names."""
        earlier, wanted = self._cursor.notes_of(values) if self._cursor else [], set(values)
        query = "SELECT name FROM notes WHERE value = ?"
        own = [name for value in wanted for (name,) in self._scratch.execute(query, [value])]
        names = sorted({*own, *(name for name in earlier if self.get(name) in wanted)})
        for name in names:
            self.set(name, None)
        return names

    def save(self) -> None:
        """Hand them to the cursor, where they count once the run is published."""
        rows = self._scratch.execute("SELECT name, value FROM notes")
        while self._cursor and (some := rows.fetchmany(_AT_ONCE)):
            self._cursor.save_notes(some)
