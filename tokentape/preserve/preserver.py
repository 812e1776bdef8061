"""Deciding what each call's prompt is, and noting on its exchange what came of that."""

import logging
from dataclasses import dataclass

import numpy as np

from tokentape.engines.continuation import takes_ids
from tokentape.model import jsonio
from tokentape.model.exchange import PRESERVE_NOTE, Exchange, Protocol, TokenIds
from tokentape.model.jsonio import JsonObject
from tokentape.preserve.cache import draws_of
from tokentape.preserve.finder import Finder, Match
from tokentape.preserve.keys import Transcript
from tokentape.preserve.notes import Miss, MissError, served_prompts
from tokentape.preserve.probes import Probes
from tokentape.preserve.seam_process import Rendering
from tokentape.preserve.seams import Continuation, Seams
from tokentape.proxy.call import Call, Preserved
from tokentape.proxy.upstreams.upstream import Upstream
from tokentape.tokenization.templates.patches import preserves

logger = logging.getLogger(__name__)

# A reply for which no length is given gets at least this part of the context.
_REPLIES_PER_CONTEXT = 16


@dataclass(frozen=True, slots=True)
class Policy:
    template: str | None
    arguments: JsonObject
    """The template and the default arguments that the engines were started with."""
    restores_calls: bool


class Preserver:
    def __init__(self, policy: Policy, finder: Finder, rendering: Rendering) -> None:
        self._policy = policy
        self._finder = finder
        self._rendering = rendering
        self._probes = Probes(rendering)

    async def prepare(self, upstream: Upstream, call: Call) -> None:
        """Give the call its prompt ids, if that can be done. This never fails a call."""
        call.preserved = preserved = Preserved(upstream.name)
        try:
            preserved.transcript = transcript = self._transcribe(call)
            # The tokenizer loads while the model writes its first reply.
            self._probes.start(upstream, call)
            await self._continue(upstream, call, transcript, preserved)
        except MissError as error:
            send_as_is(call, error.miss, error.detail)
        except Exception as error:
            logger.exception("A history could not be preserved.")
            send_as_is(call, Miss.FAULT, repr(error))

    def settle(self, call: Call, exchange: Exchange) -> None:
        """Check what the engine served, and file the replies. This comes before the journal."""
        preserved = call.preserved
        if preserved is None or preserved.transcript is None:
            return
        try:
            self._compare(preserved, exchange)
            transcript = preserved.transcript
            for draw in draws_of(exchange, call.upstream_request, transcript, transcript.context):
                self._finder.cache.add(draw)
                call.placement.links.offers += draw.keys
        except Exception:
            logger.exception("A reply could not be kept for the next turn.")

    async def close(self) -> None:
        await self._probes.close()
        self._rendering.close()
        self._finder.close()

    def _transcribe(self, call: Call) -> Transcript:
        request, policy = call.upstream_request, self._policy
        if not call.engine.gives_evidence:
            raise MissError(Miss.ENGINE_UNSUPPORTED, "The upstream is neither vLLM nor SGLang.")
        if call.upstream_wire.protocol is not Protocol.CHAT or not takes_ids(call.engine, request):
            raise MissError(Miss.UNSUPPORTED_REQUEST)
        preprocessing = call.engine.preprocessing
        arguments = policy.arguments | preprocessing.arguments(request)
        if not preserves(arguments):
            raise MissError(Miss.HISTORY_REMOVED)
        template = request.get("chat_template") or policy.template
        scope = [call.identity.caller, request.get("model"), call.base_model, template]
        scope += [sorted(arguments.items()), preprocessing.tools(request)]
        return Transcript(jsonio.dumps(scope), request, restores_calls=policy.restores_calls)

    async def _continue(
        self, upstream: Upstream, call: Call, transcript: Transcript, preserved: Preserved
    ) -> None:
        """Go on from the newest reply that allows it. The note tells why the last one did not."""
        miss = None
        async for match in self._finder.matches(transcript, call.identity):
            if isinstance(match, Miss):
                miss = miss or match
                continue
            await self._probes.require(upstream, call)
            found = await self._after_reply(call, match)
            if found is None:
                miss = miss or (Miss.UNFINISHED_TURN if match.is_unchanged else Miss.REPLY_EDITED)
                found = await self._after_reasoning(call, match)
            if found is not None:
                draw = match.draw
                ids = np.concatenate([draw.prompt, draw.output[: found.kept], found.ids])
                _check_room(upstream, call.upstream_request, ids, len(draw.output))
                preserved.ids = ids
                preserved.fields = call.engine.prompt_fields(call.upstream_request, ids) or {}
                call.notes[PRESERVE_NOTE] = {
                    "outcome": "partial" if miss else "preserved",
                    "reason": miss,
                    "exchange_id": draw.exchange_id,
                    "kept_tokens": len(draw.prompt) + found.kept,
                }
                return
        raise MissError(miss or Miss.FIRST_TURN)

    async def _after_reply(self, call: Call, match: Match) -> Continuation | None:
        if not (match.is_unchanged and match.draw.is_finished):
            return None
        return await self._rendering.run(Seams.after_reply, call, match.message, match.draw.output)

    async def _after_reasoning(self, call: Call, match: Match) -> Continuation | None:
        draw = match.draw
        return await self._rendering.run(
            Seams.after_reasoning, call, match.message, draw.output, draw.reasoning
        )

    def _compare(self, preserved: Preserved, exchange: Exchange) -> None:
        sent, served = preserved.ids, served_prompts(exchange)
        if sent is None or (served and all(np.array_equal(ids, sent) for ids in served)):
            return
        exchange.overrides |= preserved.fields  # No evidence says what was sent.
        if not served:
            return
        exchange.notes[PRESERVE_NOTE] = {"outcome": "ignored", "reason": Miss.IDS_IGNORED}
        self._probes.doubt(preserved.upstream)
        logger.error(
            "History was NOT preserved: %s served other prompt ids than it was sent (exchange %s). "
            "What it served is recorded. Is a router dropping fields, or the engine truncating?",
            *(preserved.upstream, exchange.id),
        )


def send_as_is(call: Call, miss: Miss, detail: str = "") -> None:
    if call.preserved:
        call.preserved.ids, call.preserved.fields = None, {}
    explained = {"detail": detail} if detail else {}
    call.notes[PRESERVE_NOTE] = {"outcome": "as_sent", "reason": miss} | explained


def _check_room(upstream: Upstream, request: JsonObject, ids: TokenIds, last_reply: int) -> None:
    """An engine may shorten the reply to fit, where the prompt as sent would have left room."""
    limit = upstream.context_length(request.get("model"))
    wanted = request.get("max_completion_tokens") or request.get("max_tokens")
    if not limit:
        return
    if not isinstance(wanted, int):
        wanted = max(last_reply, limit // _REPLIES_PER_CONTEXT)
    if len(ids) + wanted > limit:
        detail = f"{len(ids)} prompt tokens leave too little of the context's {limit}."
        raise MissError(Miss.CONTEXT_FULL, detail)
