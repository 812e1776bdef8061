"""The keys by which a request is recognized as holding an earlier reply."""

import hashlib
import re
from collections.abc import Container
from itertools import islice
from typing import Any

import numpy as np
from cachetools import LRUCache

from tokentape.model.capture import Lookup
from tokentape.model.exchange import Generation
from tokentape.model.jsonio import JsonObject, as_object, objects, text_bytes
from tokentape.model.messages import (
    Strictness,
    calls_of,
    looks_random,
    message_key,
    reasoning_of,
    text_of,
)
from tokentape.protocols.completions import prompts_of

_MAX_REPLIES = _MAX_CALLS = 4
_MAX_STOPS = _MAX_QUOTES = 16
_QUOTED_ID = re.compile(r"id\W{1,6}(?=[A-Za-z_-]{0,64}+\d)([\w-]{9,128})")


class ChatKeys:
    """A reply is known by its conversation and content, or else by a tool-call id alone."""

    def __init__(self, scope: bytes, request: JsonObject) -> None:
        self._scope = scope
        self._said, self._thought = hashlib.sha256(scope), hashlib.sha256()
        self.lookups: list[Lookup] = []
        messages = objects(request.get("messages"))
        replies = [n for n, message in enumerate(messages) if message.get("role") == "assistant"]
        recent = replies[-_MAX_REPLIES:]
        for position, message in enumerate(messages):
            if position in recent:
                lookups = self._lookups(message, request)
                if position != recent[-1]:
                    lookups = [Lookup(s.key, False, True) for s in lookups if not s.is_provisional]
                self.lookups[:0] = lookups
            self._append(message)

    def reply_keys(self, generation: Generation) -> list[int]:
        keys = [lookup.key for lookup in self._keys(generation.message)]
        # An agent may quote any of several calls. The key of a single call is there already.
        ids = [str(call.get("id")) for call in calls_of(generation.message)[:_MAX_QUOTES]]
        return keys + [self._id_key(one) for one in ids if len(ids) > 1 and looks_random(one)]

    def _id_key(self, call_id: str) -> int:
        return _key(self._said.digest(), "ids", [call_id])

    def _lookups(self, sent: JsonObject, request: JsonObject) -> list[Lookup]:
        """Return the keys of the reply that the agent may have made this message of."""
        if calls_of(sent):
            return self._keys(sent)
        text, has_tools = text_of(sent), bool(request.get("tools"))
        # An agent that drops tool calls leaves this of any reply, whichever rollout it was in.
        if has_tools and not (text.strip() or reasoning_of(sent)):
            return []
        lookups = self._keys(sent)
        # Only in the conversation that made the calls, since another can quote them as an example.
        quotes = islice(_QUOTED_ID.finditer(text), _MAX_QUOTES)
        lookups += [Lookup(self._id_key(q[1]), False, True) for q in quotes if looks_random(q[1])]
        # With tools, the suffix may stand for calls, and the text alone be another rollout's.
        if not has_tools and (reply := _before_stop(text, request.get("stop"))):
            lookups += [Lookup(k.key, False, False) for k in self._keys(sent | {"content": reply})]
        return lookups

    def _append(self, message: JsonObject) -> None:
        text = text_of(message)
        self._said.update(text_bytes(f"{message.get('role')} {len(text)} {text}"))
        if len(message) == 2 and "role" in message and "content" in message:
            return
        for call in calls_of(message):
            arguments = as_object(call.get("function")).get("arguments")
            self._said.update(text_bytes(f"{call.get('id')} {arguments}"))
        self._thought.update(text_bytes(reasoning_of(message)))

    def _keys(self, reply: JsonObject) -> list[Lookup]:
        """Return the keys of a reply that comes next in this conversation, strongest first."""
        said = self._said.digest()
        whole = message_key(reply | {"role": "assistant"}, Strictness.RESPELLED)
        answer = message_key(reply | {"role": "assistant"}, Strictness.ANSWER).text
        calls = list(whole.calls)
        ids = [call_id for call_id, _ in calls if call_id]
        thought = (self._thought.digest(), whole.reasoning, whole.text)
        in_context = [_key(said, "whole", thought, calls)]
        if ids:
            in_context += [_key(said, "calls", answer, calls), _key(said, "ids", ids)]
        provisional = []
        if answer or not ids:
            key = _key(said, "text", answer, [signature for _, signature in calls])
            if any(map(looks_random, ids)):
                provisional.append(Lookup(key, conclusive=False, must_be_unique=False))
            else:
                in_context.append(key)
        lookups = [Lookup(key, conclusive=True, must_be_unique=False) for key in in_context]
        for call_id, signature in calls[:_MAX_CALLS]:
            if looks_random(call_id):
                lookups.append(Lookup(_key(self._scope, call_id), True, must_be_unique=True))
            elif call_id:
                # Some servers number their calls, and such an id alone would join strangers.
                lookups.append(Lookup(_key(self._scope, call_id, signature), False, True))
        return lookups + provisional


