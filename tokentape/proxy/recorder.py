"""Turning a finished call into an exchange, and handing that to the journal."""

import logging
import time
from dataclasses import dataclass
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram

from tokentape.capture_store.ingest.recorder import Recorder
from tokentape.cluster.controls import Controls
from tokentape.engines.base import Extras, version_names
from tokentape.engines.exchanges import Outcome, read_exchange
from tokentape.model import jsonio
from tokentape.model.capture import Capture
from tokentape.model.exchange import PRESERVE_NOTE, EvidenceProblem, Exchange, Status
from tokentape.model.jsonio import Document, JsonObject
from tokentape.model.names import new_id
from tokentape.preserve.preserver import Preserver
from tokentape.protocols.replies import first_choice
from tokentape.proxy.admission.previous import Responses
from tokentape.proxy.asgi import RefusalError, redact
from tokentape.proxy.attempt import Attempt
from tokentape.proxy.grouping.grouper import Grouper, Placement, sparing_the_call

logger = logging.getLogger(__name__)

_NO_IDS = (EvidenceProblem.TOKEN_IDS_MISSING, EvidenceProblem.PROMPT_IDS_MISSING)
_LATENCY_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1)


@dataclass(slots=True)
class Progress:
    """What the relay learns while it passes the reply on. Only the relay writes it."""

    started_at: int
    own_seconds: float = 0.0
    """The time spent here before the request went up and after its reply came down."""
    first_byte_at: int | None = None
    streamed: bool = False


