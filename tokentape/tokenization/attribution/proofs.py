"""Attributing a history by the proof of a later one.

A template that drops old reasoning splits a rollout on every turn, but each of those prompts still
begins the last one: the same messages under the same ids, then the generation prompt. Its labels
are therefore known, and only its reply has to be looked at.
"""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tokentape.model.arrays import starts_with
from tokentape.model.jsonio import JsonObject
from tokentape.model.messages import PROMPT_FIELDS
from tokentape.model.record import SpanKind
from tokentape.tokenization.attribution.alignment import Opening, Splice
from tokentape.tokenization.attribution.labels import TokenLabels
from tokentape.tokenization.histories.nodes import Node
from tokentape.tokenization.histories.tree import History
from tokentape.tokenization.outlines import Outline
from tokentape.tokenization.templates.chat_model import ChatModel
from tokentape.tokenization.templates.encoder import Encoder
from tokentape.tokenization.templates.renderer import Rendering


class ProvedCall(NamedTuple):
    """A history's last call, with what it is rendered by."""

    model: ChatModel
    request: JsonObject
    history: History
    reply: Node
    tools_source: str


@dataclass(frozen=True, slots=True)
class Proof:
    """A history whose last prompt was rendered and found equal."""

    call: ProvedCall
    outline: Outline
    openings: Mapping[int, Opening]
    """By message, for each assistant turn."""
    nodes: list[Node]
    terminators: frozenset[str]

    def apply_to(self, outline: Outline, call: ProvedCall) -> bool:
        """Set another history's flags and spans, and return True, if this proof covers it."""
        proved, last = self.call, call.history.turns[-1]
        message = len(last.sample.messages)
        if not message or message not in self.openings or last.sample.is_prefilled:
            return False
        start, ids = self.openings[message]
        is_covered = (
            call.model is proved.model
            # The same nodes have the same sources.
            and call.reply.parent is self.nodes[message - 1]
            and call.tools_source == proved.tools_source
            and np.array_equal(last.prompt[start:], ids)
            and starts_with(last.prompt, proved.history.turns[-1].prompt[:start])
            and call.history.turns[:-1]
            == [t for t in proved.history.turns if len(t.prompt) < start]
            and all(call.request.get(name) == proved.request.get(name) for name in PROMPT_FIELDS)
            and last.sample.messages == proved.request["messages"][:message]
        )
        if not is_covered:
            return False
        encoder = Encoder(Rendering("", [], [], self.terminators, False), call.model.vocabulary, {})
        encoder.splice(np.concatenate([ids, last.output]), 0)
        labels = TokenLabels(encoder, [Splice(len(ids), encoder.length, message, last.sample)], {})
        flags = outline.runs.flags(start) | labels.flags(with_content=True)
        outline.runs = self.outline.runs.replaced_from(start, flags)
        spans = self.outline.spans[: bisect_left(self.outline.spans, start, key=lambda s: s.start)]
        spans[-1:] = [replace(span, end=start) for span in spans[-1:]]
        tail = labels.spans(lambda *_: last.exchange.id, offset=start)
        if spans and spans[-1].kind is tail[0].kind is SpanKind.SCAFFOLD:
            tail[0] = replace(tail[0], start=spans.pop().start)
        outline.spans = spans + tail
        return True
