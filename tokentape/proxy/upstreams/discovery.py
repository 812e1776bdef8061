"""Finding out which engine an upstream is and what it serves, and keeping that up to date."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from cachetools import LRUCache

from tokentape.engines.base import Description, Engine, Fetch, context_lengths
from tokentape.engines.registry import detect, detect_by_routes, engine_named, is_listed
from tokentape.model.jsonio import JsonObject, objects
from tokentape.proxy.asgi import Headers, RefusalError
from tokentape.proxy.upstreams.announcing import Announcer
from tokentape.proxy.upstreams.connections import NotSentError, UpstreamError
from tokentape.tokenization.templates.catalog import Tokenizers

logger = logging.getLogger(__name__)

_REDISCOVER_SECONDS = 30
_UNLISTED_KEPT = 256


@dataclass(slots=True)
class Learned:
    """What calls have shown of an engine, which it does not say of itself.

    It is forgotten whenever the engine describes itself, since it may be another.
    """

    context_length: int | None = None
    do_tags_bind: bool | None = None
    were_experts_tried: bool = False


class Discovery:
    def __init__(
        self,
        name: str,
        engine: str,
        fetch: Callable[[Headers, str], Awaitable[JsonObject]],
        tokenizers: Tokenizers,
        *,
        by_tokens: bool,
    ) -> None:
        self.engine = engine_named(engine, by_tokens=by_tokens)
        self.description = Description({})
        self.learned = Learned()
        self.models: list[str] = []
        self.context_lengths: dict[str, object] = {}
        self.expert_layers = 0
        self.failure: UpstreamError | TimeoutError | None = None
        self._name = name
        self._fetch = fetch
        self._detects = engine == "auto"
        self._is_silent = self._is_list_empty = False
        self._status_told = 0
        self._announcer = Announcer(name, tokenizers)
        self._unlisted: LRUCache[str, asyncio.Task[None]] = LRUCache(_UNLISTED_KEPT)
        self._discovered_at: float | None = None
        self._asking: asyncio.Task[None] | None = None

    @property
    def is_done(self) -> bool:
        return self._discovered_at is not None

    @property
    def has_answered(self) -> bool:
        return self._announcer.engine is not None

    @property
    def may_be_starting(self) -> bool:
        is_away = isinstance(self.failure, NotSentError) or getattr(self.failure, "status", 0) > 500
        return is_away and not self.has_answered

    @property
    def knows_engine(self) -> bool:
        return self.is_done or not self._detects

    async def refresh(self, headers: Headers) -> None:
        """Learn which engine this is. Only a call that cannot go without the answer waits for it.

        The caller's headers are used, since the upstream may want a key that only agents have.
        """
        known_at = self._discovered_at
        if known_at is not None and time.monotonic() - known_at < _REDISCOVER_SECONDS:
            return
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._discover(headers))
        elif known_at is None:
            # That one may have set out before the engine was up, or without a key.
            await asyncio.shield(self._asking)
            if self._discovered_at is None and self._asking.done():
                self._asking = asyncio.create_task(self._discover(headers))
        if self._discovered_at is None or (self._is_list_empty and not self.engine.gives_evidence):
            await asyncio.shield(self._asking)

    async def look_up(self, model: object, headers: Headers) -> None:
        """Raise RefusalError rather than serve a call without its ids for want of an answer."""
        is_unknown = self._detects and not (self.engine.gives_evidence or self.has_answered)
        # The token route refuses the call by itself, with the failure as the cause.
        status = 0 if self.engine.by_tokens else getattr(self.failure, "status", 0)
        if is_unknown and status not in (0, self._status_told):
            self._status_told = status
            logger.warning(
                "%s answered HTTP %d when asked which engine it is. Until it says, no call gets "
                "token ids. Pass --engine if that lasts.",
                *(self._name, status),
            )
        if is_unknown and (self._is_silent or status >= 500):
            message = f"{self._name} has not said which engine it is. Try again, or pass --engine."
            raise RefusalError(503, "unknown_engine", message)
        if isinstance(model, str) and self._is_unlisted(model):
            if model not in self._unlisted:
                self._unlisted[model] = asyncio.create_task(self._look_for(model, headers))
            await asyncio.shield(self._unlisted[model])

    def doubt(self) -> None:
        """Ask again before the next call. What comes up at this address may be another engine."""
        self._discovered_at, self.expert_layers = None, 0

    def close(self) -> None:
        if self._asking:
            self._asking.cancel()
        for looking in self._unlisted.values():
            looking.cancel()

    async def _look_for(self, model: str, headers: Headers) -> None:
        await self._discover(headers)  # It may be an adapter that has just been loaded.
        if self._is_unlisted(model):
            logger.warning(
                "%s does not list the model %r, so it may refuse it or sample another. It has %r.",
                *(self._name, model[:200], self.models[:10]),
            )

    def _is_unlisted(self, model: str) -> bool:
        has_list = self.engine.gives_evidence and bool(self.models)
        return has_list and not is_listed(model, self.models)

    async def _discover(self, headers: Headers) -> None:
        """What was learned stands until the upstream says otherwise. Silence says nothing."""
        fetch = partial(self._fetch, headers)
        listed = None
        failure: UpstreamError | TimeoutError | None = None
        try:
            listed = (await fetch("/v1/models")).get("data")
        except (UpstreamError, TimeoutError) as error:
            failure = error
        cards = objects(listed)
        try:
            if self._detects:
                await self._detect(cards, fetch)
            if cards:
                self.models = [str(card.get("id")) for card in cards]
                self.context_lengths = context_lengths(cards)
            if cards or not (self.models or failure):
                self.description = await self.engine.describe(cards, fetch)
                self.learned = Learned()
        except (UpstreamError, TimeoutError) as error:
            failure = failure or error
        self._is_silent = isinstance(failure, TimeoutError)
        self._is_list_empty = self._detects and not failure and listed == []
        self.failure = failure
        if not failure or self._is_silent:
            # Calls no longer wait for the answer. Without a list, the next one asks again.
            self._discovered_at = time.monotonic() - _REDISCOVER_SECONDS * (not cards)
        if failure:
            self._announcer.failed(failure)
        else:
            self._announcer.found(self.engine, self.description, self.models)

    async def _detect(self, cards: list[JsonObject], fetch: Fetch) -> None:
        found = detect(cards)
        if not cards and self.engine.gives_evidence:
            return
        # A router drops the ids on Chat, so only the token route looks behind one.
        if found is Engine and (self.engine.by_tokens or not cards):
            found = await detect_by_routes(fetch)
        if type(self.engine) is not found:
            self.engine, self.expert_layers = found(by_tokens=self.engine.by_tokens), 0
