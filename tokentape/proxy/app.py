"""The proxy as an ASGI application."""

import asyncio
import re
import time
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from starlette.types import Receive, Scope, Send

from tokentape.model import clock, jsonio
from tokentape.protocols.base import Wire
from tokentape.protocols.chat import CHAT
from tokentape.protocols.registry import WIRES
from tokentape.protocols.responses import COMPACT
from tokentape.proxy import asgi
from tokentape.proxy.admission import routes
from tokentape.proxy.admission.access import Access
from tokentape.proxy.admission.limits import Bodies, check_counts
from tokentape.proxy.asgi import ClientLeftError, RefusalError
from tokentape.proxy.attempt import Dispatcher
from tokentape.proxy.call import Call, parse_request, with_translation
from tokentape.proxy.conclusion import Progress
from tokentape.proxy.grouping.grouper import sparing_the_call
from tokentape.proxy.grouping.sessions import Clients
from tokentape.proxy.offloading import off_loop
from tokentape.proxy.recorder import CallRecorder
from tokentape.proxy.relay import Relay
from tokentape.proxy.side_routes import SideRoutes

_OWN_PREFIXES = ("/v1/", "/r/", "/g/", "/t/")
# A base URL that lacks its /v1 leads here, and gets told so.
_WITHOUT_V1 = ("/models", *(wire.path for wire in WIRES))
_ONE_RESPONSE = re.compile(r"/v1/responses/([\w-]+)")
_NATIVE_ONLY = re.compile(
    r"GET /v1/responses/[\w-]+/input_items|DELETE /v1/responses/[\w-]+"
    r"|POST /v1/responses/([\w-]+/cancel|compact)"
)


class Proxy:
    def __init__(
        self,
        access: Access,
        bodies: Bodies,
        dispatcher: Dispatcher,
        recorder: CallRecorder,
        *,
        run: str | None,
    ) -> None:
        self._access = access
        self._bodies = bodies
        self._dispatcher = dispatcher
        self._recorder = recorder
        self._side = SideRoutes(dispatcher, recorder.responses)
        self._clients = Clients()
        self._run = run

    def handles(self, scope: Scope) -> bool:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        is_own = path.startswith(_OWN_PREFIXES) or path in _WITHOUT_V1
        return is_own or routes.is_passed_through(scope["method"], path)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        raw_path = scope["raw_path"].removeprefix(scope.get("root_path", "").encode())
        names, path = routes.split_path(raw_path)
        # Also for the routes below a protocol's own, so that their errors have its shape.
        wire = next((w for w in WIRES if path.startswith(f"/v1{w.path}")), CHAT)
        headers, body = dict(scope["headers"]), b""
        try:
            identity = self._identify(names, headers)
            body = await self._bodies.read(receive, headers)
            call = await off_loop(
                len(body), self._admit, wire, identity, path, scope, headers, body
            )
            await _while_connected(self._route(call, scope, send), receive)
        except RefusalError as refusal:
            await _refuse(wire, refusal, send)
        except asyncio.CancelledError as cancellation:
            if not (interruption := asgi.refusal_in(cancellation)):
                raise
            await _refuse(wire, interruption, send)
        except ClientLeftError:
            pass
        finally:
            self._bodies.release(body)

    def _identify(self, names: dict[str, bytes], headers: dict[bytes, bytes]) -> routes.Identity:
        if headers.get(b"upgrade", b"").lower() == b"websocket":
            raise RefusalError(426, "websocket_unsupported", "Use HTTP, not a WebSocket.")
        return routes.identify(names, headers, self._access.admit(headers), self._run)

    def _admit(
        self,
        wire: Wire,
        identity: routes.Identity,
        path: str,
        scope: Scope,
        headers: dict[bytes, bytes],
        body: bytes,
    ) -> Call:
        secret, forwarded = routes.credential(headers), scope["headers"]
        if self._access.is_ours(secret):
            forwarded = [header for header in forwarded if header[0] not in routes.KEY_HEADERS]
        method, query, request = scope["method"], scope["query_string"], parse_request(body)
        if path.startswith(f"/v1{wire.path}"):
            check_counts(request)
        return Call(wire, identity, body, request, method, path, query, forwarded, secret)

    async def _route(self, call: Call, scope: Scope, send: Send) -> None:
        wire, method, path = call.wire, call.method, call.path
        is_model_route = path == f"/v1{wire.path}"
        if method == "POST" and is_model_route:
            await self._relay(call, scope, send)
        elif method == "POST" and wire.count_path and path == f"/v1{wire.count_path}":
            await self._side.count_tokens(call, send)
        elif method == "GET" and (found := _ONE_RESPONSE.fullmatch(path)):
            await self._side.get_response(found[1], call, send)
        elif (method, path) == ("POST", f"/v1{COMPACT.path}") and await self._side.translates(call):
            identity = call.identity._replace(purpose="compaction")
            await self._relay(replace(call, wire=COMPACT, identity=identity), scope, send)
        elif _NATIVE_ONLY.fullmatch(f"{method} {path}"):
            await self._side.native_only(call, send)
        elif routes.is_passed_through(method, path):
            await self._side.pass_through(call, send)
        else:
            message = (
                f"Tokentape does not serve {method} {path}. The base URL is "
                "[/r/RUN][/g/GROUP][/t/TRAJECTORY]/v1, and engines' admin routes stay closed."
            )
            raise RefusalError(405 if is_model_route else 404, "unknown_route", message)

    async def _relay(self, call: Call, scope: Scope, send: Send) -> None:
        self._recorder.check_ready()
        began, started_at = time.perf_counter(), clock.now()
        identity = call.identity
        with sparing_the_call("An agent's session id could not be read."):
            identity = self._clients.recognize(identity, dict(scope["headers"]), call.request)
        call = call if identity is call.identity else replace(call, identity=identity)
        needed = self._dispatcher.may_translate()
        call = await with_translation(call, self._recorder.responses, needed=needed)
        placement = await self._recorder.grouper.place(
            call.identity,
            call.wire.protocol,
            call.for_grouping,
            scope.get("client"),
            call.size,
        )
        progress = Progress(started_at, own_seconds=time.perf_counter() - began)
        await Relay(call, placement, progress, self._dispatcher, self._recorder, send).run()


async def _refuse(wire: Wire, refusal: RefusalError, send: Send) -> None:
    error = wire.error_body(refusal.status, refusal.code, refusal.message)
    # The rest of a body that is too slow would hold the connection for ever.
    closing = [(b"connection", b"close")] if refusal.status == 408 else []
    headers = asgi.JSON_HEADERS + closing
    await asgi.respond(send, refusal.status, headers, jsonio.dumps_strict(error))


async def _while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Run `work`, and cancel it if the client hangs up, also before the first byte."""
    task = asyncio.create_task(work)
    watcher = asyncio.create_task(asgi.wait_for_disconnect(receive))
    watcher.add_done_callback(lambda _: task.cancel())
    try:
        await task
    except asyncio.CancelledError:
        # Only our own cancellation, at shutdown, concerns the server.
        if (current := asyncio.current_task()) and current.cancelling():
            raise
    finally:
        watcher.cancel()
