"""Whether what a file says of a trajectory is what the store has under the same id."""

import json
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tokentape.engines.base import Engine
from tokentape.engines.samples import Sample, samples_of
from tokentape.formats.dump import Chat
from tokentape.formats.openai_chat import Settings
from tokentape.formats.trl_chat import with_plain_roles
from tokentape.model import jsonio
from tokentape.model.exchange import ARRAY_TYPES, Exchange, Generation
from tokentape.model.jsonio import JsonObject, objects
from tokentape.model.messages import (
    SYSTEM_ROLES,
    flattened,
    reasoning_key,
    said_key,
)


def is_same_call(one: Exchange, other: Exchange) -> bool:
    """Grouping and labels are the store's to change, so only what was said counts."""
    return (
        len(one.generations) == len(other.generations)
        and all(map(_is_same_generation, one.generations, other.generations))
        and _said(one) == _said(other)
    )


def holds(stored: Mapping[str, Exchange], chat: Chat, *, is_text: bool) -> bool:
    """Whether a conversation is stored. Made-up calls also show which replies it trains."""
    end = max(chat.replies)
    for exchange in stored.values():
        for sample in samples_of(exchange):
            if _ends(sample, chat, end, is_text=is_text) and (
                not is_text or _trains(stored, exchange, chat)
            ):
                return True
    return False


def _ends(sample: Sample, chat: Chat, end: int, *, is_text: bool) -> bool:
    last = chat.messages[end]
    if not _is_alike(sample.reply, last, is_text=is_text):
        return False
    if reasoning_key(last) and not reasoning_key(sample.reply):
        return False
    _, tools, arguments = Settings.of(sample)
    given, reply = Engine.preprocessing.arguments(chat.request), chat.replies[end]
    asked, said = (_merged(m)[0] for m in (objects(sample.messages), chat.messages[:end]))
    return (
        len(asked) == len(said)
        and all(map(partial(_is_alike, is_text=is_text), asked, said))
        # `openai` does not write them, so a line without any says nothing of them.
        and given in ({}, arguments, Engine.preprocessing.arguments(sample.chat_request))
        and json.loads(tools) == objects(chat.request.get("tools"))
        and (reply.token_ids is None or _are_equal(reply.token_ids, sample.generation.token_ids))
    )


def _trains(stored: Mapping[str, Exchange], last: Exchange, chat: Chat) -> bool:
    places, call = set(), stored.get(last.id)
    while call:
        places.add(len(call.chat_request["messages"]))
        call = stored.get(call.parent_id or "")
    model = chat.replies[max(chat.replies)].model or chat.request.get("model", last.model)
    is_continued = any(call.parent_id == last.id for call in stored.values())
    _, ours = _merged(Sample(last, last.generations[0]).conversation, places)
    _, theirs = _merged(chat.messages[: max(chat.replies) + 1], chat.replies)
    return ours == theirs and model == last.model and not is_continued


def _merged(
    messages: list[JsonObject], places: Iterable[int] = ()
) -> tuple[list[JsonObject], set[int]]:
    """`trl-chat` merges system and developer messages, which moves the replies."""
    plain = [
        flattened(m) if m.get("role") in SYSTEM_ROLES else {"role": None} | m for m in messages
    ]
    merged, moved = with_plain_roles(plain, dict.fromkeys(places))
    return merged, set(moved)


def _is_alike(one: JsonObject, other: JsonObject, *, is_text: bool) -> bool:
    """Formats spell a text differently, and an agent may send a reply back without reasoning."""
    thoughts = {reasoning_key(one), reasoning_key(other)}
    agree = len(thoughts if is_text else thoughts - {""}) <= 1
    return agree and said_key(one) == said_key(other)


def _is_same_generation(one: Generation, other: Generation) -> bool:
    return all(_are_equal(getattr(one, name), getattr(other, name)) for name in ARRAY_TYPES)


def _are_equal(one: Any, other: Any) -> bool:
    if one is None or other is None:
        return one is other
    return np.array_equal(one, other, equal_nan=True)


def _said(exchange: Exchange) -> Any:
    replies = [(g.message, g.finish_reason) for g in exchange.generations]
    # Through strict JSON, since a NaN equals nothing.
    return jsonio.loads(jsonio.dumps_strict([exchange.request, exchange.response, replies]))
