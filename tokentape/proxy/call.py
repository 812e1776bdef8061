"""One model call on its way through the relay, and the exchange that it becomes."""

from dataclasses import dataclass, field
from urllib.parse import quote

from tokentape.engines.base import Ask, Engine
from tokentape.engines.reading import read_generations, sampling_settings
from tokentape.model import clock, jsonio
from tokentape.model.exchange import Exchange, Generation, Status
from tokentape.model.jsonio import Document, JsonObject
from tokentape.model.names import new_id
from tokentape.protocols.base import Wire
from tokentape.protocols.choices import error_message
from tokentape.proxy.asgi import Headers
from tokentape.proxy.grouping import Placement
from tokentape.proxy.routes import Identity

_SHORTEST_SECRET = 8


@dataclass(slots=True)
class Outcome:
    """How a call ended."""

    http_status: int | None = None
    response: JsonObject | None = None
    """The upstream's whole response, evidence included."""
    raw: bytes = b""
    """The body, where it was no JSON object."""
    error: str | None = None
    disconnected: bool = False


@dataclass(slots=True)
class Call:
    wire: Wire
    identity: Identity
    placement: Placement
    body: bytes
    request: JsonObject
    started_at: int
    secret: bytes = b""
    engine: Engine = field(default_factory=Engine)
    ask: Ask = field(default_factory=Ask)
    first_byte_at: int | None = None
    streamed: bool = False
    is_recorded: bool = False
    notes: JsonObject = field(default_factory=dict)

    @property
    def reply_headers(self) -> Headers:
        return [(b"x-trajectory-id", quote(self.placement.trajectory_id, safe=":@+,=").encode())]

    def upstream_body(self) -> bytes:
        """Return the agent's bytes with the switches in them."""
        switches = self.ask.switches
        if not switches:
            return self.body
        body = self.body.rstrip()
        if (
            body.startswith(b"{")
            and body.endswith(b"}")
            and self.request.keys().isdisjoint(switches)
        ):
            return b"%b,%b" % (body[:-1], jsonio.dumps(switches)[1:])
        return jsonio.dumps(jsonio.loads_exact(self.body) | switches)

    def to_exchange(self, outcome: Outcome) -> Exchange:
        response = outcome.response or {}
        succeeded = outcome.http_status is not None and 200 <= outcome.http_status < 300
        generations = []
        if succeeded:
            generations = read_generations(self.engine, self.wire.protocol, self.request, response)
        error = outcome.error or error_message(response)
        if not error and not outcome.disconnected and not (succeeded and generations):
            error = f"The upstream answered HTTP {outcome.http_status} with no reply."
        model = self.request.get("model") or response.get("model")
        response_id = response.get("id")
        parent = self.placement.parent
        return Exchange(
            id=new_id("ex"),
            trajectory_id=self.placement.trajectory_id,
            protocol=self.wire.protocol,
            model=model if isinstance(model, str) else None,
            status=_status(outcome, error, generations),
            http_status=outcome.http_status,
            started_at=self.started_at,
            first_byte_at=self.first_byte_at,
            ended_at=clock.now(),
            request_body=Document(self.body),
            response_body=Document(self._seen_by_agent(outcome, is_error=bool(error))),
            generations=generations,
            streamed=self.streamed,
            response_id=response_id if isinstance(response_id, str) else None,
            error=error and self._redact(jsonio.text_bytes(error)).decode(errors="replace"),
            grouped_by=self.placement.grouped_by,
            grouping_tie=self.placement.tie,
            parent_id=parent.exchange_id if parent else None,
            thread=self.identity.thread,
            purpose=self.identity.purpose,
            overrides=self.ask.switches,
            sampling=sampling_settings(self.request),
            engine=self.engine.name,
            notes=self.notes,
        )

    def without_evidence(self, response: JsonObject) -> JsonObject:
        """Return a whole response as it would be had nothing been added to the request."""
        if not self.ask.switches or not isinstance(response.get("choices"), list):
            return response
        copy = response | {"choices": [dict(c) for c in jsonio.objects(response["choices"])]}
        self.engine.ask(self.wire.protocol, self.request | {"stream": False}).hide(copy)
        return copy

    def _seen_by_agent(self, outcome: Outcome, *, is_error: bool) -> bytes:
        body = outcome.raw
        if outcome.response is not None:
            body = jsonio.dumps(self.without_evidence(outcome.response))
        return self._redact(body) if is_error else body

    def _redact(self, text: bytes) -> bytes:
        """Servers quote a key that they refuse."""
        is_secret = len(self.secret) >= _SHORTEST_SECRET
        return text.replace(self.secret, b"[redacted]") if is_secret else text


def _status(outcome: Outcome, error: str | None, generations: list[Generation]) -> Status:
    finishes = {generation.finish_reason for generation in generations}
    if outcome.disconnected:
        return Status.DISCONNECTED
    if "abort" in finishes:
        return Status.ABORTED
    return Status.ERROR if error or "error" in finishes else Status.COMPLETE
