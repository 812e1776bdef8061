"""An upstream that answers Chat requests by its token route. Nothing above it can tell."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from tokentape.engines.base import NO_EXTRAS, Extras
from tokentape.engines.images import image_urls
from tokentape.engines.reading import MISREAD
from tokentape.engines.sampling import sampled_model
from tokentape.engines.token_calls import (
    ABORT,
    EVIDENCE,
    Grammar,
    Order,
    TokenCall,
    UnservableError,
    trial_of,
)
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject
from tokentape.protocols import sse
from tokentape.protocols.chat import CHAT
from tokentape.protocols.choices import error_body, failure_cause
from tokentape.proxy import offloading
from tokentape.proxy.asgi import JSON_HEADERS, Headers, RefusalError
from tokentape.proxy.offloading import off_loop
from tokentape.proxy.upstreams.connections import Response
from tokentape.proxy.upstreams.resuming import Resumed, Resuming, Resumption
from tokentape.proxy.upstreams.upstream import Upstream
from tokentape.token_route import grammars
from tokentape.token_route.plans import Plan
from tokentape.token_route.replies import ChatReply
from tokentape.token_route.requests import constraining_field
from tokentape.token_route.route import TokenRoute
from tokentape.token_route.spelling import Pieces
from tokentape.tokenization.failures import AttributionError
from tokentape.tokenization.templates.catalog import Tokenizers

_STREAM_HEADERS = [(b"content-type", sse.MEDIA_TYPE), (b"cache-control", b"no-cache")]
_UNLIKELY = "~"
_PAST_THE_ROUTER = "Give the engines behind it as --upstream, once for each."


class TokenUpstream(Upstream):
    by_tokens = True

    def __init__(
        self,
        url: str,
        engine: str,
        key: str | None,
        tokenizers: Tokenizers | None = None,
        *,
        route: TokenRoute,
        resuming: Resuming | None = None,
    ) -> None:
        super().__init__(url, engine, key, tokenizers)
        self._route = route
        self._resuming = resuming

    async def request(
        self,
        method: str,
        path: str,
        query: bytes,
        headers: Headers,
        body: bytes,
        trajectory_id: str = "",
        parsed: JsonObject | None = None,
    ) -> Response:
        is_chat, is_count = path == f"/v1{CHAT.path}", path == self.engine.tokenize_path
        is_ours = method == "POST" and (is_chat or is_count)
        request = parsed or jsonio.load_object(body) if is_ours else None
        if is_chat and request is None:
            raise RefusalError(400, "invalid_json", "The request body must be a JSON object.")
        if request is None or not (is_chat or EVIDENCE in request):
            return await super().request(method, path, query, headers, body)
        try:
            plan, pieces = await self._plan(request, body)
            plan = plan._replace(images=image_urls(self.engine.token_call, request))
            if is_count and plan.images:  # Only the engine knows how many tokens they take.
                own = {name: value for name, value in request.items() if name != EVIDENCE}
                body = await off_loop(len(body), jsonio.dumps, own)
                return await super().request(method, path, query, headers, body)
            if is_count:
                return Whole(200, {"count": len(plan.prompt), "tokens": plan.prompt})
            headers = [h for h in headers if h[0] != b"content-type"] + JSON_HEADERS
            return await self._chat(request, plan, pieces, headers, trajectory_id)
        except UnservableError as error:
            raise RefusalError(400, "unsupported_on_token_route", str(error)) from None

    async def _plan(self, request: JsonObject, body: bytes) -> tuple[Plan, Pieces]:
        if self.engine.token_call is None or not self.discovery.is_done:
            if failure := self.discovery_failure():
                raise failure
            raise RefusalError(
                502,
                "unknown_engine",
                f"--token-route cannot tell which engine {self.name} is. Pass --engine.",
            )
        # A name that the engine lacks is for the engine to refuse.
        base_model = self.base_model(request.get("model")) or self.base_model(
            next(iter(self.discovery.models), None)
        )
        try:
            return await self._route.plan(
                body, self.engine.name, sampled_model(request), base_model
            )
        except AttributionError as error:
            raise RefusalError(503, "no_tokenizer", error.detail) from None

    async def _chat(
        self, request: JsonObject, plan: Plan, pieces: Pieces, headers: Headers, trajectory_id: str
    ) -> Response:
        if dropped := [
            name for name in self.discovery.description.dropped if plan.request.get(name)
        ]:
            raise UnservableError(f"The router drops {', '.join(dropped)}. {_PAST_THE_ROUTER}")
        asked = plan.request.get(EVIDENCE)
        extras = None if asked is None else Extras(**asked)
        wanted, routing = extras or NO_EXTRAS, None
        if wanted.experts_per_token:
            routing = self._route.routed.routing(trajectory_id, request, plan.prompt, wanted)
        order = self._order(plan, pieces, wanted, routing.first if routing else None)
        if plan.constraint:
            order = replace(order, grammar=await self._grammar(plan, pieces, headers))
        # A trial of our own has no trajectory, and no pause counts it.
        resuming = self._resuming if trajectory_id else None
        since, call = resuming.controls.updates if resuming else 0, self._call(order)
        source, body = await self._start(call, headers)
        if not source.ok and (room := call.room_in(body.decode(errors="replace"))) and room > 0:
            if not plan.images:
                self.discovery.learned.context_length = len(plan.prompt) + room
            limited = replace(order, request=order.request | {"max_tokens": room})
            call = self._call(limited if plan.images else replace(order, room=room))
            source, body = await self._start(call, headers)
        if message := call.unavailable(source.status):
            # As a refusal, this makes the relay ask again without the extras.
            return Whole(400, error_body(400, "route_unavailable", message))
        is_put_off = resuming and not source.ok and call.says_paused(body)
        if not (source.ok or is_put_off):
            return Whole(source.status, body, source.headers)
        reply = ChatReply(plan, call, pieces, extras, routing, holds_aborts=bool(resuming))
        start = partial(self._start, headers=headers)
        resumption = resuming and Resumption(
            resuming, call, reply, routing, start, since, lambda: self.is_drained
        )
        if is_put_off:
            for output in call.outputs:
                output.finish_reason = ABORT
            ready = reply.advance()
        elif source.is_event_stream:
            streamed = _Streamed(source, reply)
            return Resumed(streamed, resumption) if resumption else streamed
        else:
            ready = await off_loop(len(body), reply.take, body)
        if order.stream:
            whole = Whole(200, ready + reply.take(sse.DONE), _STREAM_HEADERS)
            return Resumed(whole, resumption) if resumption else whole
        size = len(body)
        if resumption and reply.is_aborted:
            with self.serving(), closing(resumption):
                while await resumption.more():
                    pass
            size += resumption.size
            ready += await off_loop(size, reply.release)
        return await off_loop(size, lambda: Whole(*reply.whole(ready)))

    async def _start(self, call: TokenCall, headers: Headers) -> tuple[Response, bytes]:
        """Return a stream that is still open, or any other response with its body."""
        source = await self._sample(call, headers)
        with self.serving(), ExitStack() as open_source:
            open_source.enter_context(source)
            if not (source.ok and source.is_event_stream):
                return source, await self.read(source)
            if refusal := self.engine.refusal_in(line := await source.peek_line()):
                return Response(refusal[0], JSON_HEADERS), refusal[1].strip()
            if self._resuming and call.says_paused(line):
                return Response(503, JSON_HEADERS), line.removeprefix(b"data:").strip()
            open_source.pop_all()
            return source, b""

    def _order(self, plan: Plan, pieces: Pieces, extras: Extras, experts_from: int | None) -> Order:
        request, described = plan.request, self.discovery.description
        learned = None if plan.images else self.discovery.learned.context_length
        length = learned or self.context_length(request.get("model"))
        return Order(
            request,
            plan.prompt,
            length - len(plan.prompt) if length else None,
            plan.defaults if described.uses_model_defaults else {},
            plan.end_ids,
            plan.eos_ids,
            top_logprobs=max(extras.top_logprobs, request.get("top_logprobs") or 0),
            experts_from=experts_from,
            sampling_masks=extras.sampling_masks,
            pieces=pieces,
            images=plan.images,
        )

    async def _grammar(self, plan: Plan, pieces: Pieces, headers: Headers) -> Grammar:
        assert plan.constraint and self.engine.token_call
        whole, deferred, plain = plan.constraint
        defers = self.engine.token_call.defers_grammar
        needs_no_trial = whole == deferred if defers else whole.kind != grammars.TAG
        if needs_no_trial or await self._do_tags_bind(plan, pieces, headers):
            return whole
        if other := deferred if defers else plain:
            return other
        name = constraining_field(plan.request)
        cause = (
            "while the engine has a reasoning parser. Start it without one."
            if defers
            else f"behind a router that drops structural_tag. {_PAST_THE_ROUTER}"
        )
        raise UnservableError(f"The token route cannot honour this {name} {cause}")

    async def _do_tags_bind(self, plan: Plan, pieces: Pieces, headers: Headers) -> bool:
        """Neither an engine nor a router says so, so one token is sampled under such a tag."""
        if (known := self.discovery.learned).do_tags_bind is None:
            request = trial_of(plan.request)
            trial = self._call(Order(request, plan.prompt, grammar=grammars.only(_UNLIKELY)))
            source, body = await self._start(trial, headers)
            try:
                trial.read(body)
                sampled = pieces.text(trial.outputs[0].ids[0])
            except MISREAD:
                cause = failure_cause(source.status, body)
                status = source.status if not source.ok else 502
                raise RefusalError(status, "upstream_error", cause) from None
            known.do_tags_bind = sampled == _UNLIKELY
        return known.do_tags_bind

    def _call(self, order: Order) -> TokenCall:
        assert self.engine.token_call
        return self.engine.token_call(order)

    async def _sample(self, call: TokenCall, headers: Headers) -> Response:
        body = await off_loop(sum(map(len, call.order.images)), jsonio.dumps, call.body)
        return await super().request("POST", call.path, b"", headers, body)


class Whole(Response):
    def __init__(
        self, status: int, body: JsonObject | bytes, headers: Headers = JSON_HEADERS
    ) -> None:
        super().__init__(status, headers)
        self._body = body if isinstance(body, bytes) else jsonio.dumps(body)

    async def read_some(self) -> bytes:
        body, self._body = self._body, b""
        return body

    async def peek_line(self) -> bytes:
        return self._body.partition(b"\n")[0]


class _Streamed(Response):
    def __init__(self, source: Response, reply: ChatReply) -> None:
        super().__init__(source.status, source.headers)
        self._source, self._reply = source, reply
        self._declined: tuple[int, bytes] = (0, b"")
        """How many unread bytes of the source are converted already, and to what."""

    async def read_some(self) -> bytes:
        while data := await self._source.read_some():
            (converted, ready), self._declined = self._declined, (0, b"")
            if data := data[converted:]:
                ready += await off_loop(
                    self._reply.pending_bytes + len(data), self._reply.feed, data
                )
            if ready:
                return ready
        return self._reply.feed(b"")

    def divert(self, take: Callable[[bytes], bool] | None) -> None:
        def convert_and_offer(data: bytes) -> bool:
            if self._reply.pending_bytes + len(data) >= offloading.THREAD_BYTES:
                return False
            if not (ready := self._reply.feed(data)) or (take and take(ready)):
                return True
            self._declined = (len(data), ready)
            return False

        self._source.divert(take and convert_and_offer)

    async def peek_line(self) -> bytes:
        return b""  # A refusal in the first event has been given as a status.

    def close(self) -> None:
        self._source.close()
