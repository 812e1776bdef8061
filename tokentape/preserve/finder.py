"""Finding the generations that a request goes on from: in memory, or else in the store."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa
from cachetools import LRUCache

from tokentape.capture_store.database import Database, batches
from tokentape.capture_store.naming import for_call, namesakes
from tokentape.capture_store.queries import get_exchange
from tokentape.capture_store.schema import exchanges, offered_keys
from tokentape.cluster.membership import Cluster
from tokentape.engines.continuation import Miss, is_finished
from tokentape.engines.images import Ranges, added_in
from tokentape.model.exchange import Exchange, Status, TokenIds
from tokentape.model.images import media_of
from tokentape.model.jsonio import JsonObject
from tokentape.model.messages import reasoning_in
from tokentape.preserve import OutgoingCall
from tokentape.preserve.keys import ConversationKeys, ReturnedReply, reasoning_digests

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 5
# A call that memory can serve is not held up long by a store that hangs.
_RIVALS_SECONDS = 1
_MAX_RIVALS = 8
_STORE_THREADS = 4
_GENERATION_BYTES, _RANGE_BYTES = 2048, 128


@dataclass(slots=True, eq=False)
class KeptGeneration:
    """What it takes to go on from a generation."""

    exchange_id: str
    trajectory_id: str
    keys: list[int]
    prompt: TokenIds
    output: TokenIds
    reasoning: str
    is_finished: bool
    earlier_reasoning: bytes
    added: Ranges | None = field(default_factory=list)
    """What the engine added to the prompt for its images. None if that is not known."""
    run: str | None = None
    is_dead_end: bool = False
    """Whether it has come back unchanged, and no part of it could be continued."""

    @property
    def size(self) -> int:
        """Without its prompt, which it may share."""
        texts = self.reasoning.__sizeof__() + len(self.earlier_reasoning)
        texts += _RANGE_BYTES * len(self.added or ())
        return _GENERATION_BYTES + self.output.nbytes + texts

    def has_ids_of(self, other: "KeptGeneration") -> bool:
        same_output = np.array_equal(self.output, other.output)
        return same_output and np.array_equal(self.prompt, other.prompt)


ByKey = dict[int, list[KeptGeneration]]
"""Each list has the oldest first."""


def generations_of(
    exchange: Exchange, request: JsonObject, conversation: ConversationKeys, context: bytes
) -> Iterator[KeptGeneration]:
    """`request` is the exchange's own, as Chat, and `context` the digest of its conversation."""
    for generation in exchange.generations if exchange.status is Status.COMPLETE else ():
        prompt, output = generation.prompt_token_ids, generation.token_ids
        if generation.has_exact_ids and prompt is not None and output is not None and len(output):
            yield KeptGeneration(
                exchange.id,
                exchange.trajectory_id,
                conversation.reply_keys(context, generation.message),
                prompt,
                output,
                reasoning_in(generation.message),
                is_finished(generation, request),
                reasoning_digests(request),
                added_in(exchange) if media_of(request.get("messages")) else [],
            )


@dataclass(slots=True, eq=False)
class _Chain:
    """Generations whose prompts all begin the longest of them, and so are views of that one."""

    prompt: TokenIds
    generations: list[KeptGeneration] = field(default_factory=list)
    generation_bytes: int = 0

    def fits(self, prompt: TokenIds) -> bool:
        shared = min(len(prompt), len(self.prompt))
        return np.array_equal(prompt[:shared], self.prompt[:shared])

    def add(self, generation: KeptGeneration) -> None:
        moved = [generation]
        if len(generation.prompt) > len(self.prompt):
            self.prompt, moved = generation.prompt, self.generations
        for each in moved:
            each.prompt = self.prompt[: len(each.prompt)]
        self.generations.append(generation)
        self.generation_bytes += generation.size


class GenerationCache(LRUCache[_Chain, _Chain]):
    """A rollout costs its last prompt, and not the sum of all its prompts."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__(max_bytes, lambda chain: chain.prompt.nbytes + chain.generation_bytes)
        self._by_key: ByKey = {}
        self._chains: dict[KeptGeneration, _Chain] = {}

    def add(self, generation: KeptGeneration, after: KeptGeneration | None = None) -> None:
        """`after` is an earlier generation that may have the beginning of this one's prompt."""
        chain = self._chains.get(after) if after else None
        if chain is None or not chain.fits(generation.prompt):
            chain = _Chain(generation.prompt)
        self.pop(chain, None)  # Its size changes.
        chain.add(generation)
        self._chains[generation] = chain
        for key in generation.keys:
            self._by_key.setdefault(key, []).append(generation)
        if self.getsizeof(chain) > self.maxsize:
            self._forget(chain)
        else:
            self[chain] = chain

    def find(self, key: int, rollout: str | None, run: str | None = None) -> list[KeptGeneration]:
        """Return a key's generations, oldest first. A rollout that is known gets only its own."""
        found = [g for g in self._by_key.get(key, ()) if rollout in (None, g.trajectory_id)]
        if rollout and run:
            found = [g for g in found if g.run == run]
        if found:
            self.get(self._chains[found[-1]])  # That counts as a use.
        return found

    def popitem(self) -> tuple[_Chain, _Chain]:
        evicted = super().popitem()
        self._forget(evicted[0])
        return evicted

    def _forget(self, chain: _Chain) -> None:
        """Rivals lose its keys too, or one of them would pass for the only such reply."""
        for generation in chain.generations:
            del self._chains[generation]
            for key in generation.keys:
                self._by_key.pop(key, None)


