"""Finding out, before any agent's call depends on it, whether ids can be sent to an engine.

It must end a prompt as we would, or our ids would mislead the model, and it must take our ids.
"""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Any

from cachetools import FIFOCache

from tokentape.engines.base import REFUSED
from tokentape.engines.continuation import Miss
from tokentape.engines.reading import read_generations
from tokentape.engines.token_calls import trial_of
from tokentape.model import jsonio
from tokentape.model.exchange import Protocol
from tokentape.model.jsonio import JsonObject
from tokentape.preserve import OutgoingCall
from tokentape.preserve.notes import MissError
from tokentape.preserve.seams import SeamProcess, Seams, settings_of
from tokentape.protocols.choices import error_message

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 60
_PATIENCE_SECONDS = 120
_MAX_VERDICTS = 1024


class _InconclusiveError(MissError):
    """A trial call failed for a reason that may be the caller's own, such as a wrong key."""


@dataclass(slots=True)
class _Verdict:
    task: asyncio.Task[MissError | None]
    began: float
    meanwhile: MissError | None
    """The failure that stands while this probe runs, so that no call waits for it twice."""

    @property
    def failure(self) -> MissError | None:
        return self.task.result() if self.task.done() else self.meanwhile

    @property
    def is_stale(self) -> bool:
        if not self.task.done() or self.failure is None:
            return False
        is_old = time.monotonic() - self.began > _RETRY_SECONDS
        return is_old or isinstance(self.failure, _InconclusiveError)


class Probes:
    def __init__(self, seams: SeamProcess) -> None:
        self._seams = seams
        self._verdicts: FIFOCache[tuple[Any, ...], _Verdict] = FIFOCache(_MAX_VERDICTS)
        self._running: set[asyncio.Task[MissError | None]] = set()

    def start(self, call: OutgoingCall) -> _Verdict:
        """Probe, unless that was done for this engine, model and template settings."""
        settings = jsonio.dumps(settings_of(call.request))
        key = (call.upstream_name, call.engine.name, call.base_model, settings)
        earlier = self._verdicts.get(key)
        if earlier is None or earlier.is_stale:
            task = asyncio.create_task(self._judge(call))
            self._running.add(task)
            task.add_done_callback(self._running.discard)
            failure = earlier.failure if earlier else None
            meanwhile = None if isinstance(failure, _InconclusiveError) else failure
            self._verdicts[key] = _Verdict(task, time.monotonic(), meanwhile)
        return self._verdicts[key]

    async def require(self, call: OutgoingCall) -> None:
        verdict = self.start(call)
        if failure := verdict.failure or await asyncio.shield(verdict.task):
            raise MissError(failure.miss, failure.detail)

    def doubt(self, upstream_name: str) -> None:
        for key in [key for key in self._verdicts if key[0] == upstream_name]:
            del self._verdicts[key]

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    async def _judge(self, call: OutgoingCall) -> MissError | None:
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await self._probe(call)
        except MissError as error:
            failure = type(error)(error.miss, error.detail)
        except TimeoutError:
            failure = MissError(Miss.PROBE_FAILED, f"It gave no answer in {_PATIENCE_SECONDS} s.")
        except Exception as error:
            cause = str(error) if isinstance(error, ConnectionError) else repr(error)
            failure = _InconclusiveError(Miss.PROBE_FAILED, cause)
        else:
            return None
        logger.error(
            "History is NOT preserved for %r on %s (%s). %s Calls go out as they were sent.",
            *(call.request.get("model"), call.upstream_name, failure.miss, failure.detail),
        )
        return failure

    async def _probe(self, call: OutgoingCall) -> None:
        for messages, ending in await self._seams.run(Seams.trials, call):
            request = settings_of(call.request) | {"messages": messages}
            served = await _prompt_of(call, request)
            if served[len(served) - len(ending) :] != ending:
                raise MissError(
                    Miss.TEMPLATE_MISMATCH,
                    "The engine writes a turn with other ids than we do. Pass its --tokenizer, "
                    "--chat-template and --chat-template-kwargs.",
                )
        # No template gives these ids for these messages.
        ids = served + ending
        request |= call.engine.prompt_fields(request, ids) or {}
        if await _prompt_of(call, request) != ids:
            detail = "The engine, or a router, ignores prompt ids on Chat. Pass --token-route."
            raise MissError(Miss.ENGINE_UNSUPPORTED, detail)


async def _prompt_of(call: OutgoingCall, request: JsonObject) -> list[int]:
    """Have the engine sample one token, and return the prompt that it says it used."""
    request = request | trial_of(call.request)
    request |= call.engine.request_evidence(Protocol.CHAT, request).switches
    status, response = await call.send_trial(request)
    if status >= 400:
        said = error_message(response) or ""
        detail = f"A trial call got HTTP {status} {said[:300]!r}."
        if status in REFUSED:
            raise MissError(Miss.ENGINE_UNSUPPORTED, detail)
        raise _InconclusiveError(Miss.PROBE_FAILED, detail)
    for generation in read_generations(call.engine, Protocol.CHAT, request, response):
        if generation.prompt_token_ids is not None:
            return [int(token) for token in generation.prompt_token_ids]
    raise MissError(Miss.ENGINE_UNSUPPORTED, "The engine gives no prompt ids. Pass --token-route.")