class PrefixIndex:
    """Remembers how long earlier prompts with their completions were.

    A raw prompt has no message boundaries, so this says where in it to look for one. Lengths are
    filed under a digest of the whole blocks before them.
    """

    BLOCK = 256

    def __init__(self) -> None:
        self._lengths: LRUCache[bytes, set[int]] = LRUCache(100_000)

    def add(self, scope: bytes, prefix: bytes) -> int:
        whole = len(prefix) - len(prefix) % self.BLOCK
        digest = hashlib.sha256(scope + prefix[:whole])
        self._lengths.setdefault(digest.digest(), set()).add(len(prefix) - whole)
        return _key(digest.digest(), prefix[whole:])

    def keys_in(self, scope: bytes, prompt: bytes) -> list[int]:
        """Return the keys of the prefixes of `prompt` that may be known, longest first."""
        digest = hashlib.sha256(scope)
        keys = []
        for start in range(0, len(prompt) + 1, self.BLOCK):
            block, before = prompt[start : start + self.BLOCK], digest.digest()
            lengths = sorted(self._lengths.get(before, ()))
            keys += [_key(before, block[:length]) for length in lengths if length <= len(block)]
            digest.update(block)
        return keys[::-1]


class CompletionsKeys:
    def __init__(
        self, scope: bytes, request: JsonObject, prefixes: PrefixIndex, known: Container[int]
    ) -> None:
        self._scope, self._prefixes = scope, prefixes
        self._prompts = prompts_of(request)
        keys = [key for key in prefixes.keys_in(scope, _as_bytes(self._prompts[0])) if key in known]
        self.lookups = [Lookup(key, conclusive=True, must_be_unique=False) for key in keys[:1]]

    def reply_keys(self, generation: Generation) -> list[int]:
        prompt = self._prompts[generation.prompt_index]
        reply = text_of(generation.message) if isinstance(prompt, str) else generation.token_ids
        if reply is None or not len(reply):
            return []
        return [self._prefixes.add(self._scope, _as_bytes(prompt) + _as_bytes(reply))]


def _before_stop(text: str, stop: object) -> str:
    """Return what precedes the first stop sequence, or nothing if there is none.

    No reply holds a stop sequence, so the agent added the rest. Any other cut would be a guess,
    and would mistake a rollout for one whose reply is a prefix of its own.
    """
    stops = stop[:_MAX_STOPS] if isinstance(stop, list) else [stop]
    starts = (text.find(one) for one in stops if one and isinstance(one, str))
    return text[: min((start for start in starts if start >= 0), default=0)].strip()


def _as_bytes(prompt: Any) -> bytes:
    if isinstance(prompt, str):
        return text_bytes(prompt)
    try:
        return np.asarray(prompt, np.int32).tobytes()
    except (TypeError, ValueError, OverflowError):
        return b""


def _key(context: bytes, *parts: object) -> int:
    digest = hashlib.sha256(context + ascii(parts).encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)
