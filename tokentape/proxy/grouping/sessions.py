"""The conversation ids that coding agents send by themselves, and what they say of side calls."""

import re
from contextlib import suppress
from dataclasses import dataclass

from cachetools import LRUCache

from tokentape.model import jsonio
from tokentape.model.exchange import GroupedBy
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.model.names import check_name
from tokentape.proxy.admission.routes import Identity

_MAX_SUB_AGENTS = 100_000
_OLD_CLAUDE_USER_ID = re.compile(r"user_\w*_account_[\w-]*_session_([\w-]+)")
_ORDINARY_WORK = ("", "main", "subagent", "turn")


@dataclass(frozen=True, slots=True)
class _Session:
    id: object
    thread: str = ""
    purpose: object = ""


class _Headers:
    def __init__(self, headers: dict[bytes, bytes]) -> None:
        self._headers = headers

    def __call__(self, *names: bytes) -> str:
        return next(filter(None, map(self._headers.get, names)), b"").decode("latin-1")


class Clients:
    def __init__(self) -> None:
        self._roots: LRUCache[str, str] = LRUCache(_MAX_SUB_AGENTS)

    def recognize(
        self, identity: Identity, headers: dict[bytes, bytes], request: JsonObject
    ) -> Identity:
        """Add what a known client says. An id in a form that we do not know is simply not used."""
        header = _Headers(headers)
        session = _claude_code(header, request) or _codex(header) or self._opencode(header, request)
        if session is None:
            return identity
        purpose = session.purpose if isinstance(session.purpose, str) else ""
        identity = identity._replace(
            thread=session.thread or None, purpose=None if purpose in _ORDINARY_WORK else purpose
        )
        with suppress(ValueError):
            if isinstance(session.id, str):
                return identity.or_in(check_name("trajectory", session.id), GroupedBy.CLIENT)
        return identity

    def _opencode(self, header: _Headers, request: JsonObject) -> _Session | None:
        own = header(b"x-opencode-session-id")
        if not own and header(b"user-agent").startswith("opencode"):
            own = header(b"x-session-id", b"x-session-affinity")
        if not own:
            return None
        # A sub-agent has a session of its own, and names only its direct parent.
        parent = header(b"x-opencode-parent-session-id", b"x-parent-session-id")
        if not parent:
            return _Session(own, purpose=_opencode_purpose(request))
        root = self._roots[own] = self._roots.get(parent, parent)
        return _Session(root, own, _opencode_purpose(request))


def _claude_code(header: _Headers, request: JsonObject) -> _Session | None:
    session: object = header(b"x-claude-code-session-id")
    user_id = as_object(request.get("metadata")).get("user_id")
    if not session and isinstance(user_id, str):
        old = _OLD_CLAUDE_USER_ID.fullmatch(user_id)
        session = old[1] if old else (jsonio.load_object(user_id) or {}).get("session_id")
    if not session:
        return None
    purpose = header(b"x-claude-code-request-class")
    return _Session(session, header(b"x-claude-code-agent-id"), purpose)


def _codex(header: _Headers) -> _Session | None:
    session, metadata = header(b"session-id", b"session_id"), header(b"x-codex-turn-metadata")
    if not session or not (metadata or header(b"originator").startswith("codex")):
        return None
    thread = header(b"thread-id")
    purpose = (jsonio.load_object(metadata) or {}).get("request_kind")
    return _Session(session, "" if thread == session else thread, purpose)


def _opencode_purpose(request: JsonObject) -> str:
    """It marks neither side call, but each has a shape of its own and no tools."""
    if request.get("tools"):
        return ""
    messages = objects(request.get("messages") or request.get("input"))
    if any(message.get("role") == "assistant" for message in messages):
        return ""
    texts = [
        part.get("text")
        for message in messages
        if message.get("role") == "user"
        for part in objects(message.get("content")) or [{"text": message.get("content")}]
    ]
    if any(isinstance(text, str) and "<conversation>" in text for text in texts):
        return "compaction"
    # A task with an attachment has several texts too, but not this system prompt.
    is_title = len(texts) > 1 and "</examples>" in str(request.get("system") or messages[0])
    return "title" if is_title else ""
