"""Handing each finished call to the store."""

import logging
import time
from typing import Protocol

from tokentape.engines.exchanges import Outcome
from tokentape.model import jsonio
from tokentape.model.capture import Capture
from tokentape.model.exchange import Exchange, Status
from tokentape.model.names import new_id
from tokentape.preserve.preserver import Preserver
from tokentape.proxy.admission.previous import Responses
from tokentape.proxy.asgi import RefusalError
from tokentape.proxy.call import Call
from tokentape.proxy.grouping.grouper import Grouper
from tokentape.proxy.steering import Steering

logger = logging.getLogger(__name__)


class Sink(Protocol):
    """Where captured calls go. Nothing here may raise or wait."""

    @property
    def journal_error(self) -> str | None: ...

    def record(self, capture: Capture) -> bool: ...

    def record_gap(self, trajectory_id: str, cause: str) -> None: ...

    def observe_latency(self, seconds: float) -> None: ...


class Capturing:
    def __init__(
        self,
        sink: Sink,
        steering: Steering,
        responses: Responses,
        *,
        logprobs_mode: str,
        required: bool,
        preserver: Preserver | None = None,
    ) -> None:
        self.grouper = Grouper()
        self.responses = responses
        self._sink = sink
        self._steering = steering
        self._logprobs_mode = logprobs_mode
        self._required = required
        self._preserver = preserver
        self._origin = new_id("proxy")
        self._problems_told: set[str] = set()

    def check_ready(self) -> None:
        if self._required and (error := self._sink.journal_error):
            raise _not_captured(error)

    def record(self, call: Call, outcome: Outcome) -> bytes:
        """Journal a call, and return the body for an agent that does not stream."""
        call.is_recorded = True
        began = time.perf_counter()
        try:
            exchange, body = call.finish(outcome)
            is_journaled = self._journal(call, exchange)
        except Exception as error:
            logger.exception("A reply could not be read.")
            self._sink.record_gap(call.placement.trajectory_id, repr(error))
            body, is_journaled = _plain_answer(call, outcome), False
        self._sink.observe_latency(call.own_seconds + time.perf_counter() - began)
        if self._required and not is_journaled and outcome.succeeded and not outcome.disconnected:
            raise _not_captured(self._sink.journal_error or "the reply could not be read")
        return body

    def _journal(self, call: Call, exchange: Exchange) -> bool:
        identity = call.identity
        exchange.logprobs_mode = self._logprobs_mode
        for generation in exchange.generations:
            self._steering.stamp(generation, call.weight_version)
        self.grouper.settle(call.placement, exchange)
        if self._preserver:
            self._preserver.settle(call, exchange)
        self.responses.remember(exchange, identity.caller)
        if call.engine.gives_evidence and exchange.status is Status.COMPLETE:
            if call.refused:
                self._note_refusal(call, exchange, *call.refused)
            self._tell_of_problem(exchange)
        links = call.placement.links
        return self._sink.record(
            Capture(exchange, identity.run, identity.group, links, self._origin, identity.caller)
        )

    def _note_refusal(self, call: Call, exchange: Exchange, note: str, reason: str) -> None:
        exchange.notes[note] = True
        if note not in self._problems_told:
            self._problems_told.add(note)
            logger.warning(
                "%s served a call only once we asked for less (%s, exchange %s). It had said: %r",
                *(exchange.engine, note, exchange.id),
                call.redacted(reason)[:500],
            )

    def _tell_of_problem(self, exchange: Exchange) -> None:
        problem = exchange.evidence_problem
        if problem and problem not in self._problems_told:
            self._problems_told.add(problem)
            logger.warning(
                "%s gave incomplete evidence for %r: %s (exchange %s). Such calls are stored but "
                "%s. /api/v1/stats counts them. To find the cause, run: tokentape doctor",
                *(exchange.engine, exchange.model, problem, exchange.id),
                "are fit for SFT only" if problem.spares_ids else "cannot be trained on",
            )


def _plain_answer(call: Call, outcome: Outcome) -> bytes:
    """A fault in capture must not cost the agent its reply."""
    try:
        answer = call.answer(outcome)
    except Exception:
        answer = None
    return outcome.raw if answer is None else jsonio.dumps(answer)


def _not_captured(cause: str) -> RefusalError:
    message = f"This server runs with --require-capture and cannot capture calls now: {cause}"
    return RefusalError(503, "capture_unavailable", message)
