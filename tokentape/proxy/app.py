"""The proxy as an ASGI application."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, Protocol

from starlette.types import Receive, Scope, Send

from tokentape.model import clock, jsonio
from tokentape.model.capture import Capture
from tokentape.model.exchange import Exchange, Status
from tokentape.model.names import new_id
from tokentape.protocols.base import Wire
from tokentape.protocols.choices import error_body
from tokentape.protocols.registry import WIRES
from tokentape.proxy import asgi, routes
from tokentape.proxy.asgi import ClientLeftError, RefusalError
from tokentape.proxy.call import Call, Outcome
from tokentape.proxy.grouping import Grouper
from tokentape.proxy.relay import Relay
from tokentape.proxy.upstream import UPSTREAM_ERRORS, Upstream

logger = logging.getLogger(__name__)

_WIRES = {f"/v1{wire.path}": wire for wire in WIRES}
_OWN_PREFIXES = ("/v1/", "/r/", "/g/", "/t/")


class Sink(Protocol):
    """Where captured calls go. Neither method may raise or wait."""

    def record(self, capture: Capture) -> None: ...

    def record_gap(self, trajectory_id: str, cause: str) -> None: ...


class Proxy:
    def __init__(
        self, upstream: Upstream, sink: Sink, *, run: str | None, logprobs_mode: str
    ) -> None:
        self.upstream = upstream
        self._sink = sink
        self._run = run
        self._logprobs_mode = logprobs_mode
        self._grouper = Grouper()
        self._origin = new_id("proxy")
        self._problems_told: set[str] = set()

    def handles(self, scope: Scope) -> bool:
        path = scope["path"]
        return path.startswith(_OWN_PREFIXES) or routes.is_passed_through(scope["method"], path)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        names, path = routes.split_path(scope["raw_path"])
        method, wire = scope["method"], _WIRES.get(path)
        try:
            if wire and method == "POST":
                await self._relay(wire, names, scope, receive, send)
            elif routes.is_passed_through(method, path):
                body = await asgi.read_body(receive, dict(scope["headers"]))
                await _while_connected(self._pass_through(path, body, scope, send), receive)
            else:
                message = (
                    f"Tokentape does not serve {method} {path}. The base URL is "
                    "[/r/RUN][/g/GROUP][/t/TRAJECTORY]/v1, and engines' admin routes stay closed."
                )
                raise RefusalError(405 if wire else 404, "unknown_route", message)
        except RefusalError as refusal:
            shape = wire.error_body if wire else error_body
            error = shape(refusal.status, refusal.code, refusal.message)
            await asgi.respond_json(send, refusal.status, [], error)
        except ClientLeftError:
            pass

    async def _relay(
        self, wire: Wire, names: dict[str, bytes], scope: Scope, receive: Receive, send: Send
    ) -> None:
        headers = dict(scope["headers"])
        identity = routes.identify(names, headers)
        identity.run = identity.run or self._run
        body = await asgi.read_body(receive, headers)
        # What is no JSON object goes on as it is, for the engine to refuse in its own words.
        request = jsonio.load_object(body) or {}
        placement = self._grouper.place(identity, wire.protocol, request, scope.get("client"))
        call = Call(
            wire, identity, placement, body, request, clock.now(), routes.credential(headers)
        )
        relay = Relay(call, self.upstream, send, self._record)
        await _while_connected(relay.run(scope["query_string"], scope["headers"]), receive)

    async def _pass_through(self, path: str, body: bytes, scope: Scope, send: Send) -> None:
        query, headers = scope["query_string"], scope["headers"]
        async with await self.upstream.request(
            scope["method"], path, query, headers, body
        ) as reply:
            await asgi.start(send, reply.status, asgi.end_to_end(reply.raw_headers))
            try:
                async for data in reply.content.iter_any():
                    await asgi.write(send, data)
            except UPSTREAM_ERRORS:
                return
            await asgi.write(send, b"", last=True)

    def _record(self, call: Call, outcome: Outcome) -> None:
        placement, identity = call.placement, call.identity
        try:
            exchange = call.to_exchange(outcome)
            exchange.base_model = self.upstream.base_model(exchange.model)
            exchange.logprobs_mode = self._logprobs_mode
            self._grouper.settle(placement, exchange)
        except Exception as error:
            logger.exception("A reply could not be read.")
            self._sink.record_gap(placement.trajectory_id, repr(error))
            return
        links, origin = placement.links, self._origin
        self._sink.record(
            Capture(exchange, identity.run, identity.group, links, origin, identity.caller)
        )
        if call.engine.gives_evidence and exchange.status is Status.COMPLETE:
            self._tell_of_problem(exchange)

    def _tell_of_problem(self, exchange: Exchange) -> None:
        problem = exchange.evidence_problem
        if problem and problem not in self._problems_told:
            self._problems_told.add(problem)
            logger.warning(
                "%s at %s gave incomplete evidence for %r: %s (exchange %s). Such calls are stored "
                "but %s. /api/v1/stats counts them.",
                *(exchange.engine, self.upstream.name, exchange.model, problem, exchange.id),
                "are fit for SFT only" if problem.spares_ids else "cannot be trained on",
            )


async def _while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Run `work`, and cancel it if the client hangs up, also before the first byte."""
    task = asyncio.create_task(work)
    watcher = asyncio.create_task(asgi.wait_for_disconnect(receive))
    watcher.add_done_callback(lambda _: task.cancel())
    try:
        await task
    except asyncio.CancelledError:
        if not watcher.done():
            raise
    finally:
        watcher.cancel()
