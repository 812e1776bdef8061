"""Giving each call a trajectory at once, from memory. Ingest corrects what memory cannot know."""

import logging
from collections import OrderedDict
from dataclasses import dataclass, field

from tokentape.model.capture import Links, choose_parent
from tokentape.model.exchange import Exchange, GroupedBy, Protocol, Status
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import new_id
from tokentape.proxy.admission.routes import Identity
from tokentape.proxy.grouping.keys import (
    ChatFingerprints,
    CompletionsFingerprints,
    Fingerprints,
    Stems,
)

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
    fingerprints: Fingerprints | None = None
    links: Links = field(default_factory=Links)


class Grouper:
    def __init__(self) -> None:
        self._replies: OrderedDict[int, list[_Reply]] = OrderedDict()
        self._stems = Stems()

    def place(
        self, identity: Identity, protocol: Protocol, request: JsonObject, client: object
    ) -> Placement:
        """Decide a call's trajectory. `client` names its connection, which breaks ties."""
        placement = Placement(
            identity.trajectory or new_id("traj"), identity.grouped_by or GroupedBy.NEW, client
        )
        try:
            placement.fingerprints = self._fingerprints(identity, protocol, request)
        except Exception:
            logger.exception("A request could not be matched with earlier replies.")
            return placement
        placement.links.seeks = placement.fingerprints.seeks

        def offering(key: int) -> list[_Reply]:
            replies = reversed(self._replies.get(key, ()))
            allowed = (r for r in replies if identity.trajectory in (None, r.trajectory_id))
            return sorted(allowed, key=lambda reply: reply.client != client)

        if match := choose_parent(placement.links.seeks, offering):
            # Claimed now, or equal rollouts in flight together would all take the same parent.
            match.parent.successors += match.firm
            placement.parent, placement.claims_parent = match.parent, match.firm
            # A reward sent to a stand-in's id could reach another rollout. A new id follows ours.
            if identity.trajectory is None and not match.is_stand_in:
                placement.trajectory_id, placement.tie = match.parent.trajectory_id, match.tie
                placement.grouped_by = GroupedBy.REPLY
        return placement

    def settle(self, placement: Placement, exchange: Exchange) -> None:
        """Remember a call's replies. A call that failed leaves its parent free for the retry."""
        is_complete = exchange.status is Status.COMPLETE
        if placement.parent and placement.claims_parent and not is_complete:
            placement.parent.successors -= 1
        if placement.fingerprints is None:
            return
        for generation in exchange.generations:
            # An agent may keep a reply that was cut short, if there was anything in it.
            if (
                is_complete
                or generation.message.get("content")
                or "tool_calls" in generation.message
            ):
                reply = _Reply(exchange.id, exchange.trajectory_id, placement.client)
                for key in placement.fingerprints.offers(generation):
                    placement.links.offers.append(key)
                    self._remember(key, reply)

    def _remember(self, key: int, reply: _Reply) -> None:
        self._replies[key] = [*self._replies.pop(key, ())[-_MAX_EQUAL_REPLIES:], reply]
        if len(self._replies) > _MAX_KEYS:
            self._replies.popitem(last=False)

    def _fingerprints(
        self, identity: Identity, protocol: Protocol, request: JsonObject
    ) -> Fingerprints:
        scope = ascii((identity.caller, identity.run, identity.group)).encode()
        if protocol is Protocol.COMPLETIONS:
            return CompletionsFingerprints(scope, request, self._stems, self._replies)
        return ChatFingerprints(scope, request)
