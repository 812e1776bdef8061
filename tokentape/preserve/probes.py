"""Finding out, before any agent's call depends on it, whether ids can be sent to an engine.

It must end a prompt as we would, or our ids would mislead the model, and it must take our ids.
"""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Any

from tokentape.engines.reading import read_generations
from tokentape.model import jsonio
from tokentape.model.exchange import Protocol
from tokentape.model.jsonio import JsonObject
from tokentape.preserve.notes import Miss, MissError
from tokentape.preserve.seam_process import Rendering
from tokentape.preserve.seams import Seams, settings_of
from tokentape.protocols.choices import error_message
from tokentape.proxy.admission.routes import KEY_HEADERS
from tokentape.proxy.asgi import RefusalError, redact
from tokentape.proxy.call import Call
from tokentape.proxy.upstreams.upstream import Upstream

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 60
_PATIENCE_SECONDS = 120
_MAX_VERDICTS = 1024
_REFUSED = (400, 422)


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
    def __init__(self, rendering: Rendering) -> None:
        self._rendering = rendering
        self._verdicts: dict[tuple[Any, ...], _Verdict] = {}
        self._running: set[asyncio.Task[MissError | None]] = set()

    def start(self, upstream: Upstream, call: Call) -> _Verdict:
        """Probe, unless that was done for this engine, model and template settings."""
        key = _key(upstream, call)
        earlier = self._verdicts.get(key)
        if earlier is None or earlier.is_stale:
            if len(self._verdicts) >= _MAX_VERDICTS:
                del self._verdicts[next(iter(self._verdicts))]
            task = asyncio.create_task(self._judge(upstream, call))
            self._running.add(task)
            task.add_done_callback(self._running.discard)
            failure = earlier.failure if earlier else None
            meanwhile = None if isinstance(failure, _InconclusiveError) else failure
            self._verdicts[key] = _Verdict(task, time.monotonic(), meanwhile)
        return self._verdicts[key]

    async def require(self, upstream: Upstream, call: Call) -> None:
        verdict = self.start(upstream, call)
        if failure := verdict.failure or await asyncio.shield(verdict.task):
            raise MissError(failure.miss, failure.detail)

    def doubt(self, upstream_name: str) -> None:
        self._verdicts = {k: v for k, v in self._verdicts.items() if k[0] != upstream_name}

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    async def _judge(self, upstream: Upstream, call: Call) -> MissError | None:
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await self._probe(upstream, call)
        except MissError as error:
            failure = type(error)(error.miss, error.detail)
        except TimeoutError:
            failure = MissError(Miss.PROBE_FAILED, f"It gave no answer in {_PATIENCE_SECONDS} s.")
        except Exception as error:
            cause = error.message if isinstance(error, RefusalError) else repr(error)
            failure = _InconclusiveError(Miss.PROBE_FAILED, cause)
        else:
            return None
        logger.error(
            "History is NOT preserved for %r on %s (%s). %s Calls go out as they were sent.",
            *(call.upstream_request.get("model"), upstream.name, failure.miss, failure.detail),
        )
        return failure

    async def _probe(self, upstream: Upstream, call: Call) -> None:
        for messages, ending in await self._rendering.run(Seams.trials, call):
            request = settings_of(call.upstream_request) | {"messages": messages}
            served = await _prompt_of(upstream, call, request)
            if served[len(served) - len(ending) :] != ending:
                raise MissError(
                    Miss.TEMPLATE_MISMATCH,
                    "The engine writes a turn with other ids than we do. Pass its --tokenizer, "
                    "--chat-template and --chat-template-kwargs.",
                )
        # No template gives these ids for these messages.
        ids = served + ending
        request |= upstream.engine.prompt_fields(request, ids) or {}
        if await _prompt_of(upstream, call, request) != ids:
            detail = "The engine, or a router before it, ignores the prompt ids in a Chat request."
            raise MissError(Miss.ENGINE_UNSUPPORTED, detail)


def _key(upstream: Upstream, call: Call) -> tuple[Any, ...]:
    settings = jsonio.dumps(settings_of(call.upstream_request))
    return upstream.name, upstream.engine.name, call.base_model, settings


async def _prompt_of(upstream: Upstream, call: Call, request: JsonObject) -> list[int]:
    """Have the engine sample one token, and return the prompt that it says it used."""
    request = request | {"max_tokens": 1}
    request |= upstream.engine.ask(Protocol.CHAT, request).switches
    headers = [header for header in call.headers if header[0] in KEY_HEADERS]
    headers.append((b"content-type", b"application/json"))
    body = jsonio.dumps(request)
    with await upstream.request("POST", "/v1/chat/completions", b"", headers, body) as reply:
        raw = await upstream.read(reply)
    if not reply.ok:
        said = error_message(jsonio.load_object(redact(raw, call.secret)) or {}) or ""
        detail = f"A trial call got HTTP {reply.status} {said[:300]!r}."
        if reply.status in _REFUSED:
            raise MissError(Miss.ENGINE_UNSUPPORTED, detail)
        raise _InconclusiveError(Miss.PROBE_FAILED, detail)
    response = jsonio.load_object(raw) or {}
    for generation in read_generations(upstream.engine, Protocol.CHAT, request, response):
        if generation.prompt_token_ids is not None:
            return [int(token) for token in generation.prompt_token_ids]
    raise MissError(Miss.ENGINE_UNSUPPORTED, "The engine reports no prompt ids.")
