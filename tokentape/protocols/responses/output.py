"""The output item that each part of a reply becomes, and the events that stream it."""

import json
import re

from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject, as_object, objects, text_bytes
from tokentape.protocols.replies import Kind, Part, first_choice
from tokentape.protocols.responses.items import REASONING_PREFIX, item_id
from tokentape.protocols.responses.tools import CUSTOM_ARGUMENT, Callee, Toolbox

Event = tuple[str, JsonObject]
"""An event's type after `response.`, and its own fields."""


class Item:
    """Subclasses give the item's fields, and the events between its `added` and its `done`."""

    id_prefix: str
    streams_verbatim = True
    """Whether each piece of the part's text is the `delta` of one event, as it is."""

    def __init__(self, part: Part, index: int, response_id: str) -> None:
        self.part = part
        self.index = index
        self.id = item_id(self.id_prefix, response_id, index)
        self.status = "in_progress"

    @property
    def is_withheld(self) -> bool:
        """Whether it is a cut call that an agent would run, as it has no JSON to fail on."""
        return self.part.is_cut and not self.streams_verbatim

    def json(self, *, is_empty: bool = False) -> JsonObject:
        return {"id": self.id, **self._fields(is_empty), "status": self.status}

    def opened(self) -> list[Event]:
        return []

    def grown(self, text: str, logprobs: list[JsonObject]) -> Event | None:
        return None

    def closed(self) -> list[Event]:
        return []

    def _fields(self, is_empty: bool) -> JsonObject:
        raise NotImplementedError


class _Reasoning(Item):
    """The text stands in all three places, because clients send back different ones.

    It streams as a summary, the only form that every client collects from a stream.
    """

    id_prefix = "rs"

    def opened(self) -> list[Event]:
        part = {"type": "summary_text", "text": ""}
        return [("reasoning_summary_part.added", {"summary_index": 0, "part": part})]

    def grown(self, text: str, logprobs: list[JsonObject]) -> Event:
        return "reasoning_summary_text.delta", {"summary_index": 0, "delta": text}

    def closed(self) -> list[Event]:
        (part,) = self._fields(False)["summary"]
        return [
            ("reasoning_summary_text.done", {"summary_index": 0, "text": part["text"]}),
            ("reasoning_summary_part.done", {"summary_index": 0, "part": part}),
        ]

    def _fields(self, is_empty: bool) -> JsonObject:
        if is_empty:
            return {"type": "reasoning", "summary": []}
        text = self.part.text
        return {
            "type": "reasoning",
            "summary": [{"type": "summary_text", "text": text}],
            "content": [{"type": "reasoning_text", "text": text}],
            "encrypted_content": REASONING_PREFIX + text,
        }


class _Message(Item):
    id_prefix = "msg"

    def __init__(self, part: Part, index: int, response_id: str) -> None:
        super().__init__(part, index, response_id)
        self._logprobs: list[JsonObject] = []

    def opened(self) -> list[Event]:
        return [("content_part.added", {"content_index": 0, "part": self._content("")})]

    def grown(self, text: str, logprobs: list[JsonObject]) -> Event:
        self._logprobs += logprobs
        return "output_text.delta", {"content_index": 0, "delta": text, "logprobs": logprobs}

    def closed(self) -> list[Event]:
        text = self.part.text
        return [
            ("output_text.done", {"content_index": 0, "text": text, "logprobs": self._logprobs}),
            ("content_part.done", {"content_index": 0, "part": self._content(text)}),
        ]

    def _fields(self, is_empty: bool) -> JsonObject:
        content = [] if is_empty else [self._content(self.part.text)]
        return {"type": "message", "role": "assistant", "content": content}

    def _content(self, text: str) -> JsonObject:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}


class Compaction(Item):
    id_prefix = "cmp"
    streams_verbatim = False

    def json(self, *, is_empty: bool = False) -> JsonObject:
        sealed = REASONING_PREFIX + self.part.text
        return {"id": self.id, "type": "compaction", "encrypted_content": sealed}


class _Call(Item):
    def __init__(self, part: Part, index: int, response_id: str, callee: Callee) -> None:
        super().__init__(part, index, response_id)
        self._callee = callee

    def _fields(self, is_empty: bool) -> JsonObject:
        callee = self._callee
        fields = {"type": callee.call_type, "call_id": self.part.call_id, "name": callee.name}
        return fields | {"namespace": callee.namespace} if callee.namespace else fields


class _FunctionCall(_Call):
    id_prefix = "fc"

    def grown(self, text: str, logprobs: list[JsonObject]) -> Event:
        return "function_call_arguments.delta", {"delta": text}

    def closed(self) -> list[Event]:
        fields = {"name": self._callee.name, "arguments": self.part.text}
        return [("function_call_arguments.done", fields)]

    def _fields(self, is_empty: bool) -> JsonObject:
        return super()._fields(is_empty) | {"arguments": "" if is_empty else self.part.text}


