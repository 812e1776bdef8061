"""One model call on its way through the relay, and the exchange that it becomes."""

from dataclasses import dataclass, field
from urllib.parse import quote

from tokentape.engines.base import Engine, EvidenceRequest, Extras
from tokentape.engines.exchanges import Outcome, read_exchange
from tokentape.model import jsonio
from tokentape.model.exchange import Exchange, TokenIds
from tokentape.model.jsonio import Document, JsonObject
from tokentape.preserve.keys import Transcript
from tokentape.protocols.base import Translation, Wire
from tokentape.protocols.chat import CHAT
from tokentape.protocols.choices import error_message
from tokentape.proxy.admission.routes import Identity
from tokentape.proxy.asgi import Headers, RefusalError, redact
from tokentape.proxy.grouping.grouper import Placement


@dataclass(slots=True)
class Preserved:
    """What `--preserve-history` knows about a call."""

    upstream: str
    transcript: Transcript | None = None
    """None if the call's replies are not to be kept."""
    ids: TokenIds | None = None
    fields: JsonObject = field(default_factory=dict)
    """They carry the ids up. They are stored only if the evidence does not hold the same ids."""


@dataclass(slots=True)
class Call:
    wire: Wire
    identity: Identity
    placement: Placement
    body: bytes
    request: JsonObject
    started_at: int
    secret: bytes = b""
    query: bytes = b""
    headers: Headers = field(default_factory=list)
    """The agent's headers that may go upstream."""
    translation: Translation | None = None
    """The call as Chat. It is also made for a native call, whose exchange needs that form."""
    untranslatable: RefusalError | None = None
    is_translated: bool = False
    engine: Engine = field(default_factory=Engine)
    extras: Extras = field(default_factory=Extras)
    pins: JsonObject = field(default_factory=dict)
    ask: EvidenceRequest = field(default_factory=EvidenceRequest)
    refused: tuple[str, str] | None = None
    """Which switches were taken out again, as the name of a note, and the engine's reason."""
    preserved: Preserved | None = None
    base_model: str | None = None
    weight_version: str | None = None
    first_byte_at: int | None = None
    streamed: bool = False
    is_recorded: bool = False
    own_seconds: float = 0.0
    """The time spent here before the request went up and after its reply came down."""
    notes: JsonObject = field(default_factory=dict)

    @property
    def reply_headers(self) -> Headers:
        return [(b"x-trajectory-id", quote(self.placement.trajectory_id, safe=":@+,=").encode())]

    @property
    def translating(self) -> Translation | None:
        return self.translation if self.is_translated else None

    @property
    def upstream_wire(self) -> Wire:
        return CHAT if self.is_translated else self.wire

    @property
    def upstream_request(self) -> JsonObject:
        """The request in the upstream's protocol, pinned, but without the evidence switches."""
        request = self.translating.chat_request if self.translating else self.request
        return request | self.pins if self.pins else request

    def upstream_body(self) -> bytes:
        """Return the request to send. The agent's own bytes are kept wherever they can be."""
        added = self.pins | self.ask.switches
        if self.preserved:
            added |= self.preserved.fields
        if self.translating:
            return jsonio.dumps(self.translating.chat_request | added)
        if not added:
            return self.body
        body = self.body.rstrip()
        if body.startswith(b"{") and body.endswith(b"}") and self.request.keys().isdisjoint(added):
            return b"%b,%b" % (body[:-1], jsonio.dumps(added)[1:])
        return jsonio.dumps(jsonio.loads_exact(self.body) | added)

    def finish(self, outcome: Outcome) -> tuple[Exchange, bytes]:
        """Return the exchange, and the body that the agent gets if the reply is not streamed."""
        parent = self.placement.parent
        exchange = read_exchange(
            self.upstream_wire.protocol,
            self.body,
            self.upstream_request | self.ask.switches,
            outcome,
            self.engine,
            self.extras,
            trajectory_id=self.placement.trajectory_id,
            started_at=self.started_at,
            first_byte_at=self.first_byte_at,
            streamed=self.streamed,
            grouped_by=self.placement.grouped_by,
            grouping_tie=self.placement.tie,
            parent_id=parent.exchange_id if parent else None,
            thread=self.identity.thread,
            purpose=self.identity.purpose,
            translated=self.is_translated,
            overrides=self.pins | self.ask.switches,
            base_model=self.base_model,
            notes=self.notes,
        )
        exchange.protocol = self.wire.protocol
        if self.translation:
            exchange.chat_body = Document.of(self.translation.chat_request)
        response = self.answer(outcome)
        is_untouched = response is outcome.response and outcome.raw
        body = outcome.raw if response is None or is_untouched else jsonio.dumps(response)
        if self.translating and response:
            exchange.response_id = response.get("id")
            exchange.notes |= self.translating.notes
        exchange.response_body = Document(self._to_store(response, body, exchange))
        if exchange.error:
            exchange.error = self.redacted(exchange.error)
        return exchange, body

    def answer(self, outcome: Outcome) -> JsonObject | None:
        """Return the whole response as the agent is to see it, or None if it is no JSON object."""
        response = outcome.response
        if self.translating and not outcome.is_ours:
            if outcome.succeeded:
                return self.translating.response(response or {}, failure_of(outcome))
            if outcome.http_status:
                message = error_message(response or {}) or outcome.raw.decode(errors="replace")
                return self.wire.error_body(outcome.http_status, "upstream_error", message)
        if (
            response is None
            or not self.ask.switches
            or not isinstance(response.get("choices"), list)
        ):
            return response
        copy = response | {"choices": [dict(c) for c in jsonio.objects(response["choices"])]}
        whole = self.upstream_request | {"stream": False}
        self.engine.ask(self.wire.protocol, whole, self.extras).hide(copy)
        return copy

    def redacted(self, text: str) -> str:
        return redact(jsonio.text_bytes(text), self.secret).decode(errors="replace")

    def _to_store(self, response: JsonObject | None, body: bytes, exchange: Exchange) -> bytes:
        if response and any(g.routed_experts is not None for g in exchange.generations):
            # They cover the whole conversation, and the generations hold them in linear space.
            choices = [
                c | {"routed_experts": None} for c in jsonio.objects(response.get("choices"))
            ]
            return jsonio.dumps(response | {"choices": choices}) if choices else body
        return redact(body, self.secret) if exchange.error else body


def failure_of(outcome: Outcome) -> str | None:
    """Say why a Chat reply is not to be taken for a whole one, if it is not."""
    response = outcome.response or {}
    finishes = [choice.get("finish_reason") for choice in jsonio.objects(response.get("choices"))]
    if error := outcome.error or error_message(response):
        return error
    if outcome.disconnected:
        return "The client hung up."
    if "abort" in finishes or "error" in finishes:
        return "The engine aborted this reply."
    return None if finishes else "The upstream's answer holds no reply."
