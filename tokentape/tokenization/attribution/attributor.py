"""Proving a history's last prompt, and labelling the records that the proof covers."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import NamedTuple

import numpy as np

from tokentape.engines.registry import ENGINES, engine_named
from tokentape.engines.samples import Sample
from tokentape.model import clock
from tokentape.model.arrays import starts_with
from tokentape.model.exchange import Exchange
from tokentape.model.jsonio import JsonObject
from tokentape.model.messages import PROMPT_FIELDS
from tokentape.model.record import RecordImage, SpanKind
from tokentape.tokenization.attribution.alignment import Alignment, Opening, Splice, align
from tokentape.tokenization.attribution.labels import TokenLabels
from tokentape.tokenization.attribution.stitching import anchors_of, stitch
from tokentape.tokenization.failures import AttributionError, AttributionFailure
from tokentape.tokenization.histories.nodes import Node
from tokentape.tokenization.histories.tree import History, Tree, Turn, media_before, tools_of
from tokentape.tokenization.outlines import Outline, Runs
from tokentape.tokenization.templates.catalog import Tokenizers
from tokentape.tokenization.templates.chat_model import ChatModel
from tokentape.tokenization.templates.encoder import Encoded, Encoder
from tokentape.tokenization.templates.harmony import OPENAI_HARMONY
from tokentape.tokenization.templates.patches import PRESERVING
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
    """A history whose last prompt was rendered and found equal.

    A template that drops old reasoning splits a rollout on every turn, but each of those prompts
    still begins the last one: the same messages under the same ids, then the generation prompt. Its
    labels are therefore known, and only its reply has to be looked at.
    """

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
            and last.media == media_before(proved.history.turns[-1], last)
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
        ranges = [(image.start, image.end) for image in self.outline.images]
        outline.images = _placed(outline.images, ranges)
        return True


# Only a better guess at how the engine renders can mend these.
_GUESSED_WRONG = (AttributionFailure.PROMPT_MISMATCH, AttributionFailure.TEMPLATE_ERROR)


class _Guess(NamedTuple):
    engine: str | None
    now: datetime
    arguments: JsonObject | None = None
    other_content_format: bool = False


def chat_request_of(sample: Sample) -> JsonObject:
    """Return the Chat request that a template saw, or raise AttributionError."""
    if sample.is_raw:
        raise AttributionError(AttributionFailure.RAW_COMPLETIONS)
    if not sample.has_chat_form:
        detail = "The call cannot be written as one Chat request."
        raise AttributionError(AttributionFailure.UNSUPPORTED_CONTENT, detail)
    return sample.chat_request | sample.exchange.overrides


def moment_of(exchange: Exchange) -> datetime:
    return datetime.fromtimestamp(exchange.started_at / clock.SECOND, UTC).replace(tzinfo=None)


class Attributor:
    """Attributes the records of one trajectory."""

    def __init__(self, tree: Tree, tokenizers: Tokenizers) -> None:
        self._tokenizers = tokenizers
        self._tree = tree
        self._turns = [turn for turn in tree.turns.values() if turn.length]
        self._by_start = defaultdict(list)
        for turn in self._turns:
            self._by_start[len(turn.prompt)].append(turn)
        self._tools_sources: dict[Node, str] = {}
        self._encoded: Encoded = {}
        self._proofs: list[Proof] = []

    def attribute(self, outline: Outline, history: History) -> None:
        """Set the flags and spans. Raise AttributionError, having changed nothing.

        Take the latest history first: its proof often covers the earlier ones.
        """
        last = history.turns[-1]
        if any(turn.sample.is_raw for turn in history.turns):
            raise AttributionError(AttributionFailure.RAW_COMPLETIONS)
        model = self._tokenizers.find(last.exchange.model, last.exchange.base_model)
        request = self._tokenizers.applied_to(chat_request_of(last.sample))
        node = self._tree.nodes[last.sample]
        call = ProvedCall(model, request, history, node, self._tools_source(node))
        if not any(proof.apply_to(outline, call) for proof in reversed(self._proofs)):
            self._proofs.append(self._label(outline, call))
        outline.content_attribution_complete = True

    def _label(self, outline: Outline, call: ProvedCall) -> Proof:
        model, request, history, reply, tools_source = call
        last = history.turns[-1]
        encoder, (splices, openings, ranges) = self._prove(model, request, history)
        if len(ranges) != len(outline.images):
            raise AttributionError(AttributionFailure.IMAGES_UNPROVED)
        encoder.splice(last.output, encoder.cursor)
        spliced = {splice.sample for splice in splices}
        splices += [
            _locate(turn, encoder) for turn in history.turns[:-1] if turn.sample not in spliced
        ]
        splices.append(
            Splice(len(last.prompt), last.length, last.sample.message_index, last.sample)
        )
        nodes = _messages_up_to(reply)
        by_message = {splice.message: splice for splice in splices}
        # Edited reasoning leaves the rest of a reply what the model wrote.
        replies = {
            at: node.reply.sample
            for at, node in enumerate(nodes)
            if node.reply and node.key == node.reply.key and not node.reply.has_failed
        }
        replies |= {at: splice.sample for at, splice in by_message.items() if splice.is_whole}
        labels = TokenLabels(encoder, splices, replies)
        for (start, end), medium in zip(ranges, last.media, strict=True):
            labels.add_image(start, end, medium.message)
        labels.check()
        for at, node in enumerate(nodes):
            if node.is_edit and at in replies and at not in by_message:
                labels.disown_reasoning(at)

        def source_of(at: int | None, kind: SpanKind) -> str:
            if at is None:
                return tools_source
            if kind is SpanKind.REASONING:
                sample = by_message[at].sample if at in by_message else None
            else:
                sample = labels.replies.get(at)
            return (sample or nodes[min(at, len(nodes) - 1)].first).exchange.id

        outline.runs = Runs.of_flags(outline.runs.flags() | labels.flags(with_content=True))
        outline.spans = labels.spans(source_of)
        outline.images = _placed(outline.images, ranges)
        return Proof(call, outline, openings, nodes, encoder.rendering.terminators)

    def _tools_source(self, reply: Node) -> str:
        """Return the call since which a reply's conversation has had its tools."""
        tools, unknown = tools_of(reply.sample), []
        while reply not in self._tools_sources:
            unknown.append(reply)
            if reply.previous and tools_of(reply.previous.sample) == tools:
                reply = reply.previous
            else:
                self._tools_sources[reply] = reply.exchange.id
        self._tools_sources |= dict.fromkeys(unknown, self._tools_sources[reply])
        return self._tools_sources[reply]

    def _prove(
        self, model: ChatModel, request: JsonObject, history: History
    ) -> tuple[Encoder, Alignment]:
        """One rendering of the last prompt proves the earlier ones, which are its prefixes."""
        last, errors = history.turns[-1], []
        sampled_at = partial(self._sampled_at, last, set(history.turns))
        tried = set()
        for rendering in self._candidates(model, request, history):
            if isinstance(rendering, AttributionError):
                errors.append(rendering)
            elif rendering.text not in tried:
                tried.add(rendering.text)
                encoder = Encoder(rendering, model.vocabulary, self._encoded)
                try:
                    return encoder, align(encoder, last.prompt, sampled_at)
                except AttributionError as error:
                    errors.append(error)
            if errors[0].failure not in _GUESSED_WRONG:
                break
        raise errors[0]

    def _candidates(
        self, model: ChatModel, request: JsonObject, history: History
    ) -> Iterator[Rendering | AttributionError]:
        yield from self._renderings(model, request, history)
        samples = {turn.exchange.id: turn.sample for turn in self._turns}
        if anchors := anchors_of(history.turns[-1].sample, samples):
            requests = [
                *(self._tokenizers.applied_to(chat_request_of(a)) for a in anchors),
                request,
            ]
            guesses = (self._renderings(model, each, history) for each in requests)
            yield from map(stitch, zip(*guesses, strict=True))

    def _renderings(
        self, model: ChatModel, request: JsonObject, history: History
    ) -> Iterator[Rendering | AttributionError]:
        """Yield the likeliest rendering, then those that an engine's own settings could cause."""
        engine = history.turns[-1].exchange.engine
        began, ended = (moment_of(history.turns[at].exchange) for at in (0, -1))
        # The engine's time zone is unknown, and a history keeps the date on which it began.
        moments = [began, began - timedelta(hours=12), began + timedelta(hours=14), ended]
        by_date = {moment.date(): moment for moment in moments}
        engines = [engine] if engine_named(engine).gives_evidence else [*ENGINES]
        likeliest = _Guess(engines[0], began)
        guesses = [_Guess(name, began) for name in engines]
        guesses += [likeliest._replace(arguments=OPENAI_HARMONY)] * (model.native == "harmony")
        guesses += [
            likeliest._replace(arguments=PRESERVING),
            likeliest._replace(other_content_format=True),
        ]
        guesses += [_Guess(n, m) for d, m in by_date.items() if d != began.date() for n in engines]
        for guess in guesses:
            defaults = (guess.arguments or {}) | (self._tokenizers.chat_template_kwargs or {})
            try:
                renderer = model.renderer_for(
                    guess.engine,
                    request,
                    preserving=guess.arguments is PRESERVING,
                    other_content_format=guess.other_content_format,
                )
                yield renderer.render(request, defaults=defaults, now=guess.now)
            except AttributionError as error:
                yield error

    def _sampled_at(self, last: Turn, own: set[Turn], start: int) -> list[Turn]:
        candidates = self._by_start.get(start, [])
        return [turn for turn in candidates if turn in own] or [
            turn
            for turn in candidates
            if turn.exchange.model == last.exchange.model
            and turn.exchange.started_at <= last.exchange.started_at
            and starts_with(last.prompt, turn.prompt)
        ]


def _placed(
    images: list[RecordImage], ranges: Sequence[tuple[int | None, int | None]]
) -> list[RecordImage]:
    pairs = zip(images, ranges[: len(images)], strict=True)
    return [replace(image, start=start, end=end) for image, (start, end) in pairs]


def _messages_up_to(reply: Node) -> list[Node]:
    """Return a node for each message index. A prefill counts as part of its reply."""
    nodes: list[Node] = []
    for node in reversed([reply, *reply.ancestors()]):
        if node.is_sampled and node.sample.is_prefilled:
            del nodes[-1:]
        nodes.append(node)
    return nodes


def _locate(turn: Turn, encoder: Encoder) -> Splice:
    """Find the message for a generation that the template reproduced, but not as one whole turn."""
    _, starts, ends = encoder.tokens()
    start, end = starts[len(turn.prompt)], ends[turn.length - 1]
    for rendered in encoder.rendering.turns:
        if rendered.header_end <= end and start < rendered.end:
            return Splice(len(turn.prompt), turn.length, rendered.message, turn.sample)
    detail = "A sampled reply came back as part of another role's message."
    raise AttributionError(AttributionFailure.AMBIGUOUS_BOUNDARY, detail)
