"""What the relay hands to the store: an exchange, and the keys that tie it to an earlier reply.

The relay matches keys in memory, and ingest matches them again in SQL, where every replica's calls
meet. Both choose by `choose_parent`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from tokentape.model.exchange import Exchange


@dataclass(frozen=True, slots=True)
class Seek:
    key: int
    conclusive: bool
    """Whether it identifies the request's last reply, and not just some related one."""
    must_be_unique: bool
    """Whether it proves too little to choose among several replies that offer it."""

    @property
    def is_stand_in(self) -> bool:
        """Whether it finds the last reply but for its tool-call ids.

        Either the agent rewrote them, or that is another rollout's and the true one is yet to come.
        """
        return not (self.conclusive or self.must_be_unique)


@dataclass(slots=True)
class Links:
    seeks: list[Seek] = field(default_factory=list)
    """The strongest proof first."""
    offers: list[int] = field(default_factory=list)


class Candidate(Protocol):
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
    is_stand_in: bool
    still_sought: Sequence[Seek]
    """The keys by which a better parent may yet turn up."""


def choose_parent(seeks: Sequence[Seek], offering: Callable[[int], Sequence[C]]) -> Match[C] | None:
    """Find the reply that a request continues. `offering` lists a key's replies, best first."""
    for rank, seek in enumerate(seeks):
        candidates = offering(seek.key)
        tie = len({candidate.trajectory_id for candidate in candidates}) > 1
        if not candidates or (tie and seek.must_be_unique):
            continue
        parent = next((c for c in candidates if not c.has_successor), candidates[0])
        firm = (seek.conclusive or seek.is_stand_in) and not parent.has_successor
        stronger = seeks[:rank] if seek.is_stand_in else []
        return Match(parent, tie, firm, seek.is_stand_in, stronger if firm else seeks)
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
