"""A trajectory's conversation tree, which records, splits, spans and the viewer all read.

A generation *extends* another if all of that one was its context. Ids decide this wherever they
exist, and each chain of such turns is a history. The messages hang on the same tree, in `nodes`.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tokentape.engines.samples import Sample, samples_of
from tokentape.model import jsonio
from tokentape.model.arrays import starts_with
from tokentape.model.exchange import NO_IDS, Exchange, Status, TokenIds
from tokentape.model.images import Medium, media_of
from tokentape.model.jsonio import as_object
from tokentape.model.messages import TEMPLATE_FIELDS, Strictness, message_key, text_of
from tokentape.model.record import RecordGeneration
from tokentape.tokenization.histories.nodes import Linker, Node

_EMPTY = np.empty(0, np.int32)


@dataclass(slots=True, eq=False)
class Turn:
    """A generation that an agent received. Its ids are empty unless they are exact."""

    sample: Sample
    prompt: TokenIds = field(default_factory=_EMPTY.view)
    output: TokenIds = field(default_factory=_EMPTY.view)
    parent: "Turn | None" = None
    """The turn that it extends."""
    is_continued: bool = False
    media: list[Medium] = field(default_factory=list)

    @property
    def exchange(self) -> Exchange:
        return self.sample.exchange

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    def rendered_as(self, ids: TokenIds, placed: RecordGeneration) -> "Turn":
        """Return it with the ids that it has in a record which we rendered."""
        return replace(self, prompt=ids[: placed.start], output=ids[placed.start : placed.end])


@dataclass(slots=True, eq=False)
class History:
    """The turns of one record. It shares those before `first_own` with an earlier history."""

    turns: list[Turn]
    first_own: int = 0

    @property
    def id(self) -> str:
        """Stays the same while the history grows, and whenever it is derived again."""
        return self.turns[self.first_own].sample.record_id

    @property
    def samples(self) -> list[Sample]:
        return [turn.sample for turn in self.turns]

    @property
    def exact_part(self) -> "History | None":
        """Turns without ids only ever follow those with ids."""
        if self.turns[-1].length:
            return self
        exact = [turn for turn in self.turns if turn.length]
        return History(exact, self.first_own) if len(exact) > self.first_own else None

    def marked(self, generations: list[RecordGeneration]) -> list[RecordGeneration]:
        """Return the generations, trained but for those that an earlier record holds."""
        shared = {(exchange.id, g.index) for exchange, g in self.samples[: self.first_own]}
        return [replace(g, trained=(g.exchange_id, g.index) not in shared) for g in generations]


class Tree:
    def __init__(self, exchanges: Iterable[Exchange]) -> None:
        in_order = sorted(exchanges, key=lambda e: (e.started_at, e.ended_at, e.id))
        self.samples = [sample for exchange in in_order for sample in samples_of(exchange)]
        """Oldest first, those of failed calls too."""
        self.turns = {sample: turn for sample in self.samples if (turn := _turn_of(sample))}
        _read_media(self.turns.values())
        self._history_of: dict[Turn, History] = {}
        self._link_by_ids([turn for turn in self.turns.values() if turn.length])
        if len(self._history_of) < len(self.turns):
            self._link_by_text()
        self.histories = [
            history
            for turn in self.turns.values()
            if (history := self._history_of[turn]).turns[history.first_own] is turn
        ]
        """In the order in which they began."""

    @cached_property
    def nodes(self) -> dict[Sample, Node]:
        """Each reply's place among the messages. This parses the requests."""
        linker = Linker()
        for sample in self.samples:
            turn = self.turns.get(sample)
            linker.add(sample, turn.parent.sample if turn and turn.parent else None)
        return linker.replies

    def replaced_turns(self) -> set[Turn]:
        """Return the turns that nothing continues, and for which a resent call's draw stands."""
        exact = [turn for turn in self.turns.values() if turn.length]
        continued = {turn.exchange.parent_id for turn in exact}
        by_length = defaultdict(list)
        for turn in exact:
            by_length[len(turn.prompt)].append(turn)

        def use(turn: Turn) -> int:
            return 2 if turn.is_continued else int(turn.exchange.id in continued)

        def replaces(other: Turn, turn: Turn) -> bool:
            # Equal draws cannot be told apart, so the one that is continued stands for both.
            if use(other) > use(turn) and np.array_equal(other.output, turn.output):
                return _repeats(other, turn) or _repeats(turn, other)
            return not use(turn) and _repeats(other, turn)

        return {
            turn
            for turn in exact
            if not turn.is_continued
            and any(replaces(other, turn) for other in by_length[len(turn.prompt)])
        }

    def _link_by_ids(self, turns: list[Turn]) -> None:
        lengths = np.array([turn.length for turn in turns], np.int64)
        last_ids = np.array([turn.output[-1] for turn in turns], np.int32)
        for position, turn in enumerate(turns):
            fitting = np.flatnonzero(lengths[:position] <= len(turn.prompt))
            fitting = fitting[turn.prompt[lengths[fitting] - 1] == last_ids[fitting]]
            best = None
            # The longest, and of equals the first that nothing continues yet, or its last retry.
            for at in fitting[np.argsort(-lengths[fitting], kind="stable")]:
                other = turns[at]
                if best is not None and other.length < best.length:
                    break
                is_better = best is None or (
                    not other.is_continued and (best.is_continued or _repeats(other, best))
                )
                if is_better and extends(turn, other):
                    best = other
            self._attach(turn, best)

    def _link_by_text(self) -> None:
        earlier: dict[Turn, _Transcript] = {}
        for turn in self.turns.values():
            text = _Transcript.of(turn.sample)
            if turn not in self._history_of:
                parents = (other for other, its in earlier.items() if text.extends(its))
                ranks = {p: (len(earlier[p].whole), not p.is_continued) for p in parents}
                self._attach(turn, max(ranks, key=ranks.__getitem__, default=None))
            earlier[turn] = text

    def _attach(self, turn: Turn, parent: Turn | None) -> None:
        if parent and not parent.is_continued:
            history, parent.is_continued = self._history_of[parent], True
        else:
            turns = self._history_of[parent].turns if parent else []
            shared = turns[: turns.index(parent) + 1] if parent else []
            history = History(shared, len(shared))
        history.turns.append(turn)
        turn.parent, self._history_of[turn] = parent, history


