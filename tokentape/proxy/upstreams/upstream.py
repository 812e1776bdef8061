"""One upstream server: its connections, and what it has said about itself."""

import asyncio
import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from urllib.parse import quote, urlsplit

import numpy as np
from cachetools import LRUCache

from tokentape.engines.base import Description, Engine, Fetch
from tokentape.engines.reading import MISREAD
from tokentape.engines.registry import detect, detect_by_routes, engine_named, is_listed
from tokentape.engines.token_calls import Order
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject, objects
from tokentape.model.names import upstream_name
from tokentape.proxy.admission.routes import KEY_HEADERS, NAME_HEADERS, credential
from tokentape.proxy.asgi import JSON_HEADERS, Headers, RefusalError, end_to_end, redact
from tokentape.proxy.upstreams.connections import (
    Connections,
    NotSentError,
    Response,
    SilenceError,
    UpstreamError,
    basic_login,
)

logger = logging.getLogger(__name__)

_API_PATH = re.compile(r"/v\d+\w*(/openai)?$")
_PROBE_HEADERS = (*KEY_HEADERS, b"anthropic-version")
_PROBE_SECONDS = 10
_REDISCOVER_SECONDS = 30
_UNLISTED_KEPT = 256


class _NotNowError(UpstreamError):
    """The upstream said "not now" or "not you", which tells nothing about it."""

    STATUSES = (401, 403, 429, 500, 502, 503, 504)

    def __init__(self, status: int) -> None:
        super().__init__(f"it answered HTTP {status}")
        self.status = status


class UnansweredError(RefusalError):
    """The engine may have read the call, so it must not be sent again."""