class CallRecorder:
    def __init__(
        self,
        recorder: Recorder,
        registry: CollectorRegistry | None,
        controls: Controls,
        responses: Responses,
        preserver: Preserver | None,
        *,
        logprobs_mode: str,
        required: bool,
    ) -> None:
        self.grouper = Grouper()
        self.responses = responses
        self._recorder = recorder
        self._controls = controls
        self._preserver = preserver
        self._logprobs_mode = logprobs_mode
        self._required = required
        self._origin = new_id("proxy")
        self._problems_told: set[str] = set()
        counter = partial(Counter, namespace="tokentape", registry=registry)
        self._calls = counter("calls", "Model calls.", ["protocol", "status"])
        self._lost = counter("lost_calls", "Calls that were not captured.")
        self._problems = counter("evidence_problems", "Complete calls with one.", ["problem"])
        self._preserving = counter(
            "preserve_history_calls", "Calls under --preserve-history.", ["outcome", "reason"]
        )
        self._latency = Histogram(
            "tokentape_added_latency_seconds",
            "Time in the proxy before a request goes up and after its reply has come down.",
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )

    def check_ready(self) -> None:
        if self._required and (error := self._recorder.journal_error):
            raise _not_captured(error)

    def record(
        self, attempt: Attempt, placement: Placement, progress: Progress, outcome: Outcome
    ) -> bytes:
        """Journal a call, and return the body for an agent that does not stream.

        This never waits. It raises RefusalError if capture is required and has failed.
        """
        began = time.perf_counter()
        try:
            exchange, body = exchange_of(attempt, placement, progress, outcome)
            is_journaled = self._journal(attempt, placement, exchange)
        except Exception as error:
            logger.exception("A reply could not be read.")
            self._recorder.record_gap(
                placement.trajectory_id, attempt.call.identity.run, repr(error)
            )
            body, is_journaled = _plain_answer(attempt, outcome), False
        self._latency.observe(progress.own_seconds + time.perf_counter() - began)
        if not is_journaled:
            self._lost.inc()
            if self._required and outcome.succeeded and not outcome.disconnected:
                raise _not_captured(self._recorder.journal_error or "the reply could not be read")
        return body

    def _journal(self, attempt: Attempt, placement: Placement, exchange: Exchange) -> bool:
        identity, links = attempt.call.identity, placement.links
        exchange.logprobs_mode = self._logprobs_mode
        for generation in exchange.generations:
            if not any(version_names(generation.weight_versions)):
                self._controls.stamp(generation, attempt.weight_version)
        self.grouper.settle(placement, exchange)
        if self._preserver and attempt.preserved:
            links.reply_keys += self._preserver.settle(attempt.preserved, exchange)
        with sparing_the_call("A response could not be kept in memory."):
            self.responses.remember(exchange, identity.run, identity.caller)
        if attempt.engine.gives_evidence and exchange.status is Status.COMPLETE:
            if attempt.refused:
                self._note_refusal(exchange, *attempt.refused, attempt.call.secret)
            self._note_missing(exchange, attempt.extras)
            self._tell_of_problem(exchange, attempt.engine.advice_on_ids(attempt.wire.protocol))
        self._count(exchange)
        return self._recorder.record(
            Capture(exchange, identity.run, identity.group, links, self._origin, identity.caller)
        )

    def _count(self, exchange: Exchange) -> None:
        self._calls.labels(exchange.protocol, exchange.status).inc()
        if exchange.status is Status.COMPLETE and (problem := exchange.evidence_problem):
            self._problems.labels(problem).inc()
        if note := exchange.notes.get(PRESERVE_NOTE):
            self._preserving.labels(note["outcome"], note["reason"] or "").inc()

    def _note_refusal(self, exchange: Exchange, note: str, reason: str, secret: bytes) -> None:
        exchange.notes[note] = True
        if note not in self._problems_told:
            self._problems_told.add(note)
            logger.warning(
                "%s served a call only once we asked for less (%s, exchange %s). It had said: %r",
                *(exchange.engine, note, exchange.id),
                _redacted(reason, secret)[:500],
            )

    def _note_missing(self, exchange: Exchange, extras: Extras) -> None:
        """An engine or a router may pass over a switch without a word."""
        asked = {
            "routed_experts": extras.experts_per_token,
            "sampling_mask_ids": extras.sampling_masks,
        }
        for name in filter(asked.get, asked):
            if any(g.has_exact_ids and getattr(g, name) is None for g in exchange.generations):
                exchange.notes.setdefault("extras_missing", []).append(name)
                if name not in self._problems_told:
                    self._problems_told.add(name)
                    logger.warning(
                        "%s was asked for %s, and gave none that fit (exchange %s). See "
                        '"More evidence" in docs/online-rl.md.',
                        *(exchange.engine, name, exchange.id),
                    )

    def _tell_of_problem(self, exchange: Exchange, advice: str) -> None:
        problem = exchange.evidence_problem
        if problem and problem not in self._problems_told:
            self._problems_told.add(problem)
            logger.warning(
                "%s gave incomplete evidence for %r: %s (exchange %s). Such calls are stored but "
                "%s. /api/v1/stats counts them. %sTo find the cause, run: tokentape doctor",
                *(exchange.engine, exchange.model, problem, exchange.id),
                "are fit for SFT only" if problem.spares_ids else "cannot be trained on",
                f"{advice} " if problem in _NO_IDS else "",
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
        first_choice(outcome.response or {})["finish_reason"] = exchange.generations[
            0
        ].finish_reason
    response = attempt.answer(outcome)
    is_untouched = response is outcome.response and outcome.raw
    body = outcome.raw if response is None or is_untouched else jsonio.dumps(response)
    if attempt.translation and response:
        exchange.response_id = response.get("id")
        exchange.notes |= attempt.translation.notes
    exchange.response_body = Document(_to_store(response, body, exchange, call.secret))
    if exchange.error:
        exchange.error = _redacted(exchange.error, call.secret)
    return exchange, body


def _to_store(response: JsonObject | None, body: bytes, exchange: Exchange, secret: bytes) -> bytes:
    if response and any(g.routed_experts is not None for g in exchange.generations):
        # They cover the whole conversation, and the generations hold them in linear space.
        choices = [c | {"routed_experts": None} for c in jsonio.objects(response.get("choices"))]
        return jsonio.dumps(response | {"choices": choices}) if choices else body
    return redact(body, secret) if exchange.error else body


def _redacted(text: str, secret: bytes) -> str:
    return redact(jsonio.text_bytes(text), secret).decode(errors="replace")


def _plain_answer(attempt: Attempt, outcome: Outcome) -> bytes:
    """A fault in capture must not cost the agent its reply."""
    try:
        answer = attempt.answer(outcome)
    except Exception:
        answer = None
    return outcome.raw if answer is None else jsonio.dumps(answer)


def _not_captured(cause: str) -> RefusalError:
    message = f"This server runs with --require-capture and cannot capture calls now: {cause}"
    return RefusalError(503, "capture_unavailable", message)
