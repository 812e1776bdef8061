"""Attributing a history by the proof of a later one.

A template that drops old reasoning splits a rollout on every turn, but each of those prompts still
begins the last one: the same messages under the same ids, then the generation prompt. Its labels
are therefore known, and only its reply has to be looked at.
"""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from tokentape.model.arrays import starts_with
from tokentape.model.jsonio import JsonObject
from tokentape.model.record import Span, SpanKind
from tokentape.tokenization.attribution.alignment import Opening, Splice
from tokentape.tokenization.attribution.labels import TokenLabels
from tokentape.tokenization.histories.tree import History, Sample
from tokentape.tokenization.outlines import Outline
from tokentape.tokenization.templates.chat_model import ChatModel
from tokentape.tokenization.templates.encoder import Encoder
from tokentape.tokenization.templates.renderer import Rendering

_SETTINGS = (
    *("tools", "chat_template", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message"),
)


@dataclass(frozen=True, slots=True)
class Proof:
    """A history whose last prompt was rendered and found equal."""

    model: ChatModel
    request: JsonObject
    history: History
    outline: Outline
    openings: Mapping[int, Opening]
    """By message, for each assistant turn."""
    replies: Mapping[int, Sample]
    terminators: frozenset[str]

    def lend(
        self, outline: Outline, history: History, model: ChatModel, request: JsonObject
    ) -> bool:
        """Set another history's flags and spans, and return True, if this proof covers it."""
        messages, last = request.get("messages"), history.turns[-1]
        if not isinstance(messages, list) or len(messages) not in self.openings:
            return False
        message = len(messages)
        start, ids = self.openings[message]
        replied = next((at for at in reversed(range(message)) if at in self.replies), -1)
        began = last.exchange.started_at
        is_covered = (
            model is self.model
            # Only an earlier reply can have been copied, so both calls must have known the same.
            and began <= self.history.turns[-1].exchange.started_at
            and all(
                s.exchange.started_at <= began for at, s in self.replies.items() if at < message
            )
            and np.array_equal(last.prompt[start:], ids)
            and starts_with(last.prompt, self.history.turns[-1].prompt[:start])
            and history.turns[:-1] == [t for t in self.history.turns if len(t.prompt) < start]
            and all(request.get(name) == self.request.get(name) for name in _SETTINGS)
            and not request.get("continue_final_message")
            and messages == self.request["messages"][:message]
        )
        if not is_covered:
            return False
        tape = Encoder(Rendering("", [], [], self.terminators, False), model.vocabulary, {})
        tape.splice(np.concatenate([ids, last.output]), 0)
        labels = TokenLabels(tape, [Splice(len(ids), tape.length, message, last.source)], {})
        flags = outline.runs.flags(start) | labels.flags(with_content=True)
        outline.runs = self.outline.runs.replaced_from(start, flags)
        outline.spans = self._spans_before(start, replied, last.exchange.id)
        tail = labels.spans({message: last.exchange.id}, offset=start)
        if outline.spans and outline.spans[-1].kind is tail[0].kind is SpanKind.SCAFFOLD:
            tail[0] = replace(tail[0], start=outline.spans.pop().start)
        outline.spans += tail
        return True

    def _spans_before(self, end: int, replied: int, exchange_id: str) -> list[Span]:
        spans = self.outline.spans
        spans = spans[: bisect_left(spans, end, key=lambda span: span.start)]
        if spans:
            spans[-1] = replace(spans[-1], end=end)
        # What follows the previous reply came with this call, which may be another draw than ours.
        for at in reversed(range(len(spans))):
            index = spans[at].message_index
            if index is not None and index <= replied:
                break
            if spans[at].kind is not SpanKind.SCAFFOLD:
                spans[at] = replace(spans[at], exchange_id=exchange_id)
        return spans
