"""Tinker as an upstream. Everything goes through its SDK, which has an event loop of its own."""

import asyncio
import logging
import os
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from functools import partial

import tinker
from cachetools import LRUCache
from tinker.lib.retry_handler import RetryConfig

from tokentape.engines.base import REFUSED
from tokentape.engines.tinker import is_checkpoint, tokenizer_of
from tokentape.engines.token_calls import EVIDENCE, Grammar, TokenCall, UnservableError
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.protocols.chat import CHAT
from tokentape.protocols.choices import error_body
from tokentape.proxy.asgi import Headers, RefusalError, redacted
from tokentape.proxy.upstreams.connections import Response, UpstreamError
from tokentape.proxy.upstreams.token_upstream import TokenUpstream, Whole
from tokentape.proxy.upstreams.upstream import UnansweredError
from tokentape.token_route.plans import Plan
from tokentape.token_route.requests import constraining_field
from tokentape.token_route.route import TokenRoute
from tokentape.token_route.spelling import Pieces
from tokentape.tokenization.templates.catalog import Tokenizers

logger = logging.getLogger(__name__)

# The SDK would wait out a rate limit, or a service that is gone, for ever.
_ASK_SECONDS = 30
_CLOSE_SECONDS = 3
_SAMPLERS_KEPT = 256
_PASSED_ON = (400, 401, 402, 403, 404, 413, 422, 429, 503)
_GONE = (404, 410)


