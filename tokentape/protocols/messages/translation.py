"""A Chat reply as a Messages response, and its chunks as Messages events.

One block is open at a time. Clients run a tool as soon as its block is closed, so a call stays
open until its arguments are whole, and a failed reply ends in an error with nothing closed.
"""

from tokentape.model import jsonio
from tokentape.model.exchange import NATURAL_FINISHES
from tokentape.model.jsonio import JsonObject, as_object
from tokentape.model.names import new_id
from tokentape.protocols import sse
from tokentape.protocols.messages.request import convert
from tokentape.protocols.messages.rewriting import rewritten
from tokentape.protocols.replies import (
    FILTER_FINISH,
    LIMIT_FINISHES,
    Kind,
    Part,
    Reply,
    Usage,
    error_status,
    failure_of,
    first_choice,
    prompt_length,
    stop_string,
)
from tokentape.protocols.stand_ins import StandIns, search_refusal

_DELTA = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":'
_DELTAS = {
    Kind.REASONING: b'{"type":"thinking_delta","thinking":%b}}\n\n',
    Kind.TEXT: b'{"type":"text_delta","text":%b}}\n\n',
    Kind.CALL: b'{"type":"input_json_delta","partial_json":%b}}\n\n',
}
_STOP_REASONS = {
    **dict.fromkeys(NATURAL_FINISHES, "end_turn"),
    **dict.fromkeys(LIMIT_FINISHES, "max_tokens"),
    FILTER_FINISH: "refusal",
}


class MessagesTranslation:
    def __init__(self, request: JsonObject) -> None:
        stand_ins = StandIns()
        self.chat_request, notes = stand_ins.converted(request, convert, rewritten)
        self.notes, self.has_stand_ins = notes | stand_ins.notes, bool(stand_ins.notes)
        choice = as_object(request.get("tool_choice")).get("type")
        hosted = notes.get("tools_left_out", ())
        self.refusal = search_refusal(hosted, "tools" in self.chat_request, choice)
        self._stop_sequences = request.get("stop_sequences") or ()
        # Claude Code merges replies that share an id, so the engine's is not trusted.
        self._id = new_id("msg")
        self._reply = Reply(continues_text=self.chat_request.get("separate_reasoning") is False)
        self._is_started = False
        self._open = -1
        self._pieces_sent = 0
        self._delta = b""
        """The open block's delta event, with a place for the text."""
        self._is_caught_up = False

    def events(self, chunk: JsonObject) -> bytes:
        if self._is_caught_up and (text := self._reply.extend(chunk)):
            self._pieces_sent += 1
            return self._delta % jsonio.dumps(text)
        start = self._start(chunk)
        return start + self._catch_up(is_over=False) if self._reply.add(chunk) else start

    def keep_alive(self) -> bytes:
        return self._start({}) + _event("ping")

    def failure(self, chat_response: JsonObject, error: str | None) -> str | None:
        return failure_of(chat_response, error)

    def last_events(self, chat_response: JsonObject, error: str | None) -> bytes:
        if failure := _failure(chat_response, error):
            return _event("error", error=failure)
        self._reply.end(chat_response, error)
        parts = self._reply.parts
        ending = self._ending(chat_response, parts)
        return b"".join(
            [
                self._start(chat_response),
                self._catch_up(is_over=True),
                self._close() if parts else b"",
                _event("message_delta", delta=ending, usage=_usage(chat_response)),
                _event("message_stop"),
            ]
        )

    def response(self, chat_response: JsonObject, error: str | None) -> JsonObject:
        self._reply.end(chat_response, error)
        parts = self._reply.parts
        message = self._message([whole_block(part) for part in parts], chat_response)
        if failure := _failure(chat_response, error):
            return message | {"error": failure}
        return message | self._ending(chat_response, parts)

    def _message(self, content: list[JsonObject], chat_response: JsonObject) -> JsonObject:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.chat_request.get("model") or chat_response.get("model") or "",
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(chat_response),
        }

    def _ending(self, chat_response: JsonObject, parts: list[Part]) -> JsonObject:
        reason = _STOP_REASONS[first_choice(chat_response)["finish_reason"]]
        matched = stop_string(chat_response)
        if reason == "end_turn" and any(p.kind is Kind.CALL and not p.is_cut for p in parts):
            reason = "tool_use"
        elif reason == "end_turn" and matched in self._stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": matched}
        return {"stop_reason": reason, "stop_sequence": None}

    def _start(self, chunk: JsonObject) -> bytes:
        if self._is_started:
            return b""
        self._is_started = True
        known = {"usage": {"prompt_tokens": prompt_length(chunk) or Usage.of(chunk).prompt}}
        return _event("message_start", message=self._message([], known))

    def _catch_up(self, *, is_over: bool) -> bytes:
        """Return the events for all that has arrived and can be sent in order."""
        parts = self._reply.parts
        events = self._new_text() if self._open >= 0 else b""
        while self._open + 1 < len(parts):
            if self._open >= 0:
                if not is_over and _is_unfinished(parts[self._open]):
                    break
                events += self._close()
            self._open += 1
            self._pieces_sent = 0
            self._delta = _DELTA % self._open + _DELTAS[parts[self._open].kind]
            block = opening_block(parts[self._open])
            events += _event("content_block_start", index=self._open, content_block=block)
            events += self._new_text()
        self._is_caught_up = self._open + 1 == len(parts) and self._pieces_sent > 0
        return events

    def _new_text(self) -> bytes:
        part = self._reply.parts[self._open]
        if not self._pieces_sent and _is_held_back(part):
            return b""
        text = "".join(part.pieces[self._pieces_sent :])
        self._pieces_sent = len(part.pieces)
        return self._delta % jsonio.dumps(text) if text else b""

    def _close(self) -> bytes:
        stop = _event("content_block_stop", index=self._open)
        part = self._reply.parts[self._open]
        if _is_held_back(part) and (wrapped := tool_input(part.text)):
            return self._delta % jsonio.dumps(jsonio.dumps(wrapped).decode()) + stop
        if part.kind is not Kind.REASONING:
            return stop
        signature = {"type": "signature_delta", "signature": SIGNATURE}
        return _event("content_block_delta", index=self._open, delta=signature) + stop


