"""Rendering a Chat request the way one engine would."""

import json
import re
import string
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from operator import itemgetter
from typing import Any

from cachetools import FIFOCache, LRUCache, cachedmethod

from tokentape.engines.preprocessing import IMAGE_PART, Preprocessing
from tokentape.model import jsonio
from tokentape.model.images import media_of
from tokentape.model.jsonio import JsonObject
from tokentape.model.marked import (
    Mark,
    Marked,
    concat,
    map_strings,
    mark,
    mark_json,
    marks_of,
    plain,
)
from tokentape.model.record import SpanKind
from tokentape.tokenization.failures import AttributionError, AttributionFailure
from tokentape.tokenization.templates.conversation import (
    SCHEMA,
    ChatFormat,
    Conversation,
    mark_messages,
    with_parsed_arguments,
)
from tokentape.tokenization.templates.jinja import loops_over_content, writes_json_text
from tokentape.tokenization.templates.turns import PROBE_TOOL, TAG, AssistantTurn, TurnShape

_SHAPES_KEPT = 64
_MESSAGE_BYTES_KEPT, _MESSAGE_BYTES = 64 << 20, 512
_shapes_lock = threading.Lock()


@dataclass(frozen=True, slots=True)
class Rendering:
    text: str
    marks: list[Mark]
    turns: list[AssistantTurn]
    terminators: frozenset[str]
    escapes_bodies: bool
    image_tags: tuple[str, ...] = ()
    """The tags that the template writes for each image, if there is any. None is expanded."""


@dataclass
class Renderer:
    chat_format: ChatFormat
    preprocessing: Preprocessing
    special_tokens: dict[str, str]
    other_content_format: bool = False
    """Engines guess whether a template takes content as parts, and have a flag to overrule that."""

    def __post_init__(self) -> None:
        self._shapes: LRUCache[str, TurnShape] = LRUCache(_SHAPES_KEPT)
        self._messages: FIFOCache[bytes, tuple[JsonObject, int]] = FIFOCache(
            _MESSAGE_BYTES_KEPT, itemgetter(1)
        )

    def render(
        self,
        request: JsonObject,
        *,
        defaults: JsonObject | None = None,
        now: datetime | None = None,
        check: bool = True,
        labels: bool = True,
    ) -> Rendering:
        """Render a request over the engine's default template arguments.

        Without `check` it costs half as much, and the marks may be incomplete. Without `labels` it
        costs half as much again, and may have no marks or turns. Raise AttributionError if there is
        no rendering, or none that passes the check.
        """
        arguments = self.special_tokens | self.preprocessing.arguments_over(defaults, request)
        if self.chat_format.source is None:
            arguments = self.preprocessing.encoder_arguments(arguments)
        continues = bool(request.get("continue_final_message"))
        opens = request.get("add_generation_prompt", True) is not False and not continues
        tools = self.preprocessing.tools(request)
        labels = labels or continues or self.chat_format.escapes_bodies
        sent = request.get("messages")
        prepared = self._each(mark_messages(sent)) if labels else self._unmarked(sent)
        conversation = Conversation(
            self._arranged(prepared, opens),
            tools and [mark_json(tool, SCHEMA if labels else None) for tool in tools],
            arguments,
            opens,
            now or datetime.now(),
        )
        last = conversation.messages[-1]
        is_text = last["role"] == "assistant" and isinstance(last["content"], str)
        appends = continues and is_text and self.preprocessing.appends_prefill
        if appends:
            asked = conversation.messages[:-1]
            conversation = replace(conversation, messages=asked, add_generation_prompt=True)
        image_tags = self._image_tags(conversation) if media_of(sent) else ()
        text = self._run(conversation)
        if check and not self._is_proved(conversation, text):
            raise AttributionError(AttributionFailure.LABELS_UNPROVED)
        roles = [message["role"] for message in [*prepared[:-1], last]]
        if appends:
            text = concat([text, last["content"]])
        elif continues:
            ends = [mark.end for mark in marks_of(text) if mark.label.message == len(roles) - 1]
            text = text[: max(ends, default=len(text))]
        has_parts = any(isinstance(message["content"], list) for message in conversation.messages)
        shape, bare, marks = self._shape(conversation, has_parts), plain(text), marks_of(text)
        turns = shape.find(bare, marks, roles) if labels else []
        escapes = self.chat_format.escapes_bodies
        return Rendering(bare, marks, turns, shape.terminators, escapes, image_tags)

    def _image_tags(self, conversation: Conversation) -> tuple[str, ...]:
        def tags(*parts: JsonObject) -> Counter[str]:
            asked = [{"role": "user", "content": [*parts, {"type": "text", "text": "Question"}]}]
            prepared = self._each(mark_messages(asked, labels=False))
            return Counter(re.findall(TAG, self._run(replace(conversation, messages=prepared))))

        if self.chat_format.source and (own := tags(IMAGE_PART) - tags()):
            return tuple(own)
        detail = "The chat template writes no placeholder for an image."
        raise AttributionError(AttributionFailure.UNSUPPORTED_CONTENT, detail)

    def _each(self, messages: list[JsonObject]) -> list[JsonObject]:
        if self.chat_format.takes_messages_as_sent:
            return messages
        template = self.chat_format.source or ""
        if self.preprocessing.always_parses_arguments or not writes_json_text(template):
            messages = [with_parsed_arguments(message) for message in messages]
        try:
            parts = self.preprocessing.expects_parts(template, loops_over_content(template))
        except Exception as error:
            raise _rejected(error) from error
        return [self.preprocessing.message(m, parts != self.other_content_format) for m in messages]

    def _unmarked(self, messages: Any) -> list[JsonObject]:
        """A prompt repeats the messages of the one before it, so each is prepared once."""
        prepared = []
        for message in messages or [None]:
            if (kept := self._messages.get(key := jsonio.dumps(message))) is None:
                (own,) = self._each(mark_messages([message], labels=False))
                kept = own, 2 * len(key) + _MESSAGE_BYTES
                with suppress(ValueError):  # It is too large to keep.
                    # A copy, since what orjson returns holds 4 kB, however short it is.
                    self._messages[bytes(memoryview(key))] = kept
            prepared.append(kept[0])
        return prepared

    def _arranged(self, messages: list[JsonObject], opens: bool) -> list[JsonObject]:
        if self.chat_format.takes_messages_as_sent:
            return messages
        *earlier, last = self.preprocessing.arranged(messages, self.chat_format.source or "")
        return [*earlier, self.preprocessing.last_message(last) if opens else last]

    def _run(self, conversation: Conversation) -> str:
        try:
            return self.chat_format.render(conversation)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise _rejected(error) from error

    def _is_proved(self, conversation: Conversation, text: str) -> bool:
        try:
            return labels_hold(self.chat_format, conversation, text)
        except Exception:
            return False

    @cachedmethod(
        lambda self: self._shapes,
        key=lambda _, asked, parts: json.dumps([asked.arguments, parts], default=repr),
        lock=lambda _: _shapes_lock,
    )
    def _shape(self, conversation: Conversation, has_parts: bool) -> TurnShape:
        def probe(messages: list[JsonObject], opens: bool) -> str:
            if has_parts:  # Some templates print nothing else.
                messages = [message | {"content": [message["content"]]} for message in messages]
            prepared = self._arranged(self._each(mark_messages(messages)), opens)
            return self._run(replace(bare, messages=prepared, add_generation_prompt=opens))

        eos_token = self.special_tokens.get("eos_token")
        bare = replace(conversation, tools=None)
        with suppress(AttributionError):
            return TurnShape(probe, eos_token)
        bare = replace(conversation, tools=[PROBE_TOOL])  # Some cannot do without.
        return TurnShape(probe, eos_token)


