"""Checking that no body reached the prompt without its marks.

Equal ids prove a rendering, but not its labels. So it is rendered again with every body altered,
and all the text outside the marks must stay as it was.
"""

import re
import string
from dataclasses import replace
from typing import Any

from tokentape.model.marked import Marked, concat, map_strings, mark, marks_of, plain
from tokentape.model.record import SpanKind
from tokentape.tokenization.templates.conversation import ChatFormat, Conversation

_GROUPS = (string.ascii_lowercase, string.ascii_uppercase, string.digits)
_NEXT = str.maketrans("".join(_GROUPS), "".join(group[1:] + group[0] for group in _GROUPS))
# Templates look for tags and switches in a body, and must take the same branches again.
_STEERING = re.compile(r"(<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]|/(?:no_?)?think\b)")
_NOT_ASCII = re.compile(r"[^\s\x00-\x7f]")


def labels_hold(chat_format: ChatFormat, conversation: Conversation, text: str) -> bool:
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