def extends(turn: Turn, earlier: Turn) -> bool:
    """Whether `turn` was sampled with all of `earlier` as its context.

    Ids count, and not text: that can tokenize differently, and training on the other spelling
    would be off-policy. Media count too, since all images of one size have the same ids.
    """
    return (
        turn.exchange.model == earlier.exchange.model
        and (turn.exchange is not earlier.exchange or turn.sample.is_chained)
        and np.array_equal(turn.prompt[len(earlier.prompt) : earlier.length], earlier.output)
        and starts_with(turn.prompt, earlier.prompt)
        and earlier.media == media_before(turn, earlier)
    )


def media_before(turn: Turn, earlier: Turn) -> list[Medium]:
    """Return a turn's media in as many messages as an earlier one was asked with."""
    if not (turn.media and earlier.sample.has_chat_form):
        return turn.media[: len(earlier.media)]
    count = len(earlier.sample.messages)
    return [medium for medium in turn.media if medium.message < count]


def tools_of(sample: Sample) -> bytes:
    """Return the tools as the engine shows them. Key order reaches the prompt, so it counts."""
    return jsonio.dumps(sample.engine.preprocessing.tools(sample.exchange.chat_request) or None)


def template_of(sample: Sample) -> list[Any]:
    return [sample.exchange.chat_request.get(name) or None for name in TEMPLATE_FIELDS]


class _Transcript(NamedTuple):
    """What stands in for a turn's ids where it has none."""

    sample: Sample
    settings: object
    asked: Sequence[Any]
    whole: Sequence[Any]

    @classmethod
    def of(cls, sample: Sample) -> "_Transcript":
        model = sample.exchange.model
        if not sample.is_raw:
            messages = map(as_object, [*sample.messages, sample.reply])
            whole = [message_key(message, Strictness.VERBATIM) for message in messages]
            return cls(sample, (model, tools_of(sample), template_of(sample)), whole[:-1], whole)
        if isinstance(prompt := sample.raw_prompt, str):
            return cls(sample, model, prompt, prompt + text_of(sample.reply))
        return cls(sample, object(), "", "")

    def extends(self, other: "_Transcript") -> bool:
        if self.settings != other.settings or self.asked[: len(other.whole)] != other.whole:
            return False
        served, before = self.sample.generation.prompt_token_ids, other.sample.generation
        if served is None or before.prompt_token_ids is None:
            return self.sample.exchange is not other.sample.exchange
        known = [ids for ids in (before.prompt_token_ids, before.token_ids) if ids is not None]
        return starts_with(served, np.concatenate(known))


def _turn_of(sample: Sample) -> Turn | None:
    exchange, generation = sample
    if exchange.status is not Status.COMPLETE or not exchange.generations:
        return None
    prompt, output = generation.prompt_token_ids, generation.token_ids
    if generation.has_exact_ids and prompt is not None and output is not None:
        return Turn(sample, prompt, output)
    return Turn(sample) if generation.evidence_problem in (*NO_IDS, None) else None


def _read_media(turns: Iterable[Turn]) -> None:
    """Where a request only adds to one without media, what it repeats is not looked through."""
    plain: list[Any] = []
    for turn in turns:
        messages = [] if turn.sample.is_raw else turn.sample.messages
        if not plain or messages[: len(plain)] != plain or media_of(messages[len(plain) :]):
            turn.media = turn.sample.media
        plain = [] if turn.media else messages


def _repeats(later: Turn, turn: Turn) -> bool:
    one, other = later.exchange, turn.exchange
    return (
        one.started_at >= other.ended_at
        and one is not other
        and (one.model, one.thread, one.sampling) == (other.model, other.thread, other.sampling)
        and np.array_equal(later.prompt, turn.prompt)
        and later.media == turn.media
    )
