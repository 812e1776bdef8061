"""Sending a call up: to which engine, in which protocol, and with what added."""

import time

from tokentape.engines.base import NO_EXTRAS, EvidenceRequest, Extras
from tokentape.model import jsonio
from tokentape.model.exchange import Protocol
from tokentape.model.jsonio import as_object
from tokentape.preserve.notes import Miss
from tokentape.preserve.preserver import Preserver, send_as_is
from tokentape.protocols.choices import error_message
from tokentape.proxy.asgi import RefusalError
from tokentape.proxy.call import Call
from tokentape.proxy.steering import OUTPUT_LIMITS, Steering
from tokentape.proxy.upstreams.connections import Response
from tokentape.proxy.upstreams.pool import Pool
from tokentape.proxy.upstreams.upstream import Upstream

_UNAVAILABLE = (502, 503)


class Dispatcher:
    def __init__(
        self,
        pool: Pool,
        steering: Steering,
        extras: Extras,
        *,
        native: bool,
        preserver: Preserver | None = None,
    ) -> None:
        self.pool = pool
        self.steering = steering
        self._extras = extras
        self._native = native
        self._preserver = preserver

    def translates_for(self, upstream: Upstream) -> bool:
        return upstream.engine.gives_evidence and not self._native

    def may_translate(self) -> bool:
        """Whether a call may have to be translated, as far as is known before it is routed."""
        return not self._native and any(
            self.translates_for(upstream) or not upstream.is_discovered
            for upstream in self.pool.active
        )

    async def send(self, call: Call) -> tuple[Upstream, Response]:
        """Return the response once its headers are in, or raise RefusalError.

        Nothing of a reply has reached the agent by then, so failing over cannot duplicate one.
        """
        trajectory_id = call.placement.trajectory_id
        pinned = call.request | self.steering.pins(trajectory_id, call.wire.protocol, {})
        *preferred, last = await self.pool.route(pinned.get("model"), trajectory_id, call.headers)
        for upstream in preferred:
            try:
                response = await self._send_to(upstream, call)
            except RefusalError as refusal:
                if refusal.status not in _UNAVAILABLE:
                    raise
                continue
            if response.status not in _UNAVAILABLE:
                return upstream, response
            response.close()
        return last, await self._send_to(last, call)

    async def _send_to(self, upstream: Upstream, call: Call) -> Response:
        began = time.perf_counter()
        self._prepare(upstream, call)
        if self._preserver:
            await self._preserver.prepare(upstream, call)
        call.own_seconds += time.perf_counter() - began
        return await self.send_prepared(upstream, call)

    async def send_prepared(self, upstream: Upstream, call: Call) -> Response:
        path = f"/v1{call.upstream_wire.path}"
        # A query such as `?beta=true` belongs to the agent's own protocol.
        query = b"" if call.is_translated else call.query
        while True:
            began = time.perf_counter()
            body = call.upstream_body()
            call.own_seconds += time.perf_counter() - began
            response = await upstream.request("POST", path, query, call.headers, body)
            if response.status not in REFUSED or not has_additions(call):
                return response
            with response:
                retry_with_less(call, response.status, await upstream.read(response))

    def _prepare(self, upstream: Upstream, call: Call) -> None:
        call.engine, call.extras = upstream.engine, self._extras
        call.is_translated, call.pins, call.ask, call.refused = False, {}, EvidenceRequest(), None
        if call.wire.translate and self.translates_for(upstream):
            if call.untranslatable:
                raise call.untranslatable
            call.is_translated = True
        if not call.request:
            return
        wire = call.upstream_wire
        call.pins = self.steering.pins(
            call.placement.trajectory_id, wire.protocol, call.upstream_request
        )
        request = call.upstream_request
        if wire.translate is None:
            call.ask = call.engine.ask(wire.protocol, request, self._extras)
        call.base_model = upstream.base_model(request.get("model"))
        call.weight_version = self.steering.weight_version


# Engines word a refusal of our switches in many ways, so any refusal of the body counts.
REFUSED = (400, 422)


def has_additions(call: Call) -> bool:
    return bool(call.ask.switches or (call.preserved and call.preserved.fields))


def refusal_in(first_line: bytes) -> tuple[int, bytes] | None:
    """vLLM checks sampling settings only once its stream has begun, and refuses in an event."""
    if b'"error"' not in first_line[:32]:
        return None
    body = first_line.removeprefix(b"data:")
    event = jsonio.load_object(body) or {}
    status = (as_object(event.get("error")) or event).get("code")
    return (status, body) if status in REFUSED else None


def retry_with_less(call: Call, status: int, body: bytes) -> None:
    """Take the least needed of our additions out of a call that was refused with them."""
    message = error_message(jsonio.load_object(body) or {}) or f"HTTP {status}"
    protocol = call.upstream_wire.protocol
    if call.preserved and call.preserved.fields:
        send_as_is(call, Miss.REFUSED, f"The preserved prompt got HTTP {status}.")
    elif (
        protocol is Protocol.CHAT and "max_tokens" in call.pins and call.engine.lacks_room(message)
    ):
        # The context ends before the cap does, so it holds without being sent.
        call.pins = {name: value for name, value in call.pins.items() if name not in OUTPUT_LIMITS}
    elif (plain := call.engine.ask(protocol, call.upstream_request)).switches != call.ask.switches:
        call.ask, call.extras, call.refused = plain, NO_EXTRAS, ("extras_refused", message)
    else:
        call.ask, call.refused = EvidenceRequest(), ("switches_refused", message)
