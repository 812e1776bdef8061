"""Letting a conversation go on although it holds something that Chat has no form for.

A request is rewritten into blocks or items that do have one. The result is what a translated
call's model saw, and never what a server that speaks the protocol itself saw.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tokentape.model.jsonio import JsonObject
from tokentape.protocols.base import UntranslatableError

T = TypeVar("T")

_SEARCHES = ("web_search", "web_fetch", "file_search")


@dataclass(slots=True)
class StandIns:
    """What one request's rewriting has done, by type of block, item or part."""

    left_out: set[str] = field(default_factory=set)
    rewritten: set[str] = field(default_factory=set)

    @property
    def notes(self) -> JsonObject:
        notes = {"content_left_out": self.left_out, "content_rewritten": self.rewritten}
        return {topic: sorted(kinds) for topic, kinds in notes.items() if kinds}

    def converted(
        self,
        request: JsonObject,
        convert: Callable[[JsonObject], T],
        rewrite: Callable[[JsonObject, "StandIns"], JsonObject],
    ) -> T:
        """Nearly every request converts as it is, and those are read only once."""
        try:
            return convert(request)
        except UntranslatableError:
            rewritten = rewrite(request, self)
            if not self.notes:
                raise
        return convert(rewritten)

    def notice(self, kind: str, what: str, name: str = "") -> str:
        """Return the line that the model reads in place of something."""
        self.left_out.add(kind)
        named = f"{what} ({name})" if name else what
        return f"[{named} cannot be shown to you here.]"

    def spelled(self, kind: str, value: Any) -> str:
        """Return a tool's result as text."""
        if isinstance(value, str):
            return value
        return json.dumps(self._readable(kind, value), ensure_ascii=False)

    def _readable(self, kind: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self._readable(kind, item) for item in value]
        if not isinstance(value, dict):
            return value
        return {
            key: self.notice(kind, "Encrypted text")
            if key.startswith("encrypted_")
            else self._readable(kind, item)
            for key, item in value.items()
            if item is not None and key != "cache_control"
        }


def search_refusal(hosted: Iterable[str], has_own_tools: bool, choice: object) -> str | None:
    """Agents take the answer to a request that offers only a search for what the search found."""
    search = next((kind for kind in hosted if kind.startswith(_SEARCHES)), None)
    if search is None or has_own_tools or choice == "none":
        return None
    return (
        f"tools: no search was run. {search!r} is a hosted tool, which this server does not have, "
        "and the request has no other that the model could call. Declare a tool of your own."
    )
