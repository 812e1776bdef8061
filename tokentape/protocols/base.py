"""What the relay needs from a protocol."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol as Interface

from tokentape.model.exchange import Exchange, Protocol
from tokentape.model.jsonio import JsonObject, load_object

OUTPUT_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")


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


class UntranslatableError(ValueError):
    """The request holds something that has no faithful Chat form. The message names it."""


@dataclass(frozen=True, slots=True)
class Previous:
    """The earlier exchange that a request continues by naming its response id."""

    request: JsonObject
    response: JsonObject
    chat_request: JsonObject

    @classmethod
    def of(cls, exchange: Exchange | None) -> "Previous | None":
        """None if it has no Chat form to go on from."""
        if exchange is None or exchange.chat_body is None:
            return None
        # Parsed afresh, so that a remembered exchange does not keep the parsed conversation alive.
        bodies = (exchange.request_body, exchange.response_body, exchange.chat_body)
        return cls(*(load_object(body.raw) or {} for body in bodies))


class Translation(Interface):
    """One call, turned into Chat on the way up and back into the agent's protocol on the way down.

    `error` is None unless the reply failed, was aborted or was cut short.
    """

    @property
    def chat_request(self) -> JsonObject: ...

    @property
    def notes(self) -> JsonObject:
        """What the exchange should say of the translation, such as tools that were left out."""

    @property
    def has_stand_ins(self) -> bool:
        """Whether `chat_request` differs from what a server of the agent's protocol would read."""

    @property
    def refusal(self) -> str | None:
        """Why the call is not to be served from Chat, although it has a Chat form."""

    def events(self, chunk: JsonObject) -> bytes:
        """Return the events for one Chat chunk. None of them ends the reply."""

    def keep_alive(self) -> bytes:
        """Return events that hold off the agent's idle timeout, also before the first chunk."""

    def failure(self, chat_response: JsonObject, error: str | None) -> str | None:
        """Return why the agent is to get an error in place of this reply, if it is."""

    def last_events(self, chat_response: JsonObject, error: str | None) -> bytes:
        """Return the events that end the stream, given the rebuilt Chat response."""

    def response(self, chat_response: JsonObject, error: str | None) -> JsonObject:
        """Return the whole response. After a stream it has the ids and items of the events."""


@dataclass(frozen=True, slots=True)
class Wire:
    """It goes to another process with a large reply, so it holds no lambdas."""

    protocol: Protocol
    path: str
    """The route, below `/v1`."""
    assembler: Callable[[JsonObject], Assembler]
    """Starts an assembler for the reply to a request."""
    error_body: Callable[[int, str, str], JsonObject]
    """Shapes an HTTP status, a code and a message as this protocol's error."""
    translate: Callable[[JsonObject, Previous | None], Translation] | None = None
    """Starts a translation, or raises UntranslatableError. None where engines give evidence."""
    groupable_messages: Callable[[JsonObject], list[JsonObject]] | None = None
    """Gives a request's Chat messages less what has no Chat form. That is enough to group it."""
    output_limit: str = "max_tokens"
    default_output_limit: int | None = None
    count_path: str | None = None
    """The route that counts a request's tokens, below `/v1`."""
    count_object: str | None = None
    """The `object` that its answer names."""
