"""From an engine's reply to the exchange, and to what the agent still gets.

This touches nothing that other calls share, so it can run in another thread or process.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tokentape.engines.exchanges import Outcome, read_exchange
from tokentape.model import jsonio
from tokentape.model.exchange import Exchange
from tokentape.model.jsonio import Document, JsonObject
from tokentape.protocols.replies import first_choice
from tokentape.proxy.asgi import redact, redacted
from tokentape.proxy.attempt import Attempt
from tokentape.proxy.grouping.grouper import Placement

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Progress:
    """What the relay learns while it passes the reply on. Only the relay writes it."""

    started_at: int
    own_seconds: float = 0.0
    """The time spent here before the request went up and after its reply came down."""
    first_byte_at: int | None = None
    streamed: bool = False


class Received(NamedTuple):
    """What came of a call, not yet parsed."""

    outcome: Callable[[], Outcome]
    size: int = 0
    ending: Callable[[Outcome], bytes] | None = None
    """Of a stream: gives its last events."""


class Conclusion(NamedTuple):
    exchange: Exchange | None
    fault: str
    """Why there is no exchange."""
    rest: bytes
    """The whole body, or a stream's last events."""
    is_reply: bool
    """Whether the engine has answered, and the agent is still there."""
    failure: str | None
    """Why the reply is not to be taken for a whole one."""


def conclude(
    attempt: Attempt, placement: Placement, progress: Progress, received: Received
) -> Conclusion:
    outcome = received.outcome()
    exchange, fault = None, ""
    try:
        exchange, rest = exchange_of(attempt, placement, progress, outcome)
    except Exception as error:
        logger.exception("A reply could not be read.")
        rest, fault = _plain_answer(attempt, outcome), repr(error)
    failure = outcome.failure
    if attempt.translation and outcome.succeeded:
        failure = attempt.translation.failure(outcome.response or {}, failure)
    if received.ending:
        rest = received.ending(outcome)
    return Conclusion(
        exchange, fault, rest, outcome.succeeded and not outcome.disconnected, failure
    )


def exchange_of(
    attempt: Attempt, placement: Placement, progress: Progress, outcome: Outcome
) -> tuple[Exchange, bytes]:
    """Return the exchange, and the body that the agent gets if the reply is not streamed."""
    call = attempt.call
    exchange = read_exchange(
        attempt.wire.protocol,
        call.body,
        attempt.request | attempt.evidence.switches,
        outcome,
        attempt.engine,
        attempt.extras,
        trajectory_id=placement.trajectory_id,
        started_at=progress.started_at,
        first_byte_at=progress.first_byte_at,
        streamed=progress.streamed,
        grouped_by=placement.grouped_by,
        grouping_tie=placement.tie,
        parent_id=placement.parent.exchange_id if placement.parent else None,
        thread=call.identity.thread,
        purpose=call.identity.purpose,
        translated=attempt.translation is not None,
        overrides=attempt.pins | attempt.evidence.switches,
        base_model=attempt.base_model,
    )
    exchange.protocol = call.wire.protocol
    if call.translation and (attempt.translation or not call.translation.has_stand_ins):
        exchange.chat_body = Document.of(call.translation.chat_request)
    if attempt.translation and exchange.generations:
        # An engine may misreport its end. The agent is told the end that is stored.
        choice = first_choice(outcome.response or {})
        choice["finish_reason"] = exchange.generations[0].finish_reason
    response = attempt.answer(outcome)
    is_untouched = response is outcome.response and outcome.raw
    body = outcome.raw if response is None or is_untouched else jsonio.dumps(response)
    if attempt.translation and response:
        exchange.response_id = response.get("id")
        exchange.notes |= attempt.translation.notes
    exchange.response_body = Document(_to_store(response, body, exchange, call.secret))
    if exchange.error:
        exchange.error = redacted(exchange.error, call.secret)
    return exchange, body


def _to_store(response: JsonObject | None, body: bytes, exchange: Exchange, secret: bytes) -> bytes:
    if response and any(g.routed_experts is not None for g in exchange.generations):
        # They cover the whole conversation, and the generations hold them in linear space.
        choices = [c | {"routed_experts": None} for c in jsonio.objects(response.get("choices"))]
        return jsonio.dumps(response | {"choices": choices}) if choices else body
    return redact(body, secret) if exchange.error else body


def _plain_answer(attempt: Attempt, outcome: Outcome) -> bytes:
    """A fault in capture must not cost the agent its reply."""
    try:
        answer = attempt.answer(outcome)
    except Exception:
        answer = None
    return outcome.raw if answer is None else jsonio.dumps(answer)
