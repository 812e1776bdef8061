"""One Responses call, served from Chat.

An agent runs a tool as soon as its item is done. So from the first call on, items stay open until
the reply has ended, and those of a reply that failed are never done.
"""

import time
from functools import partial

from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject
from tokentape.model.names import new_id
from tokentape.protocols import sse
from tokentape.protocols.base import Previous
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
)
from tokentape.protocols.responses.echo import settings
from tokentape.protocols.responses.output import Event, Item, Scores, item_for
from tokentape.protocols.responses.request import convert, wants_logprobs
from tokentape.protocols.responses.rewriting import rewritten
from tokentape.protocols.stand_ins import StandIns, search_refusal

_INCOMPLETE_REASONS = {
    **dict.fromkeys(LIMIT_FINISHES, "max_output_tokens"),
    FILTER_FINISH: "content_filter",
}
# Codex sends a request again after any other code, however often the engine has refused it.
_ERROR_CODES = {400: "invalid_prompt", 422: "invalid_prompt", 429: "rate_limit_exceeded"}


class ResponsesTranslation:
    def __init__(self, request: JsonObject, previous: Previous | None = None) -> None:
        stand_ins = StandIns()
        converted = stand_ins.converted(request, partial(convert, previous=previous), rewritten)
        self.chat_request = converted.chat_request
        self.notes, self.has_stand_ins = converted.notes | stand_ins.notes, bool(stand_ins.notes)
        hosted, choice = converted.toolbox.left_out, request.get("tool_choice")
        self.refusal = search_refusal(hosted, "tools" in self.chat_request, choice)
        self._toolbox = converted.toolbox
        self._scores = Scores() if wants_logprobs(request) else None
        self._begun: JsonObject = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "completed_at": None,
            **settings(request, converted.tools),
        }
        self._reply = Reply()
        self._items: dict[Part, Item] = {}
        self._open: list[Item] = []
        self._sequence = 0
        self._closing: bytes | None = None
        self._ending: JsonObject = {}
        self._delta = b""
        """The newest item's delta event, with places for its number and text, if it has one."""

    def events(self, chunk: JsonObject) -> bytes:
        if self._delta and (text := self._reply.extend(chunk)):
            self._sequence += 1
            return self._delta % (self._sequence - 1, jsonio.dumps(text))
        return self._grow(self._reply.add(chunk), chunk)

    def keep_alive(self) -> bytes:
        """Codex does not count SSE comments as signs of life."""
        kinds = ("in_progress",) if self._sequence else ("created", "in_progress")
        return b"".join(self._event(kind, {"response": self._begun}) for kind in kinds)

    def last_events(self, chat_response: JsonObject, error: str | None) -> bytes:
        if error and self._closing is not None and self._ending["status"] != "failed":
            # The reply was whole, but is to be withheld.
            self._closing, self._ending = b"", _ending(chat_response, error, self._reply.parts)
        response = self.response(chat_response, error)
        return (self._closing or b"") + self._event(response["status"], {"response": response})

    def failure(self, chat_response: JsonObject, error: str | None) -> str | None:
        return failure_of(chat_response, error)

    def response(self, chat_response: JsonObject, error: str | None) -> JsonObject:
        error = self.failure(chat_response, error)
        if self._closing is None:
            growth = self._last_growth(chat_response, error)
            self._ending = _ending(chat_response, error, self._reply.parts)
            self._closing = self._end(growth, chat_response, self._ending["status"])
        output = [item.json() for item in self._items.values() if not item.is_withheld]
        return self._begun | self._ending | {"output": output, "usage": _usage(chat_response)}

    def _grow(self, growth: list[tuple[Part, str]], body: JsonObject) -> bytes:
        events = [] if self._sequence else [self.keep_alive()]
        if self._scores:
            self._scores.add(body)
        for part, text in growth:
            if part not in self._items:
                events.append(self._start(part))
            item = self._items[part]
            scores = self._scores.claim(part.kind, text) if self._scores else []
            if text and (event := item.grown(text, scores)):
                events.append(self._about(item, event))
        return b"".join(events)

    def _last_growth(self, chat_response: JsonObject, error: str | None) -> list[tuple[Part, str]]:
        return self._reply.end(chat_response, error)

    def _end(self, growth: list[tuple[Part, str]], chat_response: JsonObject, status: str) -> bytes:
        parts = [*self._items, *(part for part, _ in growth)]
        if status == "completed" and all(part.kind is Kind.REASONING for part in parts):
            growth.append((Part(Kind.TEXT, []), ""))  # Agents take a message for the end of a turn.
        events = self._grow(growth, chat_response)
        if status != "failed":
            return events + self._close(status)
        for item in self._open:
            item.status = "incomplete"
        return events

    def _start(self, part: Part) -> bytes:
        is_calling = bool(self._open) and self._open[0].part.kind is Kind.CALL
        events = [] if is_calling else [self._close("completed")]
        item = self._item_for(part, len(self._items), self._begun["id"])
        self._items[part] = item
        self._open.append(item)
        self._delta = b"" if self._scores else _delta_form(item)
        added = {"output_index": item.index, "item": item.json(is_empty=True)}
        events.append(self._event("output_item.added", added))
        return b"".join(events + [self._about(item, event) for event in item.opened()])

    def _item_for(self, part: Part, index: int, response_id: str) -> Item:
        return item_for(part, index, response_id, self._toolbox)

    def _close(self, last_status: str) -> bytes:
        """End the open items."""
        items, self._open = self._open, []
        events = []
        for item in items:
            item.status = last_status if item is items[-1] else "completed"
            if item.part.is_cut:
                item.status = "incomplete"
            if item.is_withheld:
                continue
            events += [self._about(item, event) for event in item.closed()]
            done = {"output_index": item.index, "item": item.json()}
            events.append(self._event("output_item.done", done))
        return b"".join(events)

    def _about(self, item: Item, event: Event) -> bytes:
        return self._event(event[0], _fields_of(item, event))

    def _event(self, kind: str, fields: JsonObject) -> bytes:
        name = f"response.{kind}"
        data = jsonio.dumps_strict({"type": name, "sequence_number": self._sequence, **fields})
        self._sequence += 1
        return sse.encode(data, name.encode())


def _fields_of(item: Item, event: Event) -> JsonObject:
    return {"item_id": item.id, "output_index": item.index, **event[1]}


def _delta_form(item: Item) -> bytes:
    event = item.grown("", []) if item.streams_verbatim else None
    if event is None:
        return b""
    name = f"response.{event[0]}"
    fields = {"type": name, **_fields_of(item, event)}
    del fields["delta"]
    data = jsonio.dumps(fields)[:-1] + b',"sequence_number":%d,"delta":%b}'
    return sse.encode(data, name.encode())


def _ending(chat_response: JsonObject, error: str | None, parts: list[Part]) -> JsonObject:
    if error:
        code = _ERROR_CODES.get(error_status(chat_response), "server_error")
        return {"status": "failed", "error": {"code": code, "message": error}}
    if reason := _INCOMPLETE_REASONS.get(first_choice(chat_response)["finish_reason"]):
        return {"status": "incomplete", "incomplete_details": {"reason": reason}}
    if any(part.is_cut for part in parts):
        return {"status": "incomplete"}  # The protocol has no reason for a stop string.
    return {"status": "completed", "completed_at": int(time.time())}


def _usage(chat_response: JsonObject) -> JsonObject | None:
    if not chat_response.get("usage"):
        return None
    usage = Usage.of(chat_response)
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.output,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.output,
    }
