"""Deciding what each call's prompt is, and noting on its exchange what came of that."""

import asyncio
import logging
from dataclasses import dataclass, field, replace

import numpy as np

from tokentape.engines.continuation import Miss, media_obstacle, takes_ids
from tokentape.engines.images import added_in, unexpanded, without_pixels
from tokentape.model import jsonio
from tokentape.model.arrays import starts_with
from tokentape.model.exchange import PRESERVE_NOTE, Exchange, Protocol, TokenIds
from tokentape.model.images import media_of
from tokentape.model.jsonio import JsonObject
from tokentape.preserve import OutgoingCall
from tokentape.preserve.finder import Finder, generations_of
from tokentape.preserve.keys import ConversationKeys
from tokentape.preserve.notes import MissError, served_prompts
from tokentape.preserve.probes import Probes
from tokentape.preserve.seams import SeamProcess, Seams
from tokentape.protocols.choices import output_limit_of
from tokentape.tokenization.templates.catalog import Tokenizers
from tokentape.tokenization.templates.patches import preserves

logger = logging.getLogger(__name__)

# A reply for which no length is given gets at least this part of the context.
_REPLIES_PER_CONTEXT = 16


@dataclass(frozen=True, slots=True)
class Prompt:
    call: OutgoingCall
    conversation: ConversationKeys | None
    """None if the call's replies are not to be kept."""
    note: JsonObject = field(default_factory=dict)
    ids: TokenIds | None = None
    fields: JsonObject = field(default_factory=dict)
    """They carry the ids up. They are stored only if the evidence does not hold the same ids."""
    kept: TokenIds | None = None
    """What the served prompt must begin with. Unlike `ids`, it has earlier images expanded."""

    def as_sent(self, miss: Miss, detail: str) -> "Prompt":
        explained = {"detail": detail} if detail else {}
        return Prompt(
            self.call, self.conversation, {"outcome": "as_sent", "reason": miss} | explained
        )