class FoundReply(NamedTuple):
    message: int
    generation: KeptGeneration
    is_unchanged: bool


class Finder:
    def __init__(self, cluster: Cluster, cache_bytes: int) -> None:
        self.cache = GenerationCache(cache_bytes)
        self._cluster = cluster
        self._threads = ThreadPoolExecutor(_STORE_THREADS, "history")

    async def replies(
        self, call: OutgoingCall, conversation: ConversationKeys
    ) -> AsyncIterator[FoundReply | Miss]:
        """Say for each reply in the request, newest first, which generation it is, or why none."""
        rollout = call.trajectory
        stored: ByKey = {}
        may_load, missing = True, Miss.NO_MATCH
        for position, reply in enumerate(conversation.replies):
            found = {key: self.cache.find(key, rollout, call.run) for key in reply.keys}
            unchanged = found[reply.keys[0]]
            if not unchanged and may_load and not stored:
                answer = await self._load(
                    _PATIENCE_SECONDS, self._newest, call, conversation, position
                )
                missing = Miss.STORE_UNAVAILABLE if answer is None else missing
                stored, may_load = answer or {}, bool(answer)
            elif rollout is None and reply.is_bare and any(g.reasoning for g in unchanged):
                known = {generation.exchange_id for generation in unchanged}
                rivals = await self._load(
                    _RIVALS_SECONDS, self._rivals, call, conversation, reply, known
                )
                stored |= rivals or {}
            found = {key: stored.pop(key, []) + cached for key, cached in found.items()}
            yield _choose(conversation, reply, found, rollout is not None) or missing

    def last_in_memory(
        self, call: OutgoingCall, conversation: ConversationKeys
    ) -> KeptGeneration | None:
        """Return the generation that the request most likely follows. It may be a rival."""
        keys = (key for reply in conversation.replies for key in reply.keys)
        found = (self.cache.find(key, call.trajectory, call.run) for key in keys)
        return next((generations[-1] for generations in found if generations), None)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _load(self, seconds: float, load: Callable[..., ByKey], *inputs: Any) -> ByKey | None:
        try:
            async with asyncio.timeout(seconds):
                return await asyncio.wrap_future(self._threads.submit(load, *inputs))
        except Exception as error:
            logger.warning("The store could not be asked for a history: %r", error)
            return None

    def _newest(self, call: OutgoingCall, conversation: ConversationKeys, position: int) -> ByKey:
        """Load the generations of the newest stored reply, from this one back."""
        database, replies = self._cluster.database, conversation.replies[position:]
        keys, found = [key for reply in replies for key in reply.keys], {}
        if position == 0:
            # A bare reply may have a rival that is still journaled.
            if not replies[0].is_bare:
                found = find_exchanges(database, call, keys[:1])
            if not found:
                self._cluster.sync()
        return _generations(conversation, found or find_exchanges(database, call, keys))

    def _rivals(
        self,
        call: OutgoingCall,
        conversation: ConversationKeys,
        reply: ReturnedReply,
        known: set[str],
    ) -> ByKey:
        """Load those that were evicted or made elsewhere. One of them may be this rollout's."""
        if len(self._cluster.live_replicas()) > 1:
            self._cluster.sync()
        found = find_exchanges(self._cluster.database, call, reply.keys, known)
        return _generations(conversation, found)


def find_exchanges(
    database: Database, call: OutgoingCall, keys: Sequence[int], known: Container[str] = ()
) -> dict[int, list[Exchange]]:
    """Return the first key that is stored with its newest exchanges, oldest first, or nothing.

    Those whose ids are `known` are left out.
    """
    allowed = sa.select(offered_keys.c.key).join(exchanges).where(exchanges.c.caller == call.caller)
    with database.reading() as connection:
        if (rollout := call.trajectory) is not None:
            if (own := for_call(namesakes(connection, rollout), call.run)) is None:
                return {}
            allowed = allowed.where(exchanges.c.trajectory_id == own.id)
        for batch in batches(keys):
            stored = set(
                connection.scalars(allowed.where(offered_keys.c.key.in_(batch)).distinct())
            )
            for key in filter(stored.__contains__, batch):
                query = allowed.with_only_columns(exchanges.c.id).where(offered_keys.c.key == key)
                query = query.order_by(exchanges.c.ended_at.desc())
                newest = connection.scalars(query.limit(1 if rollout else _MAX_RIVALS)).all()
                wanted = [name for name in newest[::-1] if name not in known]
                return {key: [e for name in wanted if (e := get_exchange(connection, name))]}
    return {}


def _generations(conversation: ConversationKeys, found: dict[int, list[Exchange]]) -> ByKey:
    return {
        key: [
            kept
            for exchange in found[key]
            for kept in generations_of(exchange, exchange.chat_request, conversation, reply.context)
            if key in kept.keys
        ]
        for reply in conversation.replies
        for key in reply.keys
        if key in found
    }


def _choose(
    conversation: ConversationKeys, reply: ReturnedReply, found: ByKey, same_rollout: bool
) -> FoundReply | Miss | None:
    """Take the newest generation of the best key, unless it may be another rollout's."""
    for key in reply.keys:
        if candidates := [g for g in found[key] if conversation.keeps(g.earlier_reasoning)]:
            *rivals, newest = candidates
            if not (same_rollout or all(map(newest.has_ids_of, rivals))):
                return Miss.AMBIGUOUS
            return FoundReply(reply.message, newest, is_unchanged=key == reply.keys[0])
    return None
