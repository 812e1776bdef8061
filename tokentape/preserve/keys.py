"""The keys under which a reply is filed, and by which a later request finds it again.

A key covers the conversation up to a reply, less what agents change without meaning to: reasoning
that they drop, the spelling of arguments, and whitespace around an answer. Nothing is rendered.
"""

import hashlib
from typing import Any, NamedTuple

import numpy as np

from tokentape.engines.sampling import IMAGE_SETTINGS
from tokentape.model import jsonio
from tokentape.model.images import media_of
from tokentape.model.jsonio import JsonObject, fields_set, objects, text_bytes
from tokentape.model.messages import Strictness, calls_of, message_key, reasoning_in

REPLIES_SEARCHED = 8
"""All that follows the reply that is continued has to be rendered, on every turn anew."""

_DIGEST_BYTES = 8


class ReturnedReply(NamedTuple):
    """An assistant message of a request."""

    message: int
    context: bytes
    """A digest of the conversation before it."""
    keys: list[int]
    """The first finds it unchanged. A second finds its reasoning, whatever became of the answer."""

    @property
    def is_bare(self) -> bool:
        """Whether it has neither reasoning nor a call id to tell its generation from another."""
        return len(self.keys) == 1


class ConversationKeys:
    def __init__(self, scope: bytes, request: JsonObject, *, restores_calls: bool) -> None:
        """The request's messages must hold only text and images."""
        self._restores_calls = restores_calls
        self._reasoning = reasoning_digests(request)
        self.replies: list[ReturnedReply] = []
        """The last few, newest first."""
        later = len(self._reasoning) // _DIGEST_BYTES
        chain = hashlib.sha256(ascii((scope, restores_calls)).encode())
        settings = fields_set(request, *IMAGE_SETTINGS)
        for position, message in enumerate(objects(request.get("messages"))):
            if message.get("role") == "assistant":
                answer, later = self._answer(message), later - 1
                if later < REPLIES_SEARCHED:
                    context, digest = chain.digest(), _reasoning_digest(message)
                    keys = [
                        _key(context, digest, answer),
                        *_reasoning_keys(context, digest, message),
                    ]
                    self.replies.append(ReturnedReply(position, context, keys[:2]))
                chain.update(answer)
            else:
                names = [message.get(name) for name in ("role", "name", "tool_call_id")]
                chain.update(jsonio.dumps([names, _texts(message)]))
                for image in media_of([message], settings):
                    chain.update(jsonio.dumps(image.settings))
                    chain.update(hashlib.sha256(text_bytes(str(image.url))).digest())
        self.replies.reverse()
        self.context = chain.digest()

    def reply_keys(self, context: bytes, reply: JsonObject) -> list[int]:
        """Return the keys of a reply that was sampled after `context`."""
        answer, digest = self._answer(reply), _reasoning_digest(reply)
        returned_as = {digest, _reasoning_digest({"content": reply.get("content")}), b""}
        whole = [_key(context, kept, answer) for kept in returned_as]
        return whole + (_reasoning_keys(context, digest, reply) if digest else [])

    def keeps(self, earlier: bytes) -> bool:
        """Whether the reasoning that an earlier request held is unchanged here, or dropped."""
        shared = min(len(self._reasoning), len(earlier))
        ours, its = (np.frombuffer(each[:shared], np.uint64) for each in (self._reasoning, earlier))
        return bool(np.all((ours == 0) | (ours == its)))

    def _answer(self, reply: JsonObject) -> bytes:
        key = message_key(reply | {"role": "assistant"}, Strictness.ANSWER)
        calls = [
            [call.get("id"), "" if self._restores_calls and call_id else signature]
            for call, (call_id, signature) in zip(calls_of(reply), key.calls, strict=True)
        ]
        return jsonio.dumps([key.text, calls])


def reasoning_digests(request: JsonObject) -> bytes:
    """Return the digests of the assistant messages' reasoning, with zeros where there is none."""
    replies = (m for m in objects(request.get("messages")) if m.get("role") == "assistant")
    return b"".join(_reasoning_digest(reply) or bytes(_DIGEST_BYTES) for reply in replies)


def _reasoning_digest(reply: JsonObject) -> bytes:
    reasoning = reasoning_in(reply)
    return hashlib.sha256(text_bytes(reasoning)).digest()[:_DIGEST_BYTES] if reasoning else b""


def _reasoning_keys(context: bytes, digest: bytes, reply: JsonObject) -> list[int]:
    ids = [call["id"] for call in calls_of(reply) if call.get("id")]
    proofs = (digest, ids and jsonio.dumps(ids))
    return [_key(context, b"reasoning", proof) for proof in proofs if proof]


def _texts(message: JsonObject) -> list[Any]:
    content = message.get("content")
    if not isinstance(content, list):
        return [content or ""]
    return [part.get("text") for part in content] or [""]


def _key(context: bytes, kind: bytes, proof: bytes) -> int:
    digest = hashlib.sha256(b"%b%d %b%b" % (context, len(kind), kind, proof)).digest()
    return int.from_bytes(digest[:8], "little", signed=True)
