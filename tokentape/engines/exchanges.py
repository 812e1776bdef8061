"""From a request and how it ended to an exchange, for the proxy and for in-process capture."""

from dataclasses import dataclass
from typing import Any

from tokentape.engines.base import NO_EXTRAS, Engine, Extras
from tokentape.engines.reading import read_generations, route_notes, sampling_settings
from tokentape.engines.sampling import sampled_model
from tokentape.model import clock, jsonio
from tokentape.model.exchange import Exchange, Generation, Protocol, Status
from tokentape.model.jsonio import Document, JsonObject
from tokentape.model.names import new_id
from tokentape.protocols.base import Assembler, Previous, UntranslatableError, Wire
from tokentape.protocols.choices import error_message


@dataclass(slots=True)
class Outcome:
    """How a call ended."""

    http_status: int | None = None
    response: JsonObject | None = None
    """The upstream's whole response, evidence included."""
    raw: bytes = b""
    """The body as it came, unless it was a stream."""
    error: str | None = None
    disconnected: bool = False
    is_ours: bool = False
    """Whether the proxy answered, and not the upstream."""

    @classmethod
    def of_body(cls, http_status: int, body: bytes) -> "Outcome":
        return cls(http_status, jsonio.load_object(body), body)

    @classmethod
    def of_stream(
        cls,
        http_status: int,
        assembler: Assembler,
        *,
        broken_by: str | None = None,
        disconnected: bool = False,
    ) -> "Outcome":
        error = assembler.error
        if not (error or disconnected or assembler.finished):
            error = broken_by or "The stream ended before the reply was finished."
        return cls(http_status, assembler.response(), error=error, disconnected=disconnected)

    @property
    def succeeded(self) -> bool:
        return self.http_status is not None and 200 <= self.http_status < 300

    @property
    def failure(self) -> str | None:
        """Why a Chat reply is not to be taken for a whole one, if it is not."""
        response = self.response or {}
        finishes = [
            choice.get("finish_reason") for choice in jsonio.objects(response.get("choices"))
        ]
        if error := self.error or error_message(response):
            return error
        if self.disconnected:
            return "The client hung up."
        if "abort" in finishes or "error" in finishes:
            return "The engine aborted this reply."
        return None if finishes else "The upstream's answer holds no reply."


def read_exchange(
    protocol: Protocol,
    body: bytes,
    request: JsonObject,
    outcome: Outcome,
    engine: Engine,
    extras: Extras = NO_EXTRAS,
    **fields: Any,
) -> Exchange:
    """Return the exchange of one call. `request` is what the engine got, in `protocol`.

    `fields` sets or replaces fields of the exchange, at least `trajectory_id` and `started_at`.
    """
    response = outcome.response or {}
    generations = (
        read_generations(engine, protocol, request, response, extras) if outcome.succeeded else []
    )
    error = outcome.error or error_message(response)
    if not (error or outcome.disconnected or generations):
        error = f"The upstream answered HTTP {outcome.http_status} with no reply."
    model, response_id = sampled_model(request) or response.get("model"), response.get("id")
    values: dict[str, Any] = {
        "id": new_id("ex"),
        "protocol": protocol,
        "model": model if isinstance(model, str) else None,
        "status": _status(outcome, error, generations),
        "http_status": outcome.http_status,
        "ended_at": clock.now(),
        "request_body": Document(body),
        "response_body": Document(outcome.raw or (lambda: _written(outcome.response))),
        "generations": generations,
        "response_id": response_id if isinstance(response_id, str) else None,
        "error": error,
        "sampling": sampling_settings(engine, request, response),
        "engine": engine.name,
        "notes": route_notes(response) if engine.by_tokens else {},
    }
    return Exchange(**values | fields)


def chat_form(wire: Wire, request: JsonObject, previous: Previous | None = None) -> Document | None:
    """Return the `chat_body` for a request that went upstream in its own protocol."""
    try:
        translation = wire.translate(request, previous) if wire.translate else None
    except UntranslatableError:
        return None
    if translation is None or translation.has_stand_ins:
        return None
    return Document.of(translation.chat_request)


def _written(response: JsonObject | None) -> bytes:
    return b"" if response is None else jsonio.dumps(response)


def _status(outcome: Outcome, error: str | None, generations: list[Generation]) -> Status:
    finishes = {generation.finish_reason for generation in generations}
    if outcome.disconnected:
        return Status.DISCONNECTED
    if "abort" in finishes:
        return Status.ABORTED
    return Status.ERROR if error or "error" in finishes else Status.COMPLETE
