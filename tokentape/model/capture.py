"""What the relay hands to the store: an exchange, and the keys that tie it to an earlier reply.

The relay matches keys in memory, and ingest matches them again in SQL, where every replica's calls
meet. Both choose by `choose_parent`.
"""

import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from tokentape.model import clock
from tokentape.model.exchange import Exchange, GroupedBy, Protocol, Status
from tokentape.model.jsonio import Document
from tokentape.model.names import STAND_IN, new_id


@dataclass(frozen=True, slots=True)
class Lookup:
    """A key that a request asks for. The earlier reply that has it may be the request's parent."""

    key: int
    conclusive: bool
    """Whether it identifies the request's last reply, and not just some related one."""
    must_be_unique: bool
    """Whether it proves too little to choose among several replies that have it."""

    @property
    def is_provisional(self) -> bool:
        """Whether it finds the last reply but for its tool-call ids, or but for a suffix.

        Either the agent changed it, or that is another rollout's and the true one is yet to come.
        """
        return not (self.conclusive or self.must_be_unique)

    def decides(self, *, tie: bool) -> bool:
        """Whether replies under this key end the search. A tie is among trajectories."""
        return not (tie and self.must_be_unique)


@dataclass(slots=True)
class Links:
    lookups: list[Lookup] = field(default_factory=list)
    """The strongest proof first."""
    reply_keys: list[int] = field(default_factory=list)
    """The keys under which later requests find this call's replies."""


class Candidate(typing.Protocol):
    @property
    def has_successor(self) -> bool: ...

    @property
    def trajectory_id(self) -> str: ...


C = TypeVar("C", bound=Candidate)


@dataclass(frozen=True, slots=True)
class Match(Generic[C]):
    parent: C
    tie: bool
    firm: bool
    """Whether the request is the parent's first successor."""
    is_provisional: bool
    pending: Sequence[Lookup]
    """The keys by which a better parent may yet turn up."""


def choose_parent(
    lookups: Sequence[Lookup], replies_with: Callable[[int], Sequence[C]]
) -> Match[C] | None:
    """Find the reply that a request continues. A key's replies are listed best first."""
    for rank, lookup in enumerate(lookups):
        candidates = replies_with(lookup.key)
        tie = len({candidate.trajectory_id for candidate in candidates}) > 1
        if not candidates or not lookup.decides(tie=tie):
            continue
        parent = next((c for c in candidates if not c.has_successor), candidates[0])
        if tie and parent.has_successor and lookup.is_provisional:
            return None  # It would be a second branch of any one of these rollouts.
        firm = (lookup.conclusive or lookup.is_provisional) and not parent.has_successor
        stronger = lookups[:rank] if lookup.is_provisional else []
        return Match(parent, tie, firm, lookup.is_provisional, stronger if firm else lookups)
    return None


@dataclass(slots=True)
class Capture:
    exchange: Exchange
    run: str | None = None
    group: str | None = None
    links: Links = field(default_factory=Links)
    origin: str = ""
    """The process that served the call. Times are exactly comparable only within one origin."""
    caller: str = ""
    """A digest of the caller's credential, so that one caller cannot continue another's calls."""
    entry_number: int | None = field(default=None, compare=False)
    """Set once the call is in this process's journal. It is not stored."""


def lost_call(
    trajectory_id: str,
    started_at: int,
    protocol: Protocol = Protocol.CHAT,
    grouped_by: GroupedBy = GroupedBy.URL,
    parent_id: str | None = None,
) -> Exchange:
    """Return the little that is known of a call that was served but not captured."""
    return Exchange(
        id=new_id("ex"),
        trajectory_id=trajectory_id,
        protocol=protocol,
        model=None,
        status=Status.ERROR,
        http_status=None,
        started_at=started_at,
        ended_at=clock.now(),
        request_body=Document(b"{}"),
        response_body=Document(b"{}"),
        error="This call was served, but could not be captured.",
        grouped_by=grouped_by,
        parent_id=parent_id,
    )


def stand_in(lost: Capture) -> Capture:
    """It has an id of its own, so that the call itself can still be stored if it turns up."""
    return replace(lost, exchange=replace(lost.exchange, id=lost.exchange.id + STAND_IN))


def is_stand_in(exchange_id: str) -> bool:
    return exchange_id.endswith(STAND_IN)
