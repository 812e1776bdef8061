"""Reading a model's text into reasoning, an answer and tool calls, with transformers' parser.

That parser raises at a malformed call, and mends some. So it is first given the template with every
field as plain text, which cannot fail. Each call is then parsed alone, and stays text if it fails.
"""

import json
from functools import lru_cache, reduce
from typing import Any, Literal, NamedTuple

import regex
from transformers.utils.chat_parsing import ResponseParser, parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.model.messages import REASONING_FIELDS

_CALLS = "tool_calls"
_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")
# Their values are all text, so only a tool's schema says which is a number.
_UNTYPED = ("xml-inline", "kv-lines")
_REFERENCES = 4
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", type(None): "null"}
_SLICE = 2048
_MORE_THAN_PUNCTUATION = regex.compile(r"[\w<]")


class ToolCall(NamedTuple):
    name: str
    arguments: str


Part = tuple[Literal["reasoning", "content"], str] | tuple[Literal["call"], ToolCall]


class ResponseTemplate:
    """Raises ValueError for what is no response template."""

    def __init__(self, template: JsonObject) -> None:
        try:
            loaded = load_response_template(template)
        except (TypeError, AttributeError) as error:
            raise ValueError(f"a value has the wrong type ({error})") from None
        self._anchor = loaded.start_anchor_re
        self._calls = calls = loaded.fields.get(_CALLS)
        texts = {
            name: jsonio.fields_set(field, *_DELIMITERS) | {"transform": "{content}"}
            for name, field in template["fields"].items()
            if name != _CALLS
        }
        self.without_calls = self.with_calls = _loaded(texts or {"content": {}})
        self._delimiters = json.dumps(template["fields"], ensure_ascii=False).replace("\\", "")
        if calls is None:
            return
        if calls.open_re is None:
            raise ValueError(f"the field {_CALLS} needs open or open_pattern")
        frame = {
            "open_pattern": f"(?P<_open>{calls.open_re.pattern})(?P<_close>)",
            "content_args": {"strip": False},
            "transform": ["{_open}", "{content}", "{_close}"],
        }
        if calls.close_re:
            frame["close_pattern"] = f"(?P<_close>{calls.close_re.pattern})"
        self.with_calls = _loaded(texts | {_CALLS: frame})
        # It may look ahead at text that the call alone lacks.
        self._needs_close = bool(calls.close_re and calls.close_re.groupindex)
        left_out = () if self._needs_close else ("close", "close_pattern")
        own = {k: v for k, v in template["fields"][_CALLS].items() if k not in left_out}
        self._one_call = _loaded({_CALLS: own})

    @staticmethod
    @lru_cache(64)
    def of(text: bytes) -> "ResponseTemplate":
        return ResponseTemplate(jsonio.loads(text))

    @property
    def may_end_unclosed(self) -> bool:
        """Whether the end of the turn is all that closes a call."""
        close = self._calls and self._calls.close_re
        return not close or bool(close.match(""))

    def mentions(self, token: str) -> bool:
        return token in self._delimiters

    def begun_turn(self, prompt: str) -> str:
        """Return what the end of a prompt has already written of the reply."""
        ends = [found.end() for found in self._anchor.finditer(prompt)]
        return prompt[ends[-1] :] if ends else ""

    def calls_in(self, opening: str, body: str, closing: str, tools: Any) -> list[ToolCall]:
        """Return none if it is malformed."""
        assert self._calls
        text = opening + body + closing * self._needs_close
        schemas: Any = (
            list(map(_with_plain_types, tools)) if self._calls.content in _UNTYPED else None
        )
        try:
            if tags := self._calls.content_args.get("tag_pattern"):
                skipped = regex.sub(tags, "", body, flags=regex.DOTALL)
                keys = [found["key"] for found in regex.finditer(tags, body, flags=regex.DOTALL)]
                may_repeat = self._calls.content_args.get("merge_duplicates")
                is_repeated = len(set(keys)) < len(keys) and not may_repeat
                if is_repeated or _MORE_THAN_PUNCTUATION.search(skipped):
                    return []
            return _calls_of(parse_response(text, self._one_call, prefix="", tools=schemas)[_CALLS])
        except (ValueError, LookupError, TypeError, RecursionError, regex.error):
            return []


