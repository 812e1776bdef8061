"""`--preserve-history`: sending an engine the ids that it sampled, in place of their rendering."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from tokentape.engines.base import Engine
from tokentape.model.exchange import Protocol
from tokentape.model.jsonio import JsonObject


@dataclass(frozen=True, slots=True)
class OutgoingCall:
    """What the proxy tells the `Preserver`, which answers with a `Prompt`."""

    protocol: Protocol
    request: JsonObject
    caller: str
    trajectory: str | None
    """None unless the call names it."""
    upstream_name: str
    engine: Engine
    base_model: str | None
    context_length: int | None
    send_trial: Callable[[JsonObject], Awaitable[tuple[int, JsonObject]]]
    """Sends a Chat request with the caller's key, unrecorded. It may raise ConnectionError."""
    run: str | None = None
