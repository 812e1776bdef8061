"""The rendering of a preserved prompt, for attribution.

After a miss, the template writes the earlier turns, and later prompts keep them as they were then.
A later request alone may render them otherwise, for example without their reasoning.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce

from tokentape.engines.samples import Sample
from tokentape.model.exchange import PRESERVE_NOTE
from tokentape.model.jsonio import as_object, objects
from tokentape.tokenization.failures import AttributionError, AttributionFailure
from tokentape.tokenization.templates.renderer import Rendering


def anchors_of(last: Sample, by_exchange: Mapping[str, Sample]) -> list[Sample]:
    """Return the earlier calls whose rendering of some replies is in this prompt, oldest first."""
    anchors: list[Sample] = []
    sample: Sample | None = last
    unseen = dict(by_exchange)
    while sample is not None:
        note = as_object(sample.exchange.notes.get(PRESERVE_NOTE))
        parent = unseen.pop(str(note.get("exchange_id")), None)
        if sample is not last and note.get("outcome") != "preserved":
            continued = _reply_count(parent) + 1 if parent else 0
            anchors += [sample] * (parent is None or _reply_count(sample) > continued)
        sample = parent
    return anchors[::-1]


def stitch(renderings: tuple[Rendering | AttributionError, ...]) -> Rendering | AttributionError:
    """Take each rendering up to the reply that it asked for, and the rest from those after it."""
    return reduce(_joined, renderings)


def _reply_count(sample: Sample) -> int:
    return sum(m.get("role") == "assistant" for m in objects(sample.chat_request.get("messages")))


def _joined(
    head: Rendering | AttributionError, rest: Rendering | AttributionError
) -> Rendering | AttributionError:
    if isinstance(head, AttributionError):
        return head
    if isinstance(rest, AttributionError):
        return rest
    message, end = (head.turns[-1].message, head.turns[-1].end) if head.turns else (-1, 0)
    start = next((turn.end for turn in rest.turns if turn.message == message), None)
    asked = next((turn for turn in rest.turns if turn.message > message), None)
    if asked and end < len(head.text) and head.text.endswith(asked.prefill):
        start, end = asked.header_end, len(head.text) - len(asked.prefill)
    if start is None:
        return AttributionError(AttributionFailure.AMBIGUOUS_BOUNDARY) if head.turns else rest
    by = end - start
    marks = [m._replace(start=m.start + by, end=m.end + by) for m in rest.marks if m.start >= start]
    turns = [
        replace(
            turn,
            header_end=turn.header_end + by,
            start=turn.start + by,
            body_end=turn.body_end + by,
            end=turn.end + by,
        )
        for turn in rest.turns
        if turn.message > message
    ]
    return replace(
        rest,
        text=head.text[:end] + rest.text[start:],
        marks=[mark for mark in head.marks if mark.start < end] + marks,
        turns=head.turns + turns,
    )
