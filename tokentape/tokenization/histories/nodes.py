"""The messages of the conversation tree, each standing once under the messages before it.

An agent that edits earlier context sends the later messages again under it. Each such copy leads
back to where its text first appeared, and a reply that was changed leads to the one sampled.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice, zip_longest
from typing import Any

from tokentape.engines.samples import Sample
from tokentape.model.exchange import Exchange, Status
from tokentape.model.jsonio import JsonObject, as_object
from tokentape.model.messages import (
    MessageKey,
    Strictness,
    calls_of,
    is_copy,
    looks_random,
    message_key,
    names_called,
    reasoning_in,
    text_of,
)

# A caller can write "OK." too, but not a text of this length by chance.
_DISTINCTIVE_LENGTH = 40
# A game repeats a few replies for thousands of turns, so only the newest are compared.
_CANDIDATES = 32


@dataclass(slots=True, eq=False, repr=False)
class Node:
    message: JsonObject
    sample: Sample
    """The generation that wrote it, or else the first that was asked with it in this place."""
    parent: "Node | None"
    is_sampled: bool = False
    copies: "Node | None" = None
    """Where the same text first appeared, under other messages."""
    reply: "Node | None" = None
    """The sampled reply that it is, copies or stands in place of."""
    resent: JsonObject | None = None
    """How the agent last spelled it, which may be without its reasoning."""
    key: MessageKey = field(init=False)
    depth: int = field(init=False)
    last_reply: "Node | None" = field(init=False)
    """The nearest node above that has a `reply`."""

    def __post_init__(self) -> None:
        parent = self.parent
        self.key = message_key(self.message, Strictness.CONTENT)
        self.depth = parent.depth + 1 if parent else 0
        self.last_reply = parent and (parent if parent.reply else parent.last_reply)

    @property
    def exchange(self) -> Exchange:
        return self.sample.exchange

    @property
    def has_failed(self) -> bool:
        return self.exchange.status is not Status.COMPLETE

    @property
    def first(self) -> "Node":
        return self.copies or self

    @property
    def is_edit(self) -> bool:
        return self.reply is not None and self.reply is not self.first

    @property
    def previous(self) -> "Node | None":
        """The sampled reply that its conversation went on from."""
        return self.last_reply and self.last_reply.reply

    def ancestors(self) -> Iterator["Node"]:
        """Yield the messages before it, the nearest first."""
        node = self
        while node.parent:
            yield (node := node.parent)


def fork(one: Node, other: Node) -> tuple[Node | None, Node | None]:
    """Return the first message of each that the other lacks. None if it has no such message."""
    ends: list[Node | None] = [one, other]
    firsts: list[Node | None] = [None, None]
    while ends[0] is not ends[1]:
        depths = [node.depth if node else -1 for node in ends]
        side = depths.index(max(depths))
        node = firsts[side] = ends[side]
        ends[side] = node and node.parent
    return firsts[0], firsts[1]


_ByTrait = dict[Hashable, list[Node]]


class Linker:
    """Takes a trajectory's generations, oldest first."""

    def __init__(self) -> None:
        self.replies: dict[Sample, Node] = {}
        self._children: dict[tuple[Node | None, MessageKey], list[Node]] = defaultdict(list)
        self._by_trait: _ByTrait = defaultdict(list)
        # The last request that was followed from its start, and each message's possible nodes.
        self._sent: list[Any] = []
        self._places: list[list[Node]] = []
        self._received: list[Node] = []

    def add(self, sample: Sample, extended: Sample | None) -> None:
        messages = sample.messages
        if extended and _stands_for_its_message(extended, messages):
            # The model read the sampled turns, whatever the agent sent in their place.
            places, rest = [self.replies[extended]], messages[extended.message_index + 1 :]
            places = [places, *self._follow_all(places, rest, sample)][-1]
        else:
            del self._places[_shared_length(self._sent, messages) :]
            self._sent, places = messages, self._places[-1] if self._places else []
            self._places += self._follow_all(places, messages[len(self._places) :], sample)
            places = self._places[-1] if self._places else []
        node = Node(sample.reply, sample, places[0] if places else None, is_sampled=True)
        self.replies[sample] = node.reply = node
        if not sample.is_prefilled:  # It would come back as one message with its beginning.
            self._file(node)
            self._received += [] if node.has_failed else [node]
        # A message's source is not a call that failed, if another has sent it too.
        for before in () if node.has_failed else node.ancestors():
            if before.is_sampled or not (before.has_failed or before.sample == sample):
                break
            before.sample = sample

    def _follow_all(self, places: list[Node], rest: list[Any], sample: Sample) -> list[list[Node]]:
        messages = [as_object(message) for message in rest]
        # Of equal replies, the likeliest is as far from the newest as this one is from the end.
        count = sum(message.get("role") == "assistant" for message in messages)
        newest = self._received[max(len(self._received) - count, 0) :]
        due = chain([None] * (count - len(newest)), newest)
        return [places := self._follow(places, message, sample, due) for message in messages]

    def _follow(
        self, places: list[Node], message: JsonObject, sample: Sample, due: Iterator[Node | None]
    ) -> list[Node]:
        """Return the nodes that a message may be, best first. Equal replies make it several."""
        node = Node(message, sample, places[0] if places else None)
        parents: list[Node] | list[None] = places or [None]
        same = [child for parent in parents for child in self._children.get((parent, node.key), ())]
        if node.key.role == "assistant":
            same = [child for child in same if is_copy(message, child.message, Strictness.CONTENT)]
            if len(same) > 1:
                same = [c for c in same if is_copy(message, c.message, Strictness.ANSWER)] or same
            linked = sample.exchange.parent_id
            same.sort(
                key=lambda c: (not c.has_failed, c.is_sampled, c.exchange.id == linked, _began(c)),
                reverse=True,
            )
            likeliest = next(due, None)
            if same:
                same[0].resent = message
            else:
                _Search(node, self._by_trait, likeliest).link()
        if not same:
            self._file(node)
        return same or [node]

    def _file(self, node: Node) -> None:
        self._children[node.parent, node.key].append(node)
        is_own = node.copies is None and not (node.is_sampled and node.has_failed)
        for trait in (node.key, *_traits(node)) if node.key.role == "assistant" and is_own else ():
            self._by_trait[trait].append(node)


