"""What goes up for a call: to which engine, in which protocol, and with what added."""

from dataclasses import dataclass, field, replace
from functools import partial

from tokentape.cluster.controls import Controls
from tokentape.engines.base import NO_EXTRAS, Engine, EvidenceRequest, Extras
from tokentape.engines.continuation import Miss
from tokentape.engines.exchanges import Outcome
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject
from tokentape.preserve import OutgoingCall
from tokentape.preserve.preserver import Preserver, Prompt
from tokentape.protocols.base import OUTPUT_LIMITS, Translation, Wire
from tokentape.protocols.chat import CHAT
from tokentape.protocols.choices import error_message, failure_cause
from tokentape.proxy.asgi import Headers, RefusalError, redact
from tokentape.proxy.call import Call
from tokentape.proxy.upstreams.pool import Pool
from tokentape.proxy.upstreams.upstream import Upstream


@dataclass(frozen=True, slots=True)
class Attempt:
    """One way to put a call to an engine. A retry or a failover makes a new one."""

    call: Call
    engine: Engine = field(default_factory=Engine)
    translation: Translation | None = None
    """Set if the call goes up as Chat in place of its own protocol."""
    pins: JsonObject = field(default_factory=dict)
    evidence: EvidenceRequest = field(default_factory=EvidenceRequest)
    extras: Extras = NO_EXTRAS
    base_model: str | None = None
    updates: int = 0
    """`Controls.updates`, when it was planned."""
    preserved: Prompt | None = None
    withheld: Prompt | None = None
    """The preserved prompt, while a try without it shows whether it was to blame."""
    refused: tuple[str, str] | None = None
    """Which switches were taken out again, as the name of a note, and the engine's reason."""

    @property
    def wire(self) -> Wire:
        return CHAT if self.translation else self.call.wire

    @property
    def request(self) -> JsonObject:
        """The request in the upstream's protocol, pinned, but without the evidence switches."""
        request = self.translation.chat_request if self.translation else self.call.request
        return request | self.pins if self.pins else request

    @property
    def has_additions(self) -> bool:
        return bool(self.evidence.switches or (self.preserved and self.preserved.fields))

    def http_request(self) -> tuple[str, bytes, Headers, bytes]:
        """Return the path, the query, the headers and the body to POST."""
        # A query such as `?beta=true` belongs to the agent's own protocol.
        query = b"" if self.translation else self.call.query
        return f"/v1{self.wire.path}", query, self.call.headers, self._body()

    def with_less(self, status: int, refusal: bytes) -> "Attempt":
        """Return the next attempt after a refusal, without the least needed of our additions."""
        message = failure_cause(status, refusal)
        if self.preserved and self.preserved.fields:
            detail = f"The preserved prompt got HTTP {status}."
            as_sent = self.preserved.as_sent(Miss.REFUSED, detail)
            return replace(self, preserved=as_sent, withheld=self.preserved)
        if self.wire is CHAT and "max_tokens" in self.pins and self.engine.lacks_room(message):
            # The context ends before the cap does, so it holds without being sent.
            pins = {name: value for name, value in self.pins.items() if name not in OUTPUT_LIMITS}
            return replace(self, pins=pins)
        for extras in (Extras(self.extras.top_logprobs), NO_EXTRAS):
            less = self.engine.request_evidence(self.wire.protocol, self.request, extras)
            if less.switches != self.evidence.switches:
                again = replace(self, preserved=self.withheld or self.preserved, withheld=None)
                return replace(
                    again, evidence=less, extras=extras, refused=("extras_refused", message)
                )
        return replace(self, evidence=EvidenceRequest(), refused=("switches_refused", message))

    def answer(self, outcome: Outcome) -> JsonObject | None:
        """Return the whole response as the agent is to see it, or None if it is no JSON object."""
        response = outcome.response
        if self.translation and not outcome.is_ours:
            if outcome.succeeded:
                return self.translation.response(response or {}, outcome.failure)
            if outcome.http_status:
                message = error_message(response or {}) or outcome.raw.decode(errors="replace")
                return self.call.wire.error_body(outcome.http_status, "upstream_error", message)
        if not (response and self.evidence.switches and isinstance(response.get("choices"), list)):
            return response
        copy = response | {"choices": [dict(c) for c in jsonio.objects(response["choices"])]}
        whole = self.request | {"stream": False}
        self.engine.request_evidence(self.call.wire.protocol, whole, self.extras).hide(copy)
        return copy

    def _body(self) -> bytes:
        """The agent's own bytes are kept wherever they can be."""
        call, added = self.call, self.pins | self.evidence.switches
        if self.preserved:
            added |= self.preserved.fields
        if self.translation:
            return jsonio.dumps(self.translation.chat_request | added)
        if not added:
            return call.body
        body = call.body.rstrip()
        if body.startswith(b"{") and body.endswith(b"}") and call.request.keys().isdisjoint(added):
            return b"%b,%b" % (body[:-1], jsonio.dumps(added)[1:])
        return jsonio.dumps(jsonio.loads_exact(call.body) | added)