class Upstream:
    by_tokens = False

    def __init__(self, url: str, engine: str = "auto", key: str | None = None) -> None:
        parsed = urlsplit(url)
        self.name = upstream_name(url)
        self.engine = engine_named(engine, by_tokens=self.by_tokens)
        self.description = Description({})
        self.discovery_failure: RefusalError | None = None
        self.models: list[str] = []
        self.expert_layers = 0
        self.is_healthy = True
        self.is_drained = False
        self._in_flight = 0
        own_path = urlsplit(self.name).path
        self._root = _API_PATH.sub("", own_path)
        self._api = own_path if self._root != own_path else f"{own_path}/v1"
        self._key = key
        self._login = basic_login(parsed) if parsed.username and not key else None
        self._detects = engine == "auto"
        self._context_lengths: dict[str, object] = {}
        self._is_silent = False
        self._announced: Engine | None = None
        self._unlisted: LRUCache[str, asyncio.Task[None]] = LRUCache(_UNLISTED_KEPT)
        self._counted_under: Description | None = None
        self._counting = asyncio.Lock()
        self._discovered_at: float | None = None
        self._discovery: asyncio.Task[None] | None = None
        self._connections = Connections(self.name)

    @property
    def is_discovered(self) -> bool:
        return self._discovered_at is not None

    def describe(self) -> JsonObject:
        return {
            "url": self.name,
            "engine": self.engine.name if self.is_discovered or not self._detects else None,
            "models": self.models,
            "healthy": self.is_healthy,
            "drained": self.is_drained,
            "in_flight": self._in_flight,
        }

    @contextmanager
    def serving(self) -> Iterator[None]:
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1

    async def check_health(self) -> None:
        is_known = self.is_discovered or not self._detects
        try:
            await self.fetch([], self.engine.health_path if is_known else "/v1/models")
        except (UpstreamError, TimeoutError) as error:
            # A server that wants a key is alive all the same.
            self._set_health(getattr(error, "status", 500) < 500)
        else:
            self._set_health(True)
        if self.is_healthy:
            await self.discover([])

    def count_silence(self, seconds: float, timeout: float) -> None:
        """Take note that `seconds` have passed, and end the calls that have waited too long."""
        self._connections.count_silence(seconds, timeout)

    def base_model(self, model: object) -> str | None:
        known = self.description.base_models
        return known.get(str(model)) or known.get("*")

    async def find_base_model(self, model: object) -> str | None:
        """Like `base_model`, but the upstream may be asked, and may refuse the model."""
        return self.base_model(model)

    def context_length(self, model: object) -> int | None:
        """An adapter, which states none, has that of the server's first model."""
        lengths = (self._context_lengths.get(str(model)), *self._context_lengths.values())
        return next((length for length in lengths if isinstance(length, int)), None)

    async def discover(self, headers: Headers) -> None:
        """Learn which engine this is. Only a call that cannot go without the answer waits for it.

        The caller's headers are used, since the upstream may want a key that only agents have.
        """
        known_at = self._discovered_at
        if known_at is not None and time.monotonic() - known_at < _REDISCOVER_SECONDS:
            return
        if self._discovery is None or self._discovery.done():
            self._discovery = asyncio.create_task(self._discover(headers))
        elif known_at is None:
            # That one may have set out before the engine was up, or without a key.
            await asyncio.shield(self._discovery)
            if self._discovered_at is None and self._discovery.done():
                self._discovery = asyncio.create_task(self._discover(headers))
        if self._discovered_at is None:
            await asyncio.shield(self._discovery)

    async def get_ready(self, model: object, headers: Headers) -> None:
        """Raise RefusalError rather than serve a call without its ids for want of an answer."""
        is_unknown = self._detects and not (self.engine.gives_evidence or self._announced)
        if self._is_silent and is_unknown:
            message = f"{self.name} has not said which engine it is. Try again, or pass --engine."
            raise RefusalError(503, "unknown_engine", message)
        if isinstance(model, str) and self._is_unlisted(model):
            if model not in self._unlisted:
                self._unlisted[model] = asyncio.create_task(self._look_for(model, headers))
            await asyncio.shield(self._unlisted[model])

    async def _look_for(self, model: str, headers: Headers) -> None:
        await self._discover(headers)  # It may be an adapter that has just been loaded.
        if self._is_unlisted(model):
            logger.warning(
                "%s does not list the model %r, so it may refuse it or sample another. It has %r.",
                *(self.name, model[:200], self.models[:10]),
            )

    async def count_expert_layers(self, model: object, per_token: int, headers: Headers) -> None:
        """A reply to one token has one row, whichever rows the engine leaves out of others."""
        if self.expert_layers or self.engine.shapes_experts or not self.engine.token_call:
            return
        async with self._counting:
            if self._counted_under is self.description:
                return
            order = Order({"model": model, "max_tokens": 1}, np.zeros(1, np.int32), experts_from=0)
            trial = self.engine.token_call(order)
            sent = [header for header in headers if header[0] in KEY_HEADERS] + JSON_HEADERS
            with await self.request(
                "POST", trial.path, b"", sent, jsonio.dumps(trial.body)
            ) as reply:
                answer = await self.read(reply)
            if reply.status in _NotNowError.STATUSES:
                return
            is_first, self._counted_under = self._counted_under is None, self.description
            try:
                trial.read(answer)
                encoded = trial.outputs[0].routed_experts or ""
                self.expert_layers = len(trial.decode_experts(encoded, 1, per_token))
            except MISREAD:
                self.expert_layers = 0
            if not self.expert_layers and is_first:
                logger.warning("%s gives no routed experts in rows of %d.", self.name, per_token)

    def _is_unlisted(self, model: str) -> bool:
        """Tinker's checkpoints are addresses, which no list holds."""
        has_list = self.engine.gives_evidence and bool(self.models)
        return has_list and "://" not in model and not is_listed(model, self.models)

    async def request(
        self,
        method: str,
        path: str,
        query: bytes,
        headers: Headers,
        body: bytes,
        trajectory_id: str = "",
    ) -> Response:
        """Send a request on, and return once its headers are in. The caller closes the response."""
        target = self._target(path) + (query and b"?" + query)
        try:
            with self.serving():  # A reply that is not streamed is made before its headers.
                response = await self._connections.request(
                    method, target, self._headers(headers), body
                )
        except UpstreamError as error:
            # What comes up at this address next may be another engine.
            self._discovered_at, self.expert_layers = None, 0
            self._set_health(False)
            raise self.failure(error) from error
        self._set_health(response.status not in (502, 503))
        return response

    async def read(self, response: Response) -> bytes:
        """Return a whole body. An error that quotes our key does not pass it on."""
        try:
            body = await response.read()
        except UpstreamError as error:
            raise self.failure(error) from error
        return body if response.ok or not self._key else redact(body, self._key.encode())

    def failure(self, error: UpstreamError | TimeoutError) -> RefusalError:
        cause = str(error) or "it took too long"
        message = f"Tokentape got no answer from its upstream {self.name}: {cause}"
        kind = RefusalError if isinstance(error, NotSentError) else UnansweredError
        status = 504 if isinstance(error, SilenceError) else 502
        return kind(status, "upstream_unavailable", message)

    async def close(self) -> None:
        if self._discovery:
            self._discovery.cancel()
        for looking in self._unlisted.values():
            looking.cancel()
        self._connections.close_idle()

    async def _discover(self, headers: Headers) -> None:
        """What was learned stands until the upstream says otherwise. Silence says nothing."""
        fetch = partial(self.fetch, headers)
        cards: list[JsonObject] = []
        failure: UpstreamError | TimeoutError | None = None
        try:
            cards = objects((await fetch("/v1/models")).get("data"))
        except (UpstreamError, TimeoutError) as error:
            failure = error
        try:
            if self._detects:
                await self._detect(cards, fetch)
            if cards:
                self.models = [str(card.get("id")) for card in cards]
                self._context_lengths = {str(c.get("id")): c.get("max_model_len") for c in cards}
            if cards or not (self.models or failure):
                self.description = await self.engine.describe(cards, fetch)
        except (UpstreamError, TimeoutError) as error:
            failure = failure or error
        self._is_silent = isinstance(failure, TimeoutError)
        self.discovery_failure = self.failure(failure) if failure else None
        if self.discovery_failure and (status := getattr(failure, "status", 0)) in (401, 403):
            self.discovery_failure.status = status
        if not failure or self._is_silent:
            # Calls no longer wait for the answer. Without a list, the next one asks again.
            self._discovered_at = time.monotonic() - _REDISCOVER_SECONDS * (not cards)
        if not failure:
            self._announce()

    async def _detect(self, cards: list[JsonObject], fetch: Fetch) -> None:
        found = detect(cards)
        if not cards and self.engine.gives_evidence:
            return
        # A router drops the ids on Chat, so only the token route looks behind one.
        if found is Engine and (self.by_tokens or not cards):
            found = await detect_by_routes(fetch)
        if type(self.engine) is not found:
            self.engine, self.expert_layers = found(by_tokens=self.by_tokens), 0

    def _announce(self) -> None:
        if self._announced is self.engine:
            return
        self._announced = self.engine
        if self.engine.gives_evidence:
            logger.info("The upstream %s is %s.", self.name, self.engine.name)
        else:
            logger.warning(
                "The upstream %s is neither vLLM nor SGLang, so it is not asked for token ids. "
                "If it is one of them behind a router, pass %s.",
                *(self.name, "--engine" if self.by_tokens else "--token-route or --engine"),
            )

    def _set_health(self, is_healthy: bool) -> None:
        if is_healthy != self.is_healthy:
            level, state = (logging.INFO, "back") if is_healthy else (logging.WARNING, "down")
            logger.log(level, "The upstream %s is %s.", self.name, state)
        self.is_healthy = is_healthy

    async def fetch(self, headers: Headers, path: str) -> JsonObject:
        """GET a path with the caller's credentials alone."""
        sent = self._headers([header for header in headers if header[0] in _PROBE_HEADERS])
        async with asyncio.timeout(_PROBE_SECONDS):
            with await self._connections.request("GET", self._target(path), sent, b"") as response:
                if response.status in _NotNowError.STATUSES:
                    raise _NotNowError(response.status)
                return jsonio.load_object(await response.read()) or {}

    def _target(self, path: str) -> bytes:
        path = quote(path, safe="/@:+")
        return (self._api + path[3:] if path.startswith("/v1/") else self._root + path).encode()

    def _headers(self, headers: Headers) -> Headers:
        sent = dict(headers)
        kept = [header for header in end_to_end(headers) if header[0] not in NAME_HEADERS.values()]
        key = credential(sent)
        if self._key or self._login:
            key = (self._key or "").encode()
            kept = [header for header in kept if header[0] not in KEY_HEADERS]
            if key and b"anthropic-version" in sent and not self.engine.gives_evidence:
                kept.append((b"x-api-key", key))
        # Both engines read only a Bearer key, which Anthropic's clients do not send.
        reads_bearer = self._key or self.engine.gives_evidence or not self.is_discovered
        if self._login:
            kept.append((b"authorization", self._login))
        elif key and reads_bearer and b"authorization" not in dict(kept):
            kept.append((b"authorization", b"Bearer " + key))
        kept.append((b"accept-encoding", b"identity"))
        return kept