def _is_held_back(part: Part) -> bool:
    """Clients take a call's input for an object from its first character on."""
    if part.kind is not Kind.CALL:
        return False
    return not next(filter(None, map(str.lstrip, part.pieces)), "").startswith("{")


def _is_unfinished(part: Part) -> bool:
    return part.kind is Kind.CALL and jsonio.load_object(part.text) is None


def _failure(chat_response: JsonObject, error: str | None) -> JsonObject | None:
    if (message := failure_of(chat_response, error)) is None:
        return None
    return as_object(error_body(error_status(chat_response), "", message)["error"])


def _usage(chat_response: JsonObject) -> JsonObject:
    usage = Usage.of(chat_response)
    counts: JsonObject = {
        "input_tokens": usage.prompt - usage.cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached,
        "output_tokens": usage.output,
    }
    if usage.reasoning:
        counts["output_tokens_details"] = {"thinking_tokens": usage.reasoning}
    return counts


def _event(name: str, **fields: object) -> bytes:
    return sse.encode(jsonio.dumps({"type": name, **fields}), name.encode())


SIGNATURE = "tokentape"
"""It proves nothing, but some clients drop thinking that has no signature."""


def opening_block(part: Part) -> JsonObject:
    if part.kind is Kind.CALL:
        return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": {}}
    if part.kind is Kind.REASONING:
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def whole_block(part: Part) -> JsonObject:
    if part.kind is Kind.CALL:
        return opening_block(part) | {"input": tool_input(part.text)}
    if part.kind is Kind.REASONING:
        return {"type": "thinking", "thinking": part.text, "signature": SIGNATURE}
    return {"type": "text", "text": part.text}


def tool_input(arguments: str) -> JsonObject:
    """Return a call's input. It has to be an object, so anything else is kept inside one."""
    try:
        value = jsonio.loads_exact(arguments.strip() or "{}")
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"INVALID_JSON": arguments}


_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}


def error_body(status: int, _code: str, message: str) -> JsonObject:
    kind = _TYPES.get(status) or ("invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}}
