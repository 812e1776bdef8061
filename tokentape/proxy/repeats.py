"""The short way through the relay, for as long as a stream's chunks keep one shape.

Work that is done for one event at a time runs on cold caches, at several times its usual cost.
So such events are passed on as bytes, and are parsed and assembled later, together.
"""

from contextlib import suppress

from tokentape.engines.base import Ask
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject
from tokentape.protocols import sse
from tokentape.protocols.base import Translation
from tokentape.protocols.stencil import Cutter, Stencil


class Repeats:
    def __init__(self, ask: Ask, translation: Translation | None) -> None:
        self._ask = ask
        self._translation = translation
        self._stencil: Stencil | None = None
        self._cutter: Cutter | None = None

    def expect(self, chunk: JsonObject) -> None:
        """Get ready for more chunks like this one, if the one before was like it too."""
        # A translation reads the logprobs that its caller has asked for.
        if self._translation and "logprobs" not in self._ask.switches:
            return
        last, stencil = self._stencil, Stencil.of(chunk)
        self._stencil = stencil
        if last is None or stencil is None or last.event != stencil.event:
            return
        with suppress(ValueError):
            if self._translation:
                self._cutter = Cutter(stencil.event)
            elif self._ask.hide(hidden := stencil.chunk_with()):
                self._cutter = Cutter(stencil.event, sse.encode(jsonio.dumps(hidden)))

    def take(self, event: bytes) -> bytes | None:
        """Return what the agent gets for an event, or None if the event has to be parsed."""
        ready = self._cutter.take(event) if self._cutter else None
        if ready and self._translation and self._stencil:
            return self._translation.events(self._stencil.chunk_with(_text_in(ready)))
        return ready

    def end(self) -> JsonObject | None:
        """Stop taking events, and return those taken as one chunk, or raise ValueError."""
        cutter, self._cutter = self._cutter, None
        return cutter.merged() if cutter and cutter.cut else None


def _text_in(string: bytes) -> str:
    """Bytes that are no UTF-8 are reported when the events are merged."""
    text = string.decode(errors="replace")
    return str(jsonio.loads(text)) if "\\" in text else text[1:-1]
