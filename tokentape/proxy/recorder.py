"""Handing a finished call to the journal, and to all that remembers or counts it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Histogram

from tokentape.capture_store.ingest.recorder import Recorder
from tokentape.cluster.controls import Controls
from tokentape.engines.base import Extras
from tokentape.model.capture import Capture, lost_call
from tokentape.model.exchange import NO_IDS, PRESERVE_NOTE, RESUME_NOTE, Exchange, Status, effect_of
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import new_id
from tokentape.preserve.preserver import Preserver
from tokentape.proxy import offloading
from tokentape.proxy.admission.previous import Responses
from tokentape.proxy.asgi import RefusalError, redacted, refusal_in
from tokentape.proxy.attempt import Attempt
from tokentape.proxy.conclusion import Conclusion, Progress, Received, conclude
from tokentape.proxy.grouping.grouper import Grouper, Placement, sparing_the_call
from tokentape.proxy.offloading import ParsingProcess, off_loop

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_LATENCY_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1)


class CallRecorder:
    def __init__(
        self,
        recorder: Recorder,
        registry: CollectorRegistry | None,
        controls: Controls,
        responses: Responses,
        preserver: Preserver | None,
        parsing: ParsingProcess,
        *,
        logprobs_mode: str,
        required: bool,
    ) -> None:
        self.grouper = Grouper()
        self.responses = responses
        self._recorder = recorder
        self._controls = controls
        self._preserver = preserver
        self._parsing = parsing
        self._unfinished: set[asyncio.Task[Conclusion]] = set()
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
        self._aborts = counter(
            "resume_aborted_calls", "Aborted calls under --resume-aborted.", ["outcome"]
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

    async def record(
        self, attempt: Attempt, placement: Placement, progress: Progress, received: Received
    ) -> Conclusion:
        """Return once a call is in the journal. It gets there also if this is cancelled.

        Raise RefusalError if capture is required and has failed.
        """
        size = attempt.call.size + received.size
        work = self._record(attempt, placement, progress, received, size)
        if size < offloading.THREAD_BYTES:
            return await work  # It appends the call before it first waits.
        self._unfinished.add(task := asyncio.create_task(work))
        task.add_done_callback(self._unfinished.discard)
        return await _outlasting_one_interruption(partial(asyncio.shield, task))

    async def close(self) -> None:
        await asyncio.gather(*self._unfinished, return_exceptions=True)

    async def _record(
        self,
        attempt: Attempt,
        placement: Placement,
        progress: Progress,
        received: Received,
        size: int,
    ) -> Conclusion:
        began = time.perf_counter()
        if received.size < offloading.PROCESS_BYTES:
            ended = await off_loop(size, conclude, attempt, placement, progress, received)
        else:
            portable = (_portable(attempt), replace(placement, keys=None))
            ended = await self._parsing.run(conclude, *portable, progress, received)
        capture, fault = None, ended.fault
        try:
            capture = ended.exchange and self._settle(attempt, placement, ended.exchange)
        except Exception as error:
            logger.exception("A call could not be captured.")
            fault = repr(error)
        if capture:
            await off_loop(size, self._recorder.record, capture)
        else:
            capture = self._lost_call(attempt, placement, progress)
            self._recorder.record_gap(capture, fault)
        is_journaled = await _outlasting_one_interruption(partial(self._recorder.synced, capture))
        self._latency.observe(progress.own_seconds + time.perf_counter() - began)
        if not is_journaled:
            self._lost.inc()
            if self._required and ended.is_reply:
                raise _not_captured(self._recorder.journal_error or "the reply could not be read")
        return ended

    def _settle(self, attempt: Attempt, placement: Placement, exchange: Exchange) -> Capture:
        identity, links = attempt.call.identity, placement.links
        exchange.logprobs_mode = self._logprobs_mode
        self._stamp(attempt, exchange)
        if note := exchange.notes.get(RESUME_NOTE):
            self._note_resuming(exchange, note, attempt.call.secret)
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
        return Capture(exchange, identity.run, identity.group, links, self._origin, identity.caller)

    def _stamp(self, attempt: Attempt, exchange: Exchange) -> None:
        """A generation that went on after an abort has the versions of its parts already."""
        seams = exchange.notes.get(RESUME_NOTE, {}).get("seams", ())
        for generation, is_joined in zip_longest(exchange.generations, seams):
            if is_joined:
                continue
            count = None if generation.token_ids is None else len(generation.token_ids)
            spans = self._controls.versions(generation.weight_versions, attempt.updates, count)
            if not spans and attempt.engine.withholds_versions:
                spans = [{"version": None, "start": 0, "end": count}]
            generation.weight_versions = spans

    def _note_resuming(self, exchange: Exchange, note: JsonObject, secret: bytes) -> None:
        self._aborts.labels((reason := note["gave_up"]) or "resumed").inc()
        if reason:
            note["detail"] = redacted(note["detail"], secret)[:500]
            if self._is_news(reason):
                logger.warning(
                    "An aborted reply could not go on, and gives no record (%s, exchange %s). %s",
                    *(reason, exchange.id, note["detail"]),
                )

    def _lost_call(self, attempt: Attempt, placement: Placement, progress: Progress) -> Capture:
        call, parent = attempt.call, placement.parent
        where = call.wire.protocol, placement.grouped_by, parent.exchange_id if parent else None
        lost, who = lost_call(placement.trajectory_id, progress.started_at, *where), call.identity
        return Capture(lost, who.run, who.group, placement.links, self._origin, who.caller)

    def _count(self, exchange: Exchange) -> None:
        self._calls.labels(exchange.protocol, exchange.status).inc()
        if exchange.status is Status.COMPLETE and (problem := exchange.evidence_problem):
            self._problems.labels(problem).inc()
        if note := exchange.notes.get(PRESERVE_NOTE):
            self._preserving.labels(note["outcome"], note["reason"] or "").inc()

    def _note_refusal(self, exchange: Exchange, note: str, reason: str, secret: bytes) -> None:
        exchange.notes[note] = True
        if self._is_news(note):
            logger.warning(
                "%s served a call only once we asked for less (%s, exchange %s). It had said: %r",
                *(exchange.engine, note, exchange.id),
                redacted(reason, secret)[:500],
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
                if self._is_news(name):
                    logger.warning(
                        "%s was asked for %s, and gave none that fit (exchange %s). See "
                        '"More evidence" in docs/online-rl.md.',
                        *(exchange.engine, name, exchange.id),
                    )

    def _is_news(self, problem: str) -> bool:
        """The log tells of each kind of problem once."""
        is_news = problem not in self._problems_told
        self._problems_told.add(problem)
        return is_news

    def _tell_of_problem(self, exchange: Exchange, advice: str) -> None:
        problem = exchange.evidence_problem
        if problem and self._is_news(problem):
            logger.warning(
                "%s gave incomplete evidence for %r: %s (exchange %s). Such calls are stored but "
                "%s. /api/v1/stats counts them. %sTo find the cause, run: tokentape doctor",
                *(exchange.engine, exchange.model, problem, exchange.id),
                effect_of(problem),
                f"{advice} " if problem in NO_IDS else "",
            )


async def _outlasting_one_interruption(wait: Callable[[], Awaitable[_T]]) -> _T:
    """A reply that is being stored as complete is delivered, even as the server stops."""
    try:
        return await wait()
    except asyncio.CancelledError as cancellation:
        if not refusal_in(cancellation):
            raise
    return await wait()


def _portable(attempt: Attempt) -> Attempt:
    """Leave out what reading a reply does not need, and what cannot be copied to a process."""
    call = replace(attempt.call, untranslatable=None)
    return replace(attempt, call=call, preserved=None, withheld=None)


def _not_captured(cause: str) -> RefusalError:
    message = f"This server runs with --require-capture and cannot capture calls now: {cause}"
    return RefusalError(503, "capture_unavailable", message)
