"""`--dedupe`: of the trajectories that hold the same conversations, the first is written."""

from collections.abc import Iterable, Sequence

from tokentape.engines.samples import samples_of
from tokentape.export.notes import Notes, digest
from tokentape.model.exchange import Exchange, Status
from tokentape.model.jsonio import as_object
from tokentape.model.messages import (
    reasoning_key,
    said_key,
)

_WRITTEN, _REPEAT = "conversation ", "repeat "
_RELEASED = "released"


def fingerprint(exchanges: Iterable[Exchange]) -> str | None:
    """Hash what was asked and answered, apart from call ids, spacing and side calls."""
    conversations = set()
    for exchange in exchanges:
        if exchange.status is Status.COMPLETE and exchange.purpose is None:
            for sample in samples_of(exchange):
                messages = map(as_object, [*sample.messages, sample.reply])
                keys = list(map(said_key, messages))
                tools = sample.chat_request.get("tools") or None
                conversations.add(digest([keys, reasoning_key(sample.reply), tools]))
    return digest(sorted(conversations)) if conversations else None


class Repeats:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes

    def is_repeat(self, trajectory_id: str, fingerprint: str) -> bool:
        first = self._notes.get(_WRITTEN + fingerprint)
        if first in (None, digest(trajectory_id)):
            return False
        self._notes.set(_REPEAT + trajectory_id, first)
        return True

    def note_written(self, trajectory_id: str, fingerprint: str) -> None:
        self._notes.set(_WRITTEN + fingerprint, digest(trajectory_id))
        if self._notes.get(_REPEAT + trajectory_id):
            self._notes.set(_REPEAT + trajectory_id, None)

    def release(self, without_rows: Sequence[str]) -> None:
        """Forget these trajectories. Those that were left out in their favour become due."""
        for name in self._notes.remove_with([digest(name) for name in without_rows]):
            if name.startswith(_REPEAT):
                self._notes.set(name, _RELEASED)

    def take_released(self) -> set[str]:
        return {name.removeprefix(_REPEAT) for name in self._notes.remove_with([_RELEASED])}
