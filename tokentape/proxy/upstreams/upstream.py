"""One upstream server: sending to it with the right credentials, and whether it is well."""

import asyncio
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote, urlsplit

import numpy as np

from tokentape.engines.base import KEY_REFUSED, Engine
from tokentape.engines.reading import MISREAD
from tokentape.engines.token_calls import Order
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject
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
from tokentape.proxy.upstreams.discovery import Discovery
from tokentape.tokenization.templates.catalog import Tokenizers

logger = logging.getLogger(__name__)

_API_PATH = re.compile(r"/v\d+\w*(/openai)?$")
_PROBE_HEADERS = (*KEY_HEADERS, b"anthropic-version")
_PROBE_SECONDS = 10
UNAVAILABLE = (502, 503)
"""The statuses of an upstream that is down or busy, and may come back."""


class _NotNowError(UpstreamError):
    """The upstream said "not now" or "not you", which tells nothing about it."""

    STATUSES = (*KEY_REFUSED, 429, 500, 502, 503, 504)

    def __init__(self, status: int) -> None:
        super().__init__(f"it answered HTTP {status}")
        self.status = status


class UnansweredError(RefusalError):
    """The engine may have read the call, so it must not be sent again."""


class Upstream:
    by_tokens = False

    def __init__(
        self,
        url: str,
        engine: str = "auto",
        key: str | None = None,
        tokenizers: Tokenizers | None = None,
    ) -> None:
        parsed = urlsplit(url)
        self.name = upstream_name(url)
        self.discovery = Discovery(
            self.name, engine, self.fetch, tokenizers or Tokenizers(), by_tokens=self.by_tokens
        )
        self.is_healthy = True
        self.is_drained = False
        self._in_flight = 0
        own_path = urlsplit(self.name).path
        self._root = _API_PATH.sub("", own_path)
        self._api = own_path if self._root != own_path else f"{own_path}/v1"
        self._key = key
        self._login = basic_login(parsed) if parsed.username and not key else None
        self._counting = asyncio.Lock()
        self._has_warned_of_experts = False
        self._connections = Connections(self.name)

    @property
    def engine(self) -> Engine:
        return self.discovery.engine

    def describe(self) -> JsonObject:
        return {
            "url": self.name,
            "engine": self.engine.name if self.discovery.knows_engine else None,
            "models": self.discovery.models,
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
        path = self.engine.health_path if self.discovery.knows_engine else "/v1/models"
        try:
            await self.fetch([], path)
        except (UpstreamError, TimeoutError) as error:
            # A server that wants a key is alive all the same.
            self._set_health(getattr(error, "status", 500) < 500)
        else:
            self._set_health(True)
        if self.is_healthy:
            await self.discovery.refresh([])

    def count_silence(self, seconds: float, timeout: float) -> None:
        """Take note that `seconds` have passed, and end the calls that have waited too long."""
        self._connections.count_silence(seconds, timeout)

    def base_model(self, model: object) -> str | None:
        return self.discovery.description.base_model(model)

    def context_length(self, model: object) -> int | None:
        """An adapter, which states none, has that of the server's first model."""
        stated = self.discovery.context_lengths
        lengths = (stated.get(str(model)), *stated.values())
        return next((length for length in lengths if isinstance(length, int)), None)

    async def get_ready(self, model: object, headers: Headers) -> None:
        """Find out what a call to this model needs to know, or raise RefusalError."""
        await self.discovery.look_up(model, headers)

    async def count_expert_layers(self, model: object, per_token: int, headers: Headers) -> None:
        """A reply to one token has one row, whichever rows the engine leaves out of others."""
        discovery = self.discovery
        if discovery.expert_layers or self.engine.shapes_experts or not self.engine.token_call:
            return
        async with self._counting:
            if discovery.learned.were_experts_tried:
                return
            order = Order({"model": model, "max_tokens": 1}, np.zeros(1, np.int32), experts_from=0)
            trial = self.engine.token_call(order)
            status, answer = await self.ask(trial.path, trial.body, headers)
            if status in _NotNowError.STATUSES:
                return
            discovery.learned.were_experts_tried = True
            try:
                trial.read(answer)
                encoded = str(trial.outputs[0].routed_experts or "")
                discovery.expert_layers = len(trial.decode_experts(encoded, 1, per_token))
            except MISREAD:
                discovery.expert_layers = 0
            if not (discovery.expert_layers or self._has_warned_of_experts):
                self._has_warned_of_experts = True
                logger.warning("%s gives no routed experts in rows of %d.", self.name, per_token)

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
        """Send a request on, and return once its headers are in. The caller closes the response.

        `parsed` spares parsing the body again. It may lack the switches.
        """
        target = self._target(path) + (query and b"?" + query)
        try:
            with self.serving():  # A reply that is not streamed is made before its headers.
                response = await self._connections.request(
                    method, target, self._headers(headers), body
                )
        except UpstreamError as error:
            self.discovery.doubt()
            self._set_health(False)
            raise self.failure(error) from error
        self._set_health(response.status not in UNAVAILABLE)
        return response

    async def ask(self, path: str, body: JsonObject, headers: Headers) -> tuple[int, bytes]:
        """POST a call of our own, with only the caller's key. Return its status and its body."""
        sent = [header for header in headers if header[0] in KEY_HEADERS] + JSON_HEADERS
        with await self.request("POST", path, b"", sent, jsonio.dumps(body)) as response:
            return response.status, await self.read(response)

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

    def discovery_failure(self) -> RefusalError | None:
        """Return why the upstream has not described itself, if the last try failed."""
        if (error := self.discovery.failure) is None:
            return None
        status = getattr(error, "status", 0)
        refusal = self.failure(error)
        # No call was sent, so this one allows a failover.
        return RefusalError(status if status in KEY_REFUSED else 502, refusal.code, refusal.message)

    async def close(self) -> None:
        self.discovery.close()
        self._connections.close_idle()

    def _set_health(self, is_healthy: bool) -> None:
        # Until it has answered once, its announcement says how it is.
        if is_healthy != self.is_healthy and self.discovery.has_answered:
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
        reads_bearer = self._key or self.engine.gives_evidence or not self.discovery.is_done
        if self._login:
            kept.append((b"authorization", self._login))
        elif key and reads_bearer and b"authorization" not in dict(kept):
            kept.append((b"authorization", b"Bearer " + key))
        kept.append((b"accept-encoding", b"identity"))
        return kept