class Preserver:
    def __init__(
        self, finder: Finder, seams: SeamProcess, defaults: Tokenizers, *, restores_calls: bool
    ) -> None:
        """`defaults` has the template and its arguments that the engines were started with."""
        self._finder = finder
        self._seams = seams
        self._defaults = defaults
        self._restores_calls = restores_calls
        self._probes = Probes(seams)

    async def prepare(self, call: OutgoingCall) -> Prompt:
        """Find the call's prompt ids, if that can be done. This never fails a call."""
        conversation = None
        try:
            if media_of(call.request.get("messages")):  # Megabytes are hashed.
                conversation = await asyncio.to_thread(self._keys_of, call)
                call = replace(call, request=without_pixels(call.request))
            else:
                conversation = self._keys_of(call)
            # The tokenizer loads while the model writes its first reply.
            self._probes.start(call)
            return await self._continue(call, conversation)
        except MissError as error:
            return Prompt(call, conversation).as_sent(error.miss, error.detail)
        except Exception as error:
            logger.exception("A history could not be preserved.")
            return Prompt(call, conversation).as_sent(Miss.FAULT, repr(error))

    def settle(self, prompt: Prompt, exchange: Exchange) -> list[int]:
        """Write the note and keep the replies. Return their keys, to be journaled with them."""
        note, keys = prompt.note, []
        try:
            if self._were_ids_ignored(prompt, exchange):
                note = {"outcome": "ignored", "reason": Miss.IDS_IGNORED}
            if conversation := prompt.conversation:
                call = prompt.call
                after = self._finder.last_in_memory(call, conversation)
                for kept in generations_of(
                    exchange, call.request, conversation, conversation.context
                ):
                    kept.run = call.run
                    self._finder.cache.add(kept, after)
                    after = kept
                    keys += kept.keys
        except Exception:
            logger.exception("A reply could not be kept for the next turn.")
        options = {"restore_tool_calls": True} if self._restores_calls else {}
        exchange.notes[PRESERVE_NOTE] = note | options
        return keys

    async def close(self) -> None:
        await self._probes.close()
        self._finder.close()

    def _keys_of(self, call: OutgoingCall) -> ConversationKeys:
        request, preprocessing = call.request, call.engine.preprocessing
        if not call.engine.gives_evidence:
            raise MissError(Miss.ENGINE_UNSUPPORTED, "The upstream is neither vLLM nor SGLang.")
        if call.protocol is not Protocol.CHAT or not takes_ids(call.engine, request):
            raise MissError(Miss.UNSUPPORTED_REQUEST)
        arguments = preprocessing.arguments_over(self._defaults.chat_template_kwargs, request)
        if not preserves(arguments):
            raise MissError(Miss.HISTORY_REMOVED)
        if obstacle := media_obstacle(call.engine, request):
            raise MissError(Miss.MEDIA, obstacle)
        if not call.engine.by_tokens and media_of(request["messages"]):
            raise MissError(Miss.MEDIA, "Chat takes no ids beside images. Pass --token-route.")
        template = request.get("chat_template") or self._defaults.chat_template
        scope = [call.caller, request.get("model"), call.base_model, template]
        scope += [sorted(arguments.items()), preprocessing.tools(request)]
        return ConversationKeys(jsonio.dumps(scope), request, restores_calls=self._restores_calls)

    async def _continue(self, call: OutgoingCall, conversation: ConversationKeys) -> Prompt:
        """Go on from the newest reply that allows it. The note tells why the last one did not."""
        miss = None
        async for found in self._finder.replies(call, conversation):
            if isinstance(found, Miss):
                miss = miss or found
                continue
            message, earlier, is_unchanged = found
            if miss and earlier.is_dead_end:
                continue
            if earlier.added is None:
                raise MissError(Miss.MEDIA, "The engine has changed the ids around an image.")
            await self._probes.require(call)
            rest = None
            if is_unchanged and earlier.is_finished:
                rest = await self._seams.run(Seams.after_reply, call, message, earlier.output)
            if rest is None:
                miss = miss or (Miss.UNFINISHED_TURN if is_unchanged else Miss.REPLY_EDITED)
                if earlier.reasoning:
                    rest = await self._seams.run(
                        Seams.after_reasoning, call, message, earlier.output, earlier.reasoning
                    )
            earlier.is_dead_end = is_unchanged and rest is None
            if rest is not None:
                served = np.concatenate([earlier.prompt, earlier.output[: rest.kept], rest.ids])
                _check_room(call, served, len(earlier.output))
                ids = unexpanded(served, earlier.added)
                if media_of(call.request["messages"]):
                    await self._seams.run(Seams.check_placeholders, call, ids)
                kept = served[: len(earlier.prompt) + rest.kept]
                note = {
                    "outcome": "partial" if miss else "preserved",
                    "reason": miss,
                    "exchange_id": earlier.exchange_id,
                    "kept_tokens": len(kept),
                }
                fields = call.engine.prompt_fields(call.request, ids) or {}
                return Prompt(call, conversation, note, ids, fields, kept)
        raise MissError(miss or Miss.FIRST_TURN)

    def _were_ids_ignored(self, prompt: Prompt, exchange: Exchange) -> bool:
        sent, kept, served = prompt.ids, prompt.kept, served_prompts(exchange)
        if sent is None or kept is None:
            return False
        added = added_in(exchange)
        if served and all(
            starts_with(ids, kept) and np.array_equal(unexpanded(ids, added), sent)
            for ids in served
        ):
            return False
        exchange.overrides |= prompt.fields  # No evidence says what was sent.
        if not served:
            return False
        self._probes.doubt(prompt.call.upstream_name)
        logger.error(
            "History was NOT preserved: %s served other prompt ids than it was sent (exchange %s). "
            "What it served is recorded. Is a router dropping fields, or the engine truncating?",
            *(prompt.call.upstream_name, exchange.id),
        )
        return True


def _check_room(call: OutgoingCall, ids: TokenIds, last_reply: int) -> None:
    """An engine may shorten the reply to fit, where the prompt as sent would have left room."""
    limit = call.context_length
    wanted = output_limit_of(call.request)
    if not limit:
        return
    if not isinstance(wanted, int):
        wanted = max(last_reply, limit // _REPLIES_PER_CONTEXT)
    if len(ids) + wanted > limit:
        detail = f"{len(ids)} prompt tokens leave too little of the context's {limit}."
        raise MissError(Miss.CONTEXT_FULL, detail)