class _CustomCall(_Call):
    """The model writes `{"input": "..."}`, and the agent gets the string as it arrives."""

    id_prefix = "ctc"
    streams_verbatim = False
    _OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_ARGUMENT}"\s*:\s*"')
    _LONGEST_OPENING = 64
    # A high surrogate waits for its other half.
    _CHARACTERS = re.compile(
        r'(?:[^"\\]+|\\["\\/bfnrt]|(?i:\\ud[89ab][\da-f]{2}\\u[\da-f]{4}|\\u(?!d[89ab])[\da-f]{4}))*'
    )

    def __init__(self, part: Part, index: int, response_id: str, callee: Callee) -> None:
        super().__init__(part, index, response_id, callee)
        self._unread = ""
        self._is_inside = False
        self._sent: list[str] = []

    def grown(self, text: str, logprobs: list[JsonObject]) -> Event | None:
        if len(self._unread) > self._LONGEST_OPENING:
            return None  # Not the expected shape, so the rest waits for the end.
        self._unread += text
        if not self._is_inside and (opening := self._OPENING.match(self._unread)):
            self._unread, self._is_inside = self._unread[opening.end() :], True
        whole = self._CHARACTERS.match(self._unread) if self._is_inside else None
        if not whole or not whole[0]:
            return None
        self._unread = self._unread[whole.end() :]
        return self._delta(json.loads(f'"{whole[0]}"', strict=False))

    def closed(self) -> list[Event]:
        text, sent = self._input(), "".join(self._sent)
        rest = [self._delta(text[len(sent) :])] if len(text) > len(sent) else []
        return [*rest, ("custom_tool_call_input.done", {"input": text})]

    def _delta(self, text: str) -> Event:
        self._sent.append(text)
        return "custom_tool_call_input.delta", {"delta": text}

    def _input(self) -> str:
        """Of broken arguments, the agent gets the string as far as it goes, or else all of them."""
        arguments = self.part.text
        value = (jsonio.load_object(arguments) or {}).get(CUSTOM_ARGUMENT)
        if isinstance(value, str):
            return value
        opening = self._OPENING.match(arguments)
        whole = opening and self._CHARACTERS.match(arguments, opening.end())
        return str(json.loads(f'"{whole[0]}"', strict=False)) if whole else arguments

    def _fields(self, is_empty: bool) -> JsonObject:
        return super()._fields(is_empty) | {"input": "" if is_empty else self._input()}


class _ToolSearch(_Call):
    id_prefix = "tsc"
    streams_verbatim = False

    def _fields(self, is_empty: bool) -> JsonObject:
        text = "" if is_empty else self.part.text
        return {
            "type": self._callee.call_type,
            "call_id": self.part.call_id,
            "execution": "client",
            "arguments": jsonio.load_object(text or "{}") or text or {},
        }


_CALLS = {
    "function_call": _FunctionCall,
    "custom_tool_call": _CustomCall,
    "tool_search_call": _ToolSearch,
}


def item_for(part: Part, index: int, response_id: str, toolbox: Toolbox) -> Item:
    if part.kind is Kind.CALL:
        callee = toolbox.callee(part.name)
        return _CALLS[callee.call_type](part, index, response_id, callee)
    return (_Message if part.kind is Kind.TEXT else _Reasoning)(part, index, response_id)


class Scores:
    """Chat's logprobs, which cover every token, as those of each piece of text in a response.

    It holds the tokens that no piece has claimed yet, since a parser may send their text later.
    """

    def __init__(self) -> None:
        self._waiting: list[JsonObject] = []

    def add(self, body: JsonObject) -> None:
        entries = objects(as_object(first_choice(body).get("logprobs")).get("content"))
        self._waiting += [
            _score(entry) | {"top_logprobs": list(map(_score, objects(entry.get("top_logprobs"))))}
            for entry in entries
        ]

    def claim(self, kind: Kind, text: str) -> list[JsonObject]:
        """Return the tokens that spell `text`, and drop the markup that came before them."""
        waiting, wanted = self._waiting, text_bytes(text)
        spellings = [_spelling(entry) for entry in waiting]
        start = b"".join(spellings).find(wanted)
        if start < 0:
            # The engine's spelling is lossy. Reasoning leaves its tokens for the text to pass over.
            self._waiting = waiting if kind is Kind.REASONING else []
            return waiting
        first = last = position = 0
        for spelling in spellings:
            last += position < start + len(wanted)
            position += len(spelling)
            first += position <= start
        self._waiting = waiting[last:]
        return waiting[first:last]


def _score(entry: JsonObject) -> JsonObject:
    spelling = entry.get("bytes") or []
    return {"token": entry.get("token"), "logprob": entry.get("logprob"), "bytes": spelling}


def _spelling(score: JsonObject) -> bytes:
    return bytes(score["bytes"]) or text_bytes(score["token"] or "")