@dataclass(frozen=True, slots=True)
class Dispatcher:
    pool: Pool
    controls: Controls
    extras: Extras
    preserver: Preserver | None
    native: bool

    def translates_for(self, upstream: Upstream) -> bool:
        return upstream.engine.gives_evidence and not self.native

    def may_translate(self) -> bool:
        """Whether a call may have to be translated, as far as is known before it is routed."""
        return not self.native and any(
            self.translates_for(upstream) or not upstream.discovery.is_done
            for upstream in self.pool.active
        )

    async def route(self, call: Call, trajectory_id: str) -> list[Upstream]:
        return await self.pool.route(self._model(call, trajectory_id), trajectory_id, call.headers)

    async def get_ready(self, call: Call, trajectory_id: str, upstream: Upstream) -> None:
        """Find out what planning the call needs to know, or raise RefusalError."""
        await upstream.get_ready(model := self._model(call, trajectory_id), call.headers)
        if per_token := self.extras.experts_per_token:
            await upstream.count_expert_layers(model, per_token, call.headers)

    def _model(self, call: Call, trajectory_id: str) -> object:
        pins = self.controls.pins(trajectory_id, call.identity.run, call.wire, {})
        return (call.request | pins).get("model")

    def plan(self, call: Call, trajectory_id: str, upstream: Upstream) -> Attempt:
        engine, updates = upstream.engine, self.controls.updates
        if not call.request:
            return Attempt(call, engine, extras=self.extras, updates=updates)
        translation = call.translation if self.translates_for(upstream) else None
        wire = CHAT if translation else call.wire
        request = translation.chat_request if translation else call.request
        pins = self.controls.pins(trajectory_id, call.identity.run, wire, request)
        pins = pins | engine.weights_fields(wire.protocol, request | pins)
        request, evidence, extras = request | pins, EvidenceRequest(), self.extras
        if layers := upstream.discovery.expert_layers:
            extras = replace(extras, expert_layers=layers)
        if wire.translate is None:
            evidence = engine.request_evidence(wire.protocol, request, extras)
        base_model = upstream.base_model(request.get("model"))
        return Attempt(call, engine, translation, pins, evidence, extras, base_model, updates)

    async def with_history(self, attempt: Attempt, upstream: Upstream) -> Attempt:
        """Add the prompt that `--preserve-history` finds, if that is on."""
        if self.preserver is None:
            return attempt
        call, request = attempt.call, attempt.request
        outgoing = OutgoingCall(
            attempt.wire.protocol,
            request,
            call.identity.caller,
            call.identity.trajectory,
            upstream.name,
            attempt.engine,
            attempt.base_model,
            upstream.context_length(request.get("model")),
            partial(_send_trial, upstream, call),
            run=call.identity.run,
        )
        return replace(attempt, preserved=await self.preserver.prepare(outgoing))


async def _send_trial(
    upstream: Upstream, call: Call, request: JsonObject
) -> tuple[int, JsonObject]:
    try:
        status, raw = await upstream.ask(f"/v1{CHAT.path}", request, call.headers)
    except RefusalError as refusal:
        raise ConnectionError(refusal.message) from refusal
    return status, jsonio.load_object(raw if status < 400 else redact(raw, call.secret)) or {}
