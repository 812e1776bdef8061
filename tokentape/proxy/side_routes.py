"""The routes beside the model calls. None of them is a turn, so none is captured."""

import asyncio
from dataclasses import replace

from starlette.types import Send

from tokentape.model import jsonio
from tokentape.model.jsonio import objects
from tokentape.protocols.chat import CHAT
from tokentape.protocols.choices import error_message
from tokentape.proxy import asgi
from tokentape.proxy.admission.previous import Responses
from tokentape.proxy.asgi import RefusalError
from tokentape.proxy.attempt import Dispatcher
from tokentape.proxy.call import Call, with_translation
from tokentape.proxy.upstreams.connections import UpstreamError
from tokentape.proxy.upstreams.upstream import Upstream

_UNDER_WAY = ("queued", "in_progress")


class SideRoutes:
    def __init__(self, dispatcher: Dispatcher, responses: Responses) -> None:
        self._dispatcher = dispatcher
        self._responses = responses

    async def translates(self, call: Call) -> bool:
        return self._dispatcher.translates_for(await self._choose(call))

    async def count_tokens(self, call: Call, send: Send) -> None:
        """Count the prompt that the same request would really get."""
        pins = self._dispatcher.controls.pins(
            call.identity.trajectory or "", call.identity.run, CHAT, {}
        )
        if "model" in pins and call.request:
            call = replace(call, request=call.request | {"model": pins["model"]})
        upstream = await self._choose(call)
        if not self._dispatcher.translates_for(upstream):
            await self.pass_through(call, send)
            return
        call = await with_translation(call, self._responses, needed=True)
        if not call.translation:
            raise call.untranslatable or RefusalError(404, "unknown_route", "Nothing to count.")
        body = jsonio.dumps(upstream.engine.tokenize_request(call.translation.chat_request))
        path = upstream.engine.tokenize_path
        with await upstream.request("POST", path, b"", call.headers, body) as reply:
            answer = jsonio.load_object(await upstream.read(reply)) or {}
        if not isinstance(answer.get("tokens"), list):
            message = error_message(answer) or f"The engine's {path} gave HTTP {reply.status}."
            raise RefusalError(502 if reply.ok else reply.status, "upstream_error", message)
        kind = {"object": call.wire.count_object} if call.wire.count_object else {}
        await asgi.respond_json(send, 200, kind | {"input_tokens": len(answer["tokens"])})

    async def get_response(self, response_id: str, call: Call, send: Send) -> None:
        if b"stream=true" in call.query.split(b"&"):
            await self.native_only(call, send)
            return
        stored = await self._responses.body(response_id, call.identity.caller)
        # Of a background response, only the upstream knows how far it has come.
        if stored and (jsonio.load_object(stored) or {}).get("status") not in _UNDER_WAY:
            await asgi.respond(send, 200, asgi.JSON_HEADERS, stored)
        elif await self.translates(call):
            raise RefusalError(404, "not_found", f"Response with id {response_id!r} not found.")
        else:
            await self.pass_through(call, send)

    async def native_only(self, call: Call, send: Send) -> None:
        """Serve what only an upstream's own store of responses can answer."""
        if await self.translates(call):
            message = (
                "Responses are translated to Chat here. They can be fetched whole and continued, "
                "but not streamed again, cancelled, deleted or listed by input item."
            )
            raise RefusalError(400, "untranslatable", message)
        await self.pass_through(call, send)

    async def pass_through(self, call: Call, send: Send) -> None:
        if call.path == "/v1/models" and len(self._dispatcher.pool.active) > 1:
            await self._list_all_models(call, send)
            return
        upstream = await self._choose(call)
        if call.path == "/health" and upstream.engine.health_path != call.path:
            await upstream.check_health()
            await asgi.respond(send, 200 if upstream.is_healthy else 503, [], b"")
            return
        sent = (call.method, call.path, call.query, call.headers, call.body)
        with await upstream.request(*sent) as reply:
            headers = asgi.end_to_end(reply.headers)
            if not reply.ok:
                await asgi.respond(send, reply.status, headers, await upstream.read(reply))
                return
            await asgi.start(send, reply.status, headers)
            try:
                while data := await reply.read_some():
                    await asgi.write(send, data)
            except UpstreamError:
                return
            except asyncio.CancelledError as cancellation:
                if not asgi.refusal_in(cancellation):
                    raise
                return  # It is too late for another status.
            await asgi.write(send, b"", last=True)

    async def _list_all_models(self, call: Call, send: Send) -> None:
        asked = (u.fetch(call.headers, "/v1/models") for u in self._dispatcher.pool.active)
        answers = await asyncio.gather(*asked, return_exceptions=True)
        lists = [answer for answer in answers if isinstance(answer, dict)]
        if not lists:
            raise RefusalError(502, "upstream_unavailable", "No upstream listed its models.")
        cards = {
            str(card.get("id")): card for found in lists for card in objects(found.get("data"))
        }
        await asgi.respond_json(send, 200, {"object": "list", "data": list(cards.values())})

    async def _choose(self, call: Call) -> Upstream:
        affinity = call.identity.trajectory or ""
        model = call.request.get("model")
        return (await self._dispatcher.pool.route(model, affinity, call.headers))[0]
