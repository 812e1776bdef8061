"""Finding each item of a conversation, and the place where it first appeared.

Sources go by position and never by searching for text: two answers that both read "ok" are
different generations.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from tokentape.client.histories.shapes import Placed, Shape
from tokentape.client.histories.source import Source
from tokentape.engines.samples import Sample
from tokentape.model.exchange import Exchange, Generation, Protocol, Status
from tokentape.model.jsonio import as_object
from tokentape.tokenization.histories.tree import Tree, Turn


@dataclass(slots=True)
class Traced:
    items: list[Placed]
    unknown_start: str | None = None
    """The id of a response or conversation that comes first but was not captured."""


class Tracer:
    """Lays the items of one protocol along the conversation tree."""

    def __init__(self, shape: Shape, exchanges: Sequence[Exchange], tree: Tree) -> None:
        self._shape = shape
        self._exchanges = [e for e in exchanges if e.status is Status.COMPLETE]
        self.traced: dict[Sample, Traced] = {}
        """The conversation up to the end of each reply."""
        for sample, turn in tree.turns.items():
            senders = (node.first.sample for node in tree.nodes[sample].ancestors())
            closest = next((sender for sender in senders if sender != sample), None)
            self.traced[sample] = self._trace(turn, closest)

    def _trace(self, turn: Turn, closest: Sample | None) -> Traced:
        """`closest` is the earlier call that brought the last of its messages that are not new."""
        extended = turn.parent and turn.parent.sample
        if extended and extended.exchange is turn.exchange:
            traced = self.traced[extended]
        else:
            traced = self._context(*turn.sample)
            known = self.traced[extended] if extended else None
            if known and (added := self._added(known.items, traced.items)) is not None:
                traced = Traced(known.items + added, known.unknown_start)
            if closest in self.traced:
                self._take_sources(traced.items, self.traced[closest].items)
        return Traced(traced.items + self._shape.reply(*turn.sample), traced.unknown_start)

    def _context(self, exchange: Exchange, generation: Generation) -> Traced:
        """Return what precedes a generation: named responses, the request, earlier output."""
        items = self._items(exchange, until=generation)
        seen = {exchange}
        while name := _continued_name(exchange):
            earlier = self._named(name, exchange)
            if earlier is None or earlier in seen:
                return Traced(items, name)
            seen.add(exchange := earlier)
            items = self._items(exchange, until=None) + items
        return Traced(items)

    def _items(self, exchange: Exchange, until: Generation | None) -> list[Placed]:
        sent = enumerate(self._shape.sent(exchange))
        items = [(item, Source(exchange, request_index=index)) for index, item in sent]
        for generation in exchange.generations[: until.index if until else None]:
            if Sample(exchange, generation).is_chained:
                items += self._shape.reply(exchange, generation)
        return items

    def _named(self, name: str, later: Exchange) -> Exchange | None:
        before = (e for e in reversed(self._exchanges) if e.started_at < later.started_at)
        return next((e for e in before if name in (e.response_id, _conversation(e))), None)

    def _added(self, known: list[Placed], resent: list[Placed]) -> list[Placed] | None:
        """Return what a request adds to the conversation that it is known to extend.

        Agents drop, merge and split items as they resend them, but keep each of the model's turns.
        """
        shape, count = self._shape, len(known)
        if 0 < count <= len(resent) and shape.is_faithful(resent[count - 1][0], known[-1][0]):
            return resent[count:]
        replies, ends = len(self._reply_ends(known)), self._reply_ends(resent)
        return resent[ends[replies - 1] :] if 0 < replies <= len(ends) else None

    def _reply_ends(self, items: list[Placed]) -> list[int]:
        runs = groupby(range(len(items)), lambda at: self._shape.is_the_models(items[at][0]))
        return [max(run) + 1 for is_the_models, run in runs if is_the_models]

    def _take_sources(self, items: list[Placed], earlier: list[Placed]) -> None:
        """Give the items with which an earlier conversation also began the sources they had."""
        shape, at = self._shape, 0
        for first in earlier:
            if at == len(items):
                return
            item, source = items[at]
            if item is first[0] or shape.is_faithful(item, first[0]):
                if source.request_index is not None and source is not first[1]:
                    items[at] = (item, first[1])
                at += 1
            elif shape.has_same_answer(item, first[0]):
                at += 1
            elif first[0].get("type") != "reasoning":  # That may be dropped.
                return


def _conversation(exchange: Exchange) -> object:
    conversation = as_object(exchange.request).get("conversation")
    return conversation.get("id") if isinstance(conversation, dict) else conversation


def _continued_name(exchange: Exchange) -> str | None:
    name = as_object(exchange.request).get("previous_response_id") or _conversation(exchange)
    return str(name) if name and exchange.protocol is Protocol.RESPONSES else None
