"""What the relay hands to the store for each call."""

from dataclasses import dataclass, field

from tokentape.model.exchange import Exchange
from tokentape.model.links import Links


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