class _TinkerError(UpstreamError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def refusal(self, kind: type[RefusalError] = RefusalError) -> RefusalError:
        status = self.status if self.status in (*_PASSED_ON, 504) else 502
        return kind(status, "upstream_error", f"Tinker: {self}")


class TinkerUpstream(TokenUpstream):
    def __init__(
        self,
        url: str,
        engine: str,
        key: str | None,
        tokenizers: Tokenizers | None = None,
        *,
        route: TokenRoute,
    ) -> None:
        super().__init__(url, engine, key, tokenizers, route=route)
        # The SDK reports to its makers unless told otherwise, and this is its only switch.
        os.environ.setdefault("TINKER_TELEMETRY", "0")
        self._session: Future[tinker.ServiceClient] | None = None
        self._samplers: LRUCache[str, asyncio.Task[tinker.SamplingClient]] = LRUCache(
            _SAMPLERS_KEPT
        )
        self._bases: LRUCache[str, str] = LRUCache(_SAMPLERS_KEPT)
        self._silences: dict[asyncio.Timeout, float] = {}

    def count_silence(self, seconds: float, timeout: float) -> None:
        for waiting, silent_seconds in self._silences.items():
            if silent_seconds >= timeout and not waiting.expired():
                waiting.reschedule(0)
            self._silences[waiting] += seconds

    def base_model(self, model: object) -> str | None:
        base = self._bases.get(str(model))
        return tokenizer_of(base) if base else super().base_model(model)

    def context_length(self, model: object) -> int | None:
        length = self.discovery.context_lengths.get(self._bases.get(str(model), str(model)))
        return length if isinstance(length, int) else None

    async def get_ready(self, model: object, headers: Headers) -> None:
        await super().get_ready(model, headers)
        if model is not None:  # The body may be no JSON, which is refused as that.
            await self._require(model)

    async def _require(self, model: object) -> None:
        """Learn a checkpoint's base model, and refuse a model that Tinker does not have."""
        if not self.discovery.is_done and (failure := self.discovery_failure()):
            raise failure
        if not (is_checkpoint(model) or model in self.discovery.models):
            raise RefusalError(
                404,
                "model_not_found",
                f"Tinker has no model {model!r}. Name a base model of /v1/models or a tinker:// "
                "checkpoint, or pin one with --pin model=NAME.",
            )
        if is_checkpoint(model) and model not in self._bases:
            try:
                sampler = await asyncio.shield(self._opening(str(model)))
            except _TinkerError as error:
                raise error.refusal() from None
            self._bases[str(model)] = sampler.get_base_model()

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
        counted = jsonio.load_object(body) if path == self.engine.tokenize_path else None
        if method == "POST" and (path == f"/v1{CHAT.path}" or EVIDENCE in (counted or {})):
            return await super().request(method, path, query, headers, body, trajectory_id, parsed)
        if method == "GET" and path.startswith(("/health", "/v1/models")):
            try:
                listed = await self.fetch(headers, path)
            except _TinkerError as error:
                raise error.refusal() from None
            answers = {f"/v1/models/{card['id']}": card for card in objects(listed["data"])}
            if (answer := (answers | {"/health": {}, "/v1/models": listed}).get(path)) is not None:
                return Whole(200, answer)
        message = f"Tinker has no {method} {path}. It serves Chat, Messages and Responses."
        raise RefusalError(404, "unknown_route", message)

    async def fetch(self, headers: Headers, path: str) -> JsonObject:
        """Whatever the path, this lists the models: the SDK has no other check of health."""
        async with self._asking(_ASK_SECONDS):
            service = await asyncio.wrap_future(self._connection())
            # One that is made from the address would connect under a lock of the whole process.
            rest = tinker.RestClient(service.holder)
            offered = (await rest.get_server_capabilities()).supported_models
        card = {"object": "model", "created": 0, "owned_by": self.engine.name}
        cards = [
            {"id": model.model_name, "max_model_len": model.max_context_length} | card
            for model in offered
            if model.model_name and model.sampleable is not False
        ]
        return {"object": "list", "data": cards}

    async def close(self) -> None:
        await super().close()
        for opening in list(self._samplers.values()):
            opening.cancel()
        session, self._session = self._session, None
        if session and not session.done():
            session.add_done_callback(lambda made: made.exception() or _finish(made.result()))
        elif session and not session.exception():
            with suppress(_TinkerError):
                async with self._asking(_CLOSE_SECONDS):
                    await _finish(session.result())

    async def _plan(self, request: JsonObject, body: bytes) -> tuple[Plan, Pieces]:
        await self._require(request.get("model"))
        return await super()._plan(request, body)

    async def _grammar(self, plan: Plan, pieces: Pieces, headers: Headers) -> Grammar:
        name = constraining_field(plan.request)
        raise UnservableError(f"Tinker has no grammars, so it cannot honour this {name}.")

    async def _sample(self, call: TokenCall, headers: Headers) -> Response:
        try:
            with self.serving():
                result = await self._sampled(call)
        except _TinkerError as error:
            refusal = error.refusal(RefusalError if error.status == 503 else UnansweredError)
            if refusal.status not in REFUSED:
                raise refusal from None
            # As a response, this makes the relay ask again without what it has added.
            return Whole(refusal.status, error_body(refusal.status, refusal.code, refusal.message))
        if call.order.request.get("top_logprobs") and not all(
            sequence.topk_logprobs for sequence in result.sequences
        ):
            raise UnservableError("This Tinker service gives no top_logprobs.")
        names = ("tokens", "logprobs", "topk_logprobs", "stop_reason")
        sequences = [{name: getattr(each, name) for name in names} for each in result.sequences]
        cached = result.prompt_cache_hit_tokens
        return Whole(200, {"sequences": sequences, "prompt_cache_hit_tokens": cached})

    async def _sampled(self, call: TokenCall, *, may_reopen: bool = True) -> tinker.SampleResponse:
        """Cancelling this cancels the SDK's request."""
        model = call.order.request["model"]
        prompt = tinker.ModelInput.from_ints(call.order.prompt.tolist())
        settings = tinker.SamplingParams(**call.body["sampling_params"])
        arguments: JsonObject = call.body | {"sampling_params": settings}
        opening = self._opening(model)
        try:
            async with self._asking(None) as waiting:
                self._silences[waiting] = 0
                try:
                    sampler = await asyncio.shield(opening)
                    return await sampler.sample(prompt, **arguments).result_async()
                finally:
                    del self._silences[waiting]
        except _TinkerError as error:
            if not (may_reopen and error.status in _GONE):
                raise
        # The service has restarted, or has let the sampler lapse.
        self._forget(model, opening)
        return await self._sampled(call, may_reopen=False)

    def _opening(self, model: str) -> asyncio.Task[tinker.SamplingClient]:
        """All the calls that meet a new checkpoint share one sampler."""
        if model not in self._samplers:
            self._samplers[model] = task = asyncio.create_task(self._open(model))
            task.add_done_callback(partial(self._forget_if_failed, model))
        return self._samplers[model]

    def _forget_if_failed(self, model: str, opening: asyncio.Task[tinker.SamplingClient]) -> None:
        if opening.cancelled() or opening.exception():
            self._forget(model, opening)

    def _forget(self, model: str, opening: asyncio.Task[tinker.SamplingClient]) -> None:
        if self._samplers.get(model) is opening:
            del self._samplers[model]

    async def _open(self, model: str, *, may_reconnect: bool = True) -> tinker.SamplingClient:
        path, base = (model, None) if is_checkpoint(model) else (None, model)
        # With it, the SDK would submit a failing call again without end.
        retries = RetryConfig(enable_retry_logic=False)
        session = self._connection()
        try:
            async with self._asking(_ASK_SECONDS):
                service = await asyncio.wrap_future(session)
                return await service.create_sampling_client(path, base, retries).result_async()
        except _TinkerError as error:
            # A checkpoint that is missing has the same status as a session that is.
            is_lost = error.status == 410 or (
                error.status == 404 and "session" in str(error).lower()
            )
            if not (may_reconnect and is_lost and not session.exception()):
                raise
        if self._session is session:
            self._session = None
            _finish(session.result())
        return await self._open(model, may_reconnect=False)

    def _connection(self) -> Future[tinker.ServiceClient]:
        """Connecting blocks for up to minutes. A pool's thread would hold up the process's end."""
        if self._session is None or (self._session.done() and self._session.exception()):
            self._session = Future()
            self._session.set_running_or_notify_cancel()  # No waiter can cancel it for the others.
            threading.Thread(target=self._connect, args=(self._session,), daemon=True).start()
        return self._session

    def _connect(self, session: Future[tinker.ServiceClient]) -> None:
        try:
            service = tinker.ServiceClient(
                display_name="Tokentape", base_url=self.name, api_key=self._key
            )
            service.holder.get_session_id()
        except Exception as error:
            logger.warning("No session with Tinker at %s: %s", self.name, self._explained(error))
            session.set_exception(error)
        else:
            session.set_result(service)

    @asynccontextmanager
    async def _asking(self, seconds: float | None) -> AsyncIterator[asyncio.Timeout]:
        try:
            async with asyncio.timeout(seconds) as waiting:
                yield waiting
        except TimeoutError:
            limit = f"after {seconds} s" if seconds else "within --upstream-timeout"
            raise _TinkerError(504, f"There was no result {limit}.") from None
        except _TinkerError:
            raise
        except Exception as error:  # Beside its own, the SDK raises ValueError and others.
            raise self._explained(error) from None

    def _explained(self, error: BaseException) -> _TinkerError:
        if isinstance(error.__cause__, tinker.APIStatusError):
            error = error.__cause__
        status, message = 502, str(error) or repr(error)
        if isinstance(error, tinker.APIStatusError):
            status, message = error.status_code, str(as_object(error.body).get("detail") or error)
        elif isinstance(error, tinker.RequestFailedError):
            status = 400 if error.category is tinker.types.RequestErrorCategory.User else 502
        elif type(error) is tinker.TinkerError:  # The key is missing or malformed.
            status = 401
        key = (self._key or os.environ.get("TINKER_API_KEY", "")).encode()
        return _TinkerError(status, redacted(message, key))


def _finish(service: tinker.ServiceClient) -> tinker.APIFuture[None]:
    return service.close("success")
