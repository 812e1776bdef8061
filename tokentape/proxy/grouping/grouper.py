"""Giving each call a trajectory at once, from memory. Ingest corrects what memory cannot know."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from cachetools import LRUCache

from tokentape.model.capture import Links, choose_parent
from tokentape.model.exchange import Exchange, GroupedBy, Protocol, Status
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import new_id
from tokentape.proxy.admission.routes import Identity
from tokentape.proxy.grouping.keys import ChatKeys, CompletionsKeys, PrefixIndex
from tokentape.proxy.offloading import off_loop

logger = logging.getLogger(__name__)

_MAX_KEYS = 100_000
_MAX_EQUAL_REPLIES = 1024


@dataclass(slots=True)
class _Reply:
    exchange_id: str
    trajectory_id: str
    client: object
    successors: int = 0

    @property
    def has_successor(self) -> bool:
        return self.successors > 0


@dataclass(slots=True)
class Placement:
    trajectory_id: str
    grouped_by: GroupedBy
    client: object
    tie: bool = False
    parent: _Reply | None = None
    claims_parent: bool = False
    keys: ChatKeys | CompletionsKeys | None = None
    links: Links = field(default_factory=Links)


@contextmanager
def sparing_the_call(consequence: str) -> Iterator[None]:
    """Log a fault in work that only ties calls together, and go on without it."""
    try:
        yield
    except Exception:
        logger.exception(consequence)


class Grouper:
    """A fault in here leaves a call ungrouped, and never fails it or keeps it from the journal."""

    def __init__(self) -> None:
        self._replies: LRUCache[int, list[_Reply]] = LRUCache(_MAX_KEYS)
        self._prefixes = PrefixIndex()

    async def place(
        self,
        identity: Identity,
        protocol: Protocol,
        request: Callable[[], JsonObject],
        client: object,
        size: int = 0,
    ) -> Placement:
        """Decide a call's trajectory. `client` names its connection, which breaks ties."""
        placement = Placement(
            identity.trajectory or new_id("traj"), identity.grouped_by or GroupedBy.NEW, client
        )
        with sparing_the_call("A request could not be matched with earlier replies."):
            scope = ascii((identity.caller, identity.run, identity.group)).encode()
            placement.keys = (
                CompletionsKeys(scope, request(), self._prefixes, self._replies)
                if protocol is Protocol.COMPLETIONS
                else await off_loop(size, lambda: ChatKeys(scope, request()))
            )
            placement.links.lookups = placement.keys.lookups
            self._match(placement, identity)
        return placement

    def _match(self, placement: Placement, identity: Identity) -> None:
        def replies_with(key: int) -> list[_Reply]:
            replies = reversed(self._replies.get(key, ()))
            allowed = (r for r in replies if identity.trajectory in (None, r.trajectory_id))
            return sorted(allowed, key=lambda reply: reply.client != placement.client)

        if match := choose_parent(placement.links.lookups, replies_with):
            # Claimed now, or equal rollouts in flight together would all take the same parent.
            match.parent.successors += match.firm
            placement.parent, placement.claims_parent = match.parent, match.firm
            # A provisional parent may be another rollout's, which must not get this one's reward.
            # So the call keeps its own id, which leads to wherever the store puts the call.
            if identity.trajectory is None and not match.is_provisional:
                placement.trajectory_id, placement.tie = match.parent.trajectory_id, match.tie
                placement.grouped_by = GroupedBy.REPLY

    def settle(self, placement: Placement, exchange: Exchange) -> None:
        """Remember a call's replies. A call that failed leaves its parent free for the retry."""
        is_complete = exchange.status is Status.COMPLETE
        if placement.parent and placement.claims_parent and not is_complete:
            placement.parent.successors -= 1
        for generation in exchange.generations:
            # An agent may keep a reply that was cut short, if there was anything in it.
            has_content = generation.message.get("content") or "tool_calls" in generation.message
            if placement.keys is None or not (is_complete or has_content):
                continue
            with sparing_the_call("Later requests cannot be matched with this reply."):
                keys = placement.keys.reply_keys(generation)
                placement.links.reply_keys += keys
                reply = _Reply(exchange.id, exchange.trajectory_id, placement.client)
                for key in keys:
                    self._replies[key] = [*self._replies.get(key, ())[-_MAX_EQUAL_REPLIES:], reply]
