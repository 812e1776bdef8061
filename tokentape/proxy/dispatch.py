"""Sending a call up: to which engine, in which protocol, and with what added."""

import time

from tokentape.engines.base import Ask, Extras
from tokentape.proxy import fallbacks
from tokentape.proxy.asgi import RefusalError
from tokentape.proxy.call import Call
from tokentape.proxy.connections import Response
from tokentape.proxy.pool import Pool
from tokentape.proxy.preserving.preserver import Preserver
from tokentape.proxy.steering import Steering
from tokentape.proxy.upstream import Upstream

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
            if response.status not in fallbacks.REFUSED or not fallbacks.has_additions(call):
                return response
            with response:
                fallbacks.give_up_something(call, response.status, await upstream.read(response))

    def _prepare(self, upstream: Upstream, call: Call) -> None:
        call.engine, call.extras = upstream.engine, self._extras
        call.is_translated, call.pins, call.ask, call.refused = False, {}, Ask(), None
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
