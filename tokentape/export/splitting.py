"""`--eval-fraction`: which split a trajectory is in.

A trajectory ties its prompt to its group. All that is tied together, over any number of steps, is
one family and takes one split: that which a cursor has given any of it before, or else that of the
hash of its oldest prompt.
"""

import sqlite3
from collections.abc import Callable
from enum import StrEnum
from typing import Any

from tokentape.engines.samples import samples_of
from tokentape.export.notes import Notes, digest
from tokentape.formats.selection import TrajectoryData
from tokentape.model.jsonio import objects
from tokentape.model.messages import without_spaces


class Split(StrEnum):
    TRAIN = "train"
    EVAL = "eval"


def ties_of(source: TrajectoryData, masked: Callable[[Any], Any]) -> list[str]:
    """Return the hashes of its prompt and its group. Without calls it has none.

    System text is no part of the prompt, since agents put the time and the folder there.
    """
    calls = (source.exchanges[key] for key in source.exchanges)
    if (first := next(calls, None)) is None:
        return []
    if first.purpose:
        first = next((call for call in calls if call.purpose is None), first)
    messages = objects(next(samples_of(first)).messages)
    asked = masked([message for message in messages if message.get("role") == "user"] or messages)
    info = source.trajectory
    prompt = digest(list(map(without_spaces, asked)))
    return [prompt, digest({"group": [info.run, info.group]})] if info.group else [prompt]


class Splitter:
    """A union-find on disk. `tie` all trajectories, oldest first, before asking for a split."""

    def __init__(self, fraction: float, scratch: sqlite3.Connection, notes: Notes) -> None:
        self._fraction, self._scratch, self._notes = fraction, scratch, notes
        scratch.execute("CREATE TABLE families (name PRIMARY KEY, parent, split)")

    def tie(self, ties: list[str]) -> bool:
        """Return False, and tie nothing, if they are in different splits already."""
        roots = sorted({self._root(name) for name in ties}, key=lambda root: root[0])
        splits = {split for _, _, split in roots if split}
        if len(splits) > 1:
            return False
        for _, name, _ in roots[1:]:
            self._set("parent", roots[0][1], name)
        for split in splits:
            self._set("split", split, roots[0][1])
        return True

    def split_of(self, ties: list[str]) -> Split | None:
        """Settle a trajectory's split. Return None if it has ties to both."""
        if not ties:
            return Split.TRAIN
        if not self.tie(ties):
            return None
        _, name, split = self._root(ties[0])
        is_drawn = int(name, 16) < self._fraction * 16 ** len(name)
        split = Split(split or (Split.EVAL if is_drawn else Split.TRAIN))
        self._set("split", split, name)
        for tie in ties:
            self._notes.set(f"split {tie}", split)
        return split

    def _root(self, name: str) -> tuple[int, str, str | None]:
        """Return the age, name and split of a family's oldest member."""
        query, path = "SELECT rowid, parent, split FROM families WHERE name = ?", []
        if self._scratch.execute(query, [name]).fetchone() is None:
            noted = self._notes.get(f"split {name}")
            self._scratch.execute("INSERT INTO families VALUES (?, NULL, ?)", [name, noted])
        while (row := self._scratch.execute(query, [name]).fetchone())[1]:
            path.append(name)
            name = row[1]
        for step in path[:-1]:
            self._set("parent", name, step)
        return row[0], name, row[2]

    def _set(self, column: str, value: str, name: str) -> None:
        self._scratch.execute(f"UPDATE families SET {column} = ? WHERE name = ?", [value, name])