class _Search:
    """Looks for what an assistant message that is new in its place copies or replaces."""

    def __init__(self, node: Node, by_trait: _ByTrait, due: Node | None) -> None:
        """`due` is tried first, if it has the same text."""
        self._node, self._by_trait = node, by_trait
        self._due = (
            {t: [due] for t in (due.key, *_traits(due))} if due and due.key == node.key else {}
        )
        self._named = {n.reply for n in by_trait.get(("call ids", _call_ids(node)), ())} - {None}

    def link(self) -> None:
        node, traits = self._node, list(_traits(self._node))
        found = node.copies = next((n for trait in traits for n in self._copies(trait)), None)
        for trait in traits:
            replies = (n for n in self._sharing(trait) if n.reply)
            found = found or max(replies, key=self._likeness, default=None)
        if not node.copies and found and (dropped := found.reply):
            # A sliding window moves a later reply into the place of one that it has dropped.
            moved = (n for n in self._copies(node.key) if dropped in _earlier_replies(n))
            node.copies = next(moved, None)
        if found := node.copies or found:
            node.reply = found.reply
            # What led up to it there may have come along.
            for ours, theirs in zip(node.ancestors(), found.ancestors(), strict=False):
                if ours.sample != node.sample or ours.key.role == "assistant":
                    break
                if ours.key == theirs.key:
                    ours.copies = theirs.first

    def _sharing(self, trait: Hashable) -> Iterator[Node]:
        nodes = chain(self._due.get(trait, ()), reversed(self._by_trait.get(trait, ())))
        return islice(filter(self._is_free, nodes), _CANDIDATES)

    def _copies(self, trait: Hashable) -> Iterator[Node]:
        equal = (n for n in self._sharing(trait) if n.key == self._node.key)
        return (n for n in equal if is_copy(self._node.message, n.message, Strictness.CONTENT))

    def _likeness(self, other: Node) -> tuple[bool, bool]:
        node = self._node
        return other.key == node.key, names_called(other.message) == names_called(node.message)

    def _is_free(self, other: Node) -> bool:
        """A reply stands once in a conversation, so the agent has written any repeat."""
        reply, previous = other.reply, self._node.previous
        is_later = not (reply and previous) or _began(reply) > _began(previous)
        return (is_later or reply not in self._above) and (not self._named or reply in self._named)

    @cached_property
    def _above(self) -> set[Node]:
        return {before.reply for before in self._node.ancestors() if before.reply}


def _traits(node: Node) -> Iterator[Hashable]:
    """Yield what an assistant message is recognized by in another place, the surest first.

    Equal text proves nothing by itself, since a caller can write it too.
    """
    key, before, ids = node.key, node.parent and node.parent.key, _call_ids(node)
    if any(map(looks_random, ids)):
        yield "call ids", ids
    yield "place", node.previous, before
    if node.previous:
        yield "text after the same reply", key, node.previous
    yield "text after the same message", key, before
    if above := node.parent and node.parent.parent:
        yield "text after an edited message", key, above
    if reasoning := reasoning_in(node.message):
        yield "reasoning", reasoning
    if any(ids) or len(key.text) >= _DISTINCTIVE_LENGTH:
        yield "text", key, ids


def _call_ids(node: Node) -> tuple[str, ...]:
    return tuple(str(call.get("id") or "") for call in calls_of(node.message))


def _earlier_replies(node: Node) -> Iterator[Node]:
    while previous := node.previous:
        yield (node := previous)


def _stands_for_its_message(extended: Sample, messages: list[Any]) -> bool:
    """Whether a reply whose ids a prompt holds is all of its turn there."""
    at = extended.message_index
    message = as_object(messages[at]) if 0 <= at < len(messages) else {}
    sent, sampled = text_of(message).strip(), text_of(extended.reply).strip()
    is_written_on = len(sent) > len(sampled) and sent.startswith(sampled)
    return message.get("role") == "assistant" and not is_written_on


def _shared_length(one: list[Any], other: list[Any]) -> int:
    if one == other[: len(one)]:  # Most calls repeat the one before, with the very same objects.
        return len(one)
    pairs = enumerate(zip_longest(one, other, fillvalue=object()))
    return next(at for at, (ours, theirs) in pairs if ours != theirs)


def _began(node: Node) -> int:
    return node.exchange.started_at
