"""The proxy as an ASGI application."""

import asyncio
import re
import time
from collections.abc import Coroutine
from typing import Any

from starlette.types import Receive, Scope, Send

from tokentape.model import clock
from tokentape.model.exchange import GroupedBy
from tokentape.protocols.base import Wire
from tokentape.protocols.chat import CHAT
from tokentape.protocols.registry import WIRES
from tokentape.proxy import asgi
from tokentape.proxy.admission import routes
from tokentape.proxy.admission.access import Access
from tokentape.proxy.admission.incoming import Incoming, as_chat, parse_request
from tokentape.proxy.asgi import ClientLeftError, RefusalError
from tokentape.proxy.call import Call
from tokentape.proxy.capturing import Capturing
from tokentape.proxy.dispatch import Dispatcher
from tokentape.proxy.grouping.sessions import Clients
from tokentape.proxy.relay import Relay
from tokentape.proxy.side_routes import SideRoutes

_OWN_PREFIXES = ("/v1/", "/r/", "/g/", "/t/")
# A base URL that lacks its /v1 leads here, and gets told so.
_WITHOUT_V1 = ("/models", *(wire.path for wire in WIRES))
_COUNTING = ("/v1/messages/count_tokens", "/v1/responses/input_tokens")
_ONE_RESPONSE = re.compile(r"/v1/responses/([\w-]+)")
_NATIVE_ONLY = re.compile(
    r"GET /v1/responses/[\w-]+/input_items|DELETE /v1/responses/[\w-]+"
    r"|POST /v1/responses/([\w-]+/cancel|compact)"
)


class Proxy:
    def __init__(
        self, access: Access, dispatcher: Dispatcher, capturing: Capturing, *, run: str | None
    ) -> None:
        self._access = access
        self._dispatcher = dispatcher
        self._capturing = capturing
        self._side = SideRoutes(dispatcher, capturing.responses)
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
        try:
            incoming = await self._admit(names, path, scope, receive)
            await _while_connected(self._route(wire, incoming, scope, send), receive)
        except RefusalError as refusal:
            error = wire.error_body(refusal.status, refusal.code, refusal.message)
            await asgi.respond_json(send, refusal.status, error)
        except ClientLeftError:
            pass

    async def _admit(
        self, names: dict[str, bytes], path: str, scope: Scope, receive: Receive
    ) -> Incoming:
        headers = dict(scope["headers"])
        if headers.get(b"upgrade", b"").lower() == b"websocket":
            raise RefusalError(426, "websocket_unsupported", "Use HTTP, not a WebSocket.")
        identity = routes.identify(names, headers, self._access.admit(headers))
        identity.run = identity.run or self._run
        body = await asgi.read_body(receive, headers)
        forwarded = scope["headers"]
        if self._access.is_ours(routes.credential(headers)):
            forwarded = [header for header in forwarded if header[0] not in routes.KEY_HEADERS]
        query = scope["query_string"]
        return Incoming(
            scope["method"], path, query, forwarded, identity, body, parse_request(body)
        )

    async def _route(self, wire: Wire, incoming: Incoming, scope: Scope, send: Send) -> None:
        method, path = incoming.method, incoming.path
        is_model_route = path == f"/v1{wire.path}"
        if method == "POST" and is_model_route:
            self._capturing.check_ready()
            call = await self._begin(wire, incoming, scope)
            await Relay(call, self._dispatcher, send, self._capturing.record).run()
        elif method == "POST" and path in _COUNTING:
            await self._side.count_tokens(wire, incoming, send)
        elif method == "GET" and (found := _ONE_RESPONSE.fullmatch(path)):
            await self._side.get_response(found[1], incoming, send)
        elif _NATIVE_ONLY.fullmatch(f"{method} {path}"):
            await self._side.native_only(incoming, send)
        elif routes.is_passed_through(method, path):
            await self._side.pass_through(incoming, send)
        else:
            message = (
                f"Tokentape does not serve {method} {path}. The base URL is "
                "[/r/RUN][/g/GROUP][/t/TRAJECTORY]/v1, and engines' admin routes stay closed."
            )
            raise RefusalError(405 if is_model_route else 404, "unknown_route", message)

    async def _begin(self, wire: Wire, incoming: Incoming, scope: Scope) -> Call:
        began, started_at = time.perf_counter(), clock.now()
        identity, request, headers = incoming.identity, incoming.request, dict(scope["headers"])
        self._clients.recognize(identity, headers, request)
        needed = self._dispatcher.may_translate()
        chat = await as_chat(wire, incoming, self._capturing.responses, needed=needed)
        if chat.previous and identity.trajectory is None:
            identity.trajectory = chat.previous.trajectory_id
            identity.grouped_by = GroupedBy.PREVIOUS_RESPONSE
        if wire.translate:
            request = chat.for_grouping(wire, request)
        return Call(
            wire,
            identity,
            self._capturing.grouper.place(identity, wire.protocol, request, scope.get("client")),
            incoming.body,
            incoming.request,
            started_at,
            secret=routes.credential(headers),
            query=incoming.query,
            headers=incoming.headers,
            translation=chat.translation,
            untranslatable=chat.refusal,
            own_seconds=time.perf_counter() - began,
        )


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