def _rejected(error: Exception) -> AttributionError:
    return AttributionError(AttributionFailure.TEMPLATE_ERROR, f"{type(error).__name__}: {error}.")


_GROUPS = (string.ascii_lowercase, string.ascii_uppercase, string.digits)
_NEXT = str.maketrans("".join(_GROUPS), "".join(group[1:] + group[0] for group in _GROUPS))
# Templates look for tags and switches in a body, and must take the same branches again.
_STEERING = re.compile(r"(<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]|/(?:no_?)?think\b)")
_NOT_ASCII = re.compile(r"[^\s\x00-\x7f]")


def labels_hold(chat_format: ChatFormat, conversation: Conversation, text: str) -> bool:
    """Whether no body reached the prompt without its marks.

    Equal ids prove a rendering, but not its labels. So it is rendered again with every body
    altered, and all the text outside the marks must stay as it was.
    """
    messages, tools = map_strings([conversation.messages, conversation.tools], _altered)
    again = chat_format.render(replace(conversation, messages=messages, tools=tools))
    return _unmarked(again) == _unmarked(text)


def _altered(text: Marked, key: Any) -> str:
    pieces, at, bare = [], 0, plain(text)
    for start, end, label in marks_of(text):
        # Names, and the keywords of a schema, steer templates too.
        steers = label.is_name or (label.kind is SpanKind.TOOL_SCHEMA and key != "description")
        body = bare[start:end]
        pieces += [bare[at:start], mark(body if steers else _other(body), label)]
        at = end
    return concat([*pieces, bare[at:]])


def _other(body: str) -> str:
    parts = _STEERING.split(body)
    parts[::2] = [
        (part if part.isascii() else _NOT_ASCII.sub("x", part)).translate(_NEXT)
        for part in parts[::2]
    ]
    other = "".join(parts)
    if other != body or not body.strip():
        return other
    at = len(body) - len(body.lstrip())  # Templates look at the whitespace around a body.
    return f"{body[:at]}x{body[at:]}"


def _unmarked(text: str) -> list[str]:
    gaps, at, bare = [], 0, plain(text)
    for start, end, _ in marks_of(text):
        if at < start < end:
            gaps.append(bare[at:start])
        at = end if start < end else at
    return [*gaps, bare[at:]]
