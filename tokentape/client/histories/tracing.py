"""Finding each item of a conversation, and the place where it first appeared.

Sources go by position and never by searching for text: two answers that both read "ok" are
different draws.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

from tokentape.client.histories.shapes import Placed, Shape
from tokentape.client.histories.source import Source
from tokentape.model.exchange import Exchange, Generation, Protocol, Status
from tokentape.model.jsonio import as_object


@dataclass(slots=True)
class _Position:
    """The place after some items. Conversations that begin alike share their positions."""

    first_seen: list[Placed] = field(default_factory=list)
    following: dict[str | None, "_Position"] = field(default_factory=dict)


@dataclass(slots=True)
class Traced:
    items: list[Placed]
    unknown_start: str | None = None
    """The id of a response or conversation that comes first but was not captured."""


class Tracer:
    """Traces the histories of one model in one protocol, which must be given in their order."""

    def __init__(self, shape: Shape, exchanges: Sequence[Exchange]) -> None:
        self._shape = shape
        self._exchanges = [e for e in exchanges if e.status is Status.COMPLETE]
        self._start = _Position()

    def trace(self, turns: Sequence[tuple[Exchange, Generation]]) -> Traced:
        traced = Traced([])
        for number, (exchange, generation) in enumerate(turns):
            if not number or turns[number - 1][0] is not exchange:
                context = self._context(exchange, generation)
                added = self._added(traced.items, context.items) if number else None
                traced = (
                    context if added is None else Traced(traced.items + added, traced.unknown_start)
                )
            traced.items += self._shape.reply(exchange, generation)
        traced.items = self._with_first_sources(traced.items)
        return traced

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
        if exchange.protocol is Protocol.RESPONSES:
            for generation in exchange.generations[: until.index if until else None]:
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

    def _with_first_sources(self, items: list[Placed]) -> list[Placed]:
        position, found = self._start, []
        for item, source in items:
            body, _ = self._shape.gist(item)
            after = position.following.setdefault(body, _Position())
            seen = (s for first, s in after.first_seen if self._shape.is_faithful(item, first))
            first_source = None if source.request_index is None else next(seen, None)
            if first_source is None:
                after.first_seen.append((item, source))
            found.append((item, first_source or source))
            # Reasoning may be dropped, so it gives the items after it no other position.
            position = position if body is None else after
        return found


def _conversation(exchange: Exchange) -> object:
    conversation = as_object(exchange.request).get("conversation")
    return conversation.get("id") if isinstance(conversation, dict) else conversation


def _continued_name(exchange: Exchange) -> str | None:
    name = as_object(exchange.request).get("previous_response_id") or _conversation(exchange)
    return str(name) if name and exchange.protocol is Protocol.RESPONSES else None