class ReplyParser:
    """Reads one reply. Without `tools`, what looks like a call is text."""

    def __init__(self, template: ResponseTemplate, begun: str, tools: Any) -> None:
        self._template, self._tools = template, tools
        frames = template.with_calls if tools else template.without_calls
        self._parser = ResponseParser(frames, prefix=begun)
        # The parser may hold back the end of a prefill. One more character shows how much.
        shown = ResponseParser(frames, prefix=begun).feed("\0")
        held = [event for event in shown if event["type"] == "region_chunk"]
        self.begins_in_reasoning = bool(held) and held[-1]["field"] in REASONING_FIELDS
        self._prefilled = sum(len(event["text"]) for event in held) - 1 if held else 0
        self._blank = ""
        """White space that is dropped if only calls stand beside it."""
        self._is_in_text = self._has_called = False

    def feed(self, text: str) -> list[Part]:
        if len(text) > _SLICE:  # Some searches take quadratic time in what they are given at once.
            slices = (text[at : at + _SLICE] for at in range(0, len(text), _SLICE))
            return [part for piece in slices for part in self.feed(piece)]
        events = self._parser.feed(text)
        # Nearly every token only adds to the newest text.
        if len(events) == 1 and (text := events[0].get("text", "")) and not self._prefilled:
            if (field := events[0]["field"]) in REASONING_FIELDS:
                return [("reasoning", text)]
            if self._is_in_text and field != _CALLS:
                return [("content", text)]
        return self._parts(events)

    def finish(self, text: str, terminator: str, *, is_cut: bool) -> list[Part]:
        """Take the last text. A template may need the token that ended the turn to close a call."""
        parts = self.feed(text)
        events = self._parser.feed(terminator)
        # Only here is a call closed for no other reason than that the text has run out.
        events += [event | {"is_last": True} for event in self._parser.finalize()[1]]
        chunks = [event for event in events if event["type"] == "region_chunk"]
        if "".join(event["text"] for event in chunks).endswith(terminator):
            left = len(terminator)
            for event in reversed(chunks):
                kept = event["text"][: max(len(event["text"]) - left, 0)]
                event["text"], left = kept, left - len(event["text"]) + len(kept)
        parts += self._parts(events, terminator, is_cut=is_cut)
        return [*parts, ("content", self._blank)] if self._blank and not self._has_called else parts

    def _parts(
        self, events: list[Any], terminator: str = "", *, is_cut: bool = False
    ) -> list[Part]:
        parts: list[Part] = []
        for event in events:
            kind, field = event["type"], event["field"]
            if kind == "region_close":
                self._prefilled = 0
                if field == _CALLS:
                    parts += self._call(event, terminator, is_cut)
            elif kind == "region_chunk" and field != _CALLS:
                text = event["text"]
                if self._prefilled:
                    text, self._prefilled = (
                        text[self._prefilled :],
                        max(self._prefilled - len(text), 0),
                    )
                if text:
                    parts += (
                        [("reasoning", text)] if field in REASONING_FIELDS else self._text(text)
                    )
        return parts

    def _text(self, text: str) -> list[Part]:
        if self._is_in_text:
            return [("content", text)]
        self._blank += text
        if text.isspace():
            return []
        text, self._blank, self._is_in_text = self._blank, "", True
        return [("content", text)]

    def _call(self, event: JsonObject, terminator: str, is_cut: bool) -> list[Part]:
        opening, body, closing = event["value"]
        body = body if closing else body.removesuffix(terminator)
        ran_out = "is_last" in event and not closing
        is_whole = not ran_out or (self._template.may_end_unclosed and not is_cut)
        calls = self._template.calls_in(opening, body, closing, self._tools) if is_whole else []
        if not calls:
            return self._text(opening + body + closing.removesuffix(terminator))
        self._blank, self._is_in_text, self._has_called = "", False, True
        return [("call", call) for call in calls]


def _loaded(fields: JsonObject) -> Any:
    """The prefix that these are given is cut already."""
    return load_response_template({"start_anchor_pattern": r"\A", "fields": fields})


def _with_plain_types(tool: JsonObject) -> JsonObject:
    """transformers follows no `$ref`, and reads no type from an `enum`."""
    function = tool["function"]
    root = as_object(function.get("parameters"))
    named = as_object(root.get("properties")).items()
    properties = {name: {"type": _types(schema, root, _REFERENCES)} for name, schema in named}
    return {"name": function["name"], "parameters": {"properties": properties}}


def _types(schema: Any, root: JsonObject, depth: int) -> list[Any]:
    schema = as_object(schema)
    stated = schema.get("type") or []
    types = list(stated) if isinstance(stated, list) else [stated]
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not types and isinstance(values, list):
        types = [_TYPE_NAMES[type(value)] for value in values if type(value) in _TYPE_NAMES]
    types += ["object"] * ("properties" in schema) + ["array"] * ("items" in schema)
    types += ["null"] * bool(schema.get("nullable"))
    inner = [part for key in ("anyOf", "oneOf", "allOf") for part in objects(schema.get(key))]
    if str(schema.get("$ref")).startswith("#"):
        path = schema["$ref"].split("/")[1:]
        inner.append(reduce(lambda place, key: as_object(place.get(key)), path, root))
    types += [name for part in inner if depth for name in _types(part, root, depth - 1)]
    # A float would round a long integer.
    return ["integer"] * ("number" in types) + types


def _calls_of(value: Any) -> list[ToolCall]:
    if isinstance(value, list):
        return [call for item in value for call in _calls_of(item)]
    function = as_object(as_object(value).get("function", value))
    name, arguments = function["name"], function["arguments"]
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    # Python reads NaN, which is no JSON.
    parsed = json.loads(arguments, parse_constant=int)
    if not (name and isinstance(name, str) and isinstance(parsed, dict)):
        raise ValueError("a call needs a name and an object of arguments")
    return [ToolCall(name, arguments)]
