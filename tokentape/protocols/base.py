"""What the relay needs from a protocol."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol as Interface

from tokentape.model.exchange import Protocol
from tokentape.model.jsonio import JsonObject


class Assembler(Interface):
    """Rebuilds a stream into the response that the same call would have got unstreamed."""

    @property
    def finished(self) -> bool:
        """Whether the events so far tell an agent that the reply is over."""

    @property
    def error(self) -> str | None:
        """The failure that the stream reported, if it did."""

    def add(self, event: JsonObject) -> None: ...

    def response(self) -> JsonObject: ...


@dataclass(frozen=True, slots=True)
class Wire:
    protocol: Protocol
    path: str
    """The route, below `/v1`."""
    assembler: Callable[[JsonObject], Assembler]
    """Starts an assembler for the reply to a request."""
    error_body: Callable[[int, str, str], JsonObject]
    """Shapes an HTTP status, a code and a message as this protocol's error."""
