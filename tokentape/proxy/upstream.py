"""One upstream server: its connections, and what it has said about itself."""

import asyncio
import logging
import re
import time
from functools import partial

import aiohttp
from yarl import URL

from tokentape.engines.base import Engine
from tokentape.engines.registry import ENGINES, detect
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject, objects
from tokentape.proxy.asgi import Headers, RefusalError, end_to_end
from tokentape.proxy.routes import NAME_HEADERS

logger = logging.getLogger(__name__)

UPSTREAM_ERRORS = (aiohttp.ClientError, TimeoutError)

_API_PATH = re.compile(r"/v\d+\w*(/openai)?$")
_CREDENTIAL_HEADERS = ("authorization", "x-api-key", "api-key")
_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=10)
_REDISCOVER_SECONDS = 30
# Both engines close an idle connection after 5 s, and reusing it just then would fail the call.
_KEEPALIVE_SECONDS = 3


def parse_url(text: str) -> URL:
    """Check an upstream's address. Raise ValueError if it is none."""
    url = URL(text.strip())
    if url.scheme not in ("http", "https") or not url.host or url.query_string:
        raise ValueError("expected an address such as http://localhost:8000")
    return url


class Upstream:
    def __init__(self, url: str, engine: str = "auto", key: str | None = None) -> None:
        parsed = parse_url(url)
        self.name = str(parsed.with_user(None)).rstrip("/")
        self.engine = ENGINES.get(engine, Engine)()
        self._root = _API_PATH.sub("", self.name)
        self._api = self.name if self._root != self.name else f"{self.name}/v1"
        self._authorization = f"Bearer {key}" if key else None
        if parsed.user and not key:
            self._authorization = aiohttp.encode_basic_auth(parsed.user, parsed.password or "")
        self._detects = engine == "auto"
        self._base_models: dict[str, str] = {}
        self._discovered_at: float | None = None
        self._discovery: asyncio.Task[None] | None = None
        self._session: aiohttp.ClientSession | None = None

    def base_model(self, model: str | None) -> str | None:
        return self._base_models.get(str(model)) or self._base_models.get("*")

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

    async def request(
        self, method: str, path: str, query: bytes, headers: Headers, body: bytes
    ) -> aiohttp.ClientResponse:
        """Send a request on, and return once its headers are in. The caller closes the response."""
        url = self._url(path)
        if query:
            url = URL(f"{url}?{query.decode('latin-1')}", encoded=True)
        try:
            return await self._connected().request(
                method,
                url,
                headers=self._headers(headers),
                data=body or None,
                allow_redirects=False,
            )
        except UPSTREAM_ERRORS as error:
            # What comes up at this address next may be another engine.
            self._discovered_at = None
            raise self.failure(error) from error

    def failure(self, error: BaseException) -> RefusalError:
        # The text of other errors may hold the URL's query, and with it a key.
        is_plain = isinstance(error, OSError | aiohttp.ServerDisconnectedError)
        cause = (str(error) if is_plain else "") or type(error).__name__
        message = f"Tokentape got no answer from its upstream {self.name}: {cause}"
        return RefusalError(502, "upstream_unavailable", message)

    async def close(self) -> None:
        if self._discovery:
            self._discovery.cancel()
        if self._session:
            await self._session.close()
            self._session = None

    async def _discover(self, headers: Headers) -> None:
        fetch = partial(self._fetch, [h for h in headers if h[0].decode() in _CREDENTIAL_HEADERS])
        try:
            cards = objects((await fetch("/v1/models")).get("data"))
            if self._detects and type(self.engine) is not (found := detect(cards)):
                self.engine = found()
            self._base_models = await self.engine.base_models(cards, fetch)
        except UPSTREAM_ERRORS as error:
            if isinstance(error, TimeoutError):  # Or every call would wait this long.
                self._discovered_at = time.monotonic()
            return
        if self._discovered_at is None:
            self._announce()
        self._discovered_at = time.monotonic()

    def _announce(self) -> None:
        if self.engine.gives_evidence:
            logger.info("The upstream %s is %s.", self.name, self.engine.name)
        else:
            logger.warning(
                "The upstream %s is neither vLLM nor SGLang, so it is not asked for token ids. "
                "If it is one of them behind a router, pass --engine.",
                self.name,
            )

    async def _fetch(self, headers: Headers, path: str) -> JsonObject:
        session, url = self._connected(), self._url(path)
        async with session.get(
            url, headers=self._headers(headers), timeout=_PROBE_TIMEOUT, allow_redirects=False
        ) as response:
            # These say "not now" or "not you", which tells nothing about the server.
            if response.status in (401, 403, 429, 500, 502, 503, 504):
                response.raise_for_status()
            return jsonio.load_object(await response.read()) or {}

    def _url(self, path: str) -> URL:
        return URL(self._api + path[3:] if path.startswith("/v1/") else self._root + path)

    def _headers(self, headers: Headers) -> list[tuple[str, str]]:
        kept = [
            (name.decode("latin-1"), value.decode(errors="replace"))
            for name, value in end_to_end(headers)
            if name not in NAME_HEADERS.values()
        ]
        if self._authorization:
            kept = [header for header in kept if header[0] not in _CREDENTIAL_HEADERS]
            kept.append(("authorization", self._authorization))
        return [*kept, ("accept-encoding", "identity")]

    def _connected(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                # No limit: the default of 100 connections would quietly cap a rollout batch.
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
                cookie_jar=aiohttp.DummyCookieJar(),
                skip_auto_headers=("user-agent", "accept", "content-type"),
            )
        return self._session
