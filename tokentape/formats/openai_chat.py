"""OpenAI's chat JSONL. It is made from messages alone, so it needs neither ids nor a tokenizer."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from tokentape.engines.native_responses import turns_before
from tokentape.formats.options import LeftOut, Wanted
from tokentape.formats.selection import (
    GenerationKey,
    TrajectoryData,
    is_other_model,
    unwanted_purpose,
)
from tokentape.model import jsonio
from tokentape.model.exchange import Exchange, Generation, Protocol
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.model.messages import answer_of, call_signature, calls_of, text_of
from tokentape.tokenization.histories import tree
from tokentape.tokenization.histories.purposes import REPLACED_RETRY


@dataclass(slots=True, eq=False)
class _Turn:
    exchange: Exchange
    generation: Generation
    purpose: str | None
    position: int
    """Where its reply stands among the messages."""
    parent: "_Turn | None"
    is_continued: bool = False


def reply_of(generation: Generation) -> JsonObject:
    return _plain_reply(generation.message)


def plain_messages(request: JsonObject) -> list[JsonObject]:
    """Return a request's messages, with earlier replies spelled as `reply_of` spells them."""
    return [_plain_reply(m) if _is_reply(m) else m for m in objects(request.get("messages"))]


def _plain_reply(message: JsonObject) -> JsonObject:
    filled = {key: value for key, value in message.items() if value not in (None, [])}
    return {"role": "assistant", "content": None} | filled


def chat_rows(
    source: TrajectoryData, wanted: Wanted, left_out: Counter[LeftOut]
) -> Iterator[JsonObject]:
    """Yield each conversation that nothing continues. Its replies have weight 1 in one row only."""
    turns = _turns(source)
    if not turns:
        left_out[LeftOut.NO_RECORDS] += 1
    taken: set[_Turn] = set()
    for last in turns:
        if last.is_continued:
            continue
        reason = _why_not(last, wanted)
        if reason is LeftOut.SIDE_CALL and (parent := last.parent) and parent not in taken:
            # A request for a summary ends many an ordinary conversation.
            left_out[reason] += 1
            last, reason = parent, _why_not(parent, wanted)
        if reason:
            left_out[reason] += 1
            continue
        trained = set()
        turn: _Turn | None = last
        while turn and turn not in taken:
            taken.add(turn)
            if not unwanted_purpose(turn.purpose, wanted):
                trained.add(turn.position)
            turn = turn.parent
        request = last.exchange.chat_request
        messages = [
            message | {"weight": int(n in trained)} if _is_reply(message) else message
            for n, message in enumerate(_messages(last.exchange, last.generation))
        ]
        tools = {"tools": request["tools"]} if request.get("tools") else {}
        yield {"model": last.exchange.model, "messages": messages} | tools


def _turns(source: TrajectoryData) -> list[_Turn]:
    replaced: set[GenerationKey] = {
        (last.exchange_id, last.index)
        for record in source.records
        if record.purpose == REPLACED_RETRY
        for last in record.generations[-1:]
    }
    turns = []
    by_conversation: dict[bytes, _Turn] = {}
    for exchange, generation in tree.generations_in_order(source.exchanges.values()):
        if exchange.protocol is Protocol.COMPLETIONS:
            continue
        digest = hashlib.blake2b(jsonio.dumps([exchange.model, exchange.chat_request.get("tools")]))
        parent = None
        *prompt, reply = _messages(exchange, generation)
        for message in prompt:
            digest.update(_meaning(message))
            parent = by_conversation.get(digest.digest(), parent)
        digest.update(_meaning(reply))
        if parent:
            parent.is_continued = True
        purpose = (
            REPLACED_RETRY if (exchange.id, generation.index) in replaced else exchange.purpose
        )
        turns.append(_Turn(exchange, generation, purpose, len(prompt), parent))
        by_conversation[digest.digest()] = turns[-1]
    return turns


def _messages(exchange: Exchange, generation: Generation) -> list[JsonObject]:
    asked = plain_messages(exchange.chat_request)
    return [*asked, *turns_before(exchange, generation), reply_of(generation)]


def _is_reply(message: JsonObject) -> bool:
    return message.get("role") == "assistant"


def _meaning(message: JsonObject) -> bytes:
    """What stays the same however an agent spells a message when it sends it back."""
    text = answer_of(message).strip() if _is_reply(message) else text_of(message)
    return jsonio.dumps([message.get("role"), text, list(map(call_signature, calls_of(message)))])


def _why_not(turn: _Turn, wanted: Wanted) -> LeftOut | None:
    if is_other_model(turn.exchange.model, wanted):
        return LeftOut.OTHER_MODEL
    if reason := unwanted_purpose(turn.purpose, wanted):
        return reason
    if not tree.Sample(turn.exchange, turn.generation).has_chat_form:
        return LeftOut.NO_CHAT_FORM
    if wanted.max_tokens is None:
        return None
    length = _length(turn)
    if length is None:
        return LeftOut.LENGTH_UNKNOWN
    return LeftOut.TOO_LONG if length > wanted.max_tokens else None


def _length(turn: _Turn) -> int | None:
    prompt, output = turn.generation.prompt_token_ids, turn.generation.token_ids
    if prompt is not None and output is not None:
        return len(prompt) + len(output)
    total = as_object(as_object(turn.exchange.response).get("usage")).get("total_tokens")
    return total if isinstance(total, int) else None
