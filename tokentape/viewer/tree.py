"""A trajectory as a tree of conversations: the main one, and what branches off it."""

from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from tokentape.model.exchange import Exchange
from tokentape.viewer.steps import LinkedSteps, Step
from tokentape.viewer.text import words

_SIDE_CALL, _SUB_AGENT, _SEPARATE = "Side call", "Sub-agent", "Separate conversation"


@dataclass(slots=True, eq=False)
class Branch:
    """A run of steps that leaves its parent after `shared` steps of the conversation."""

    number: int
    label: str
    steps: list[Step]
    parent: "Branch | None" = field(default=None, repr=False)
    shared: int = 0
    children: list["Branch"] = field(default_factory=list, repr=False)

    @property
    def conversation(self) -> list[Step]:
        return (self.parent.conversation[: self.shared] if self.parent else []) + self.steps

    @property
    def calls(self) -> int:
        return sum(step.is_reply for step in self.steps)

    @property
    def opening(self) -> str:
        """A few words to tell it from its neighbours."""
        return next(filter(None, (s.excerpt for s in self.steps if s.role != "system")), "")

    @property
    def is_aside(self) -> bool:
        """Whether it ran beside its parent, as a sub-agent does, and not in place of a turn."""
        return self.label.startswith((_SIDE_CALL, _SUB_AGENT, _SEPARATE))

    @property
    def place(self) -> int:
        """How many of the parent's messages come before it. For an aside, time decides."""
        if not (self.parent and self.is_aside):
            return self.shared
        earlier = bisect_right(self.parent.steps, _began(self.steps[0]), key=_began)
        return self.parent.shared + earlier

    def walk(self) -> Iterator["Branch"]:
        yield self
        for child in self.children:
            yield from child.walk()


def grow_tree(exchanges: Sequence[Exchange]) -> Branch | None:
    """Return the main conversation, from which all others hang. `exchanges` are oldest first."""
    roots = LinkedSteps(exchanges).roots
    if not roots:
        return None
    first = max(roots, key=_weight)
    main = Branch(1, "Main conversation", _heaviest_way(first))
    branches = [main]
    for branch in branches:
        forks = [(0, roots, first)] if branch is main else []
        forks += [
            (place, step.children, kept)
            for place, (step, kept) in enumerate(
                zip(branch.steps, branch.steps[1:], strict=False), branch.shared + 1
            )
        ]
        for shared, ways, kept in forks:
            for way in ways:
                if way is not kept:
                    child = Branch(0, _label(way, kept), _heaviest_way(way), branch, shared)
                    branch.children.append(child)
        branch.children.sort(key=lambda child: _began(child.steps[0]))
        branches += branch.children
    for number, branch in enumerate(main.walk(), 1):
        branch.number = number
    return main


def _began(step: Step) -> int:
    return step.exchange.started_at


def _weight(step: Step) -> tuple[bool, bool, int, int]:
    """Of equals, a later draw replaced an earlier one, but an earlier conversation comes first."""
    exchange = step.exchange
    order = exchange.started_at if step.is_reply else -exchange.started_at
    return not exchange.purpose, not exchange.thread, step.turns, order


def _heaviest_way(step: Step) -> list[Step]:
    way = [step]
    while way[-1].children:
        way.append(max(way[-1].children, key=_weight))
    return way


def _task(root: Step) -> Hashable:
    return next((step.gist for step in _heaviest_way(root) if step.role == "user"), root)


def _label(step: Step, kept: Step) -> str:
    exchange = step.exchange
    if step.has_failed:
        return "Failed call"
    if exchange.purpose and exchange.purpose != kept.exchange.purpose:
        return f"{_SIDE_CALL}: {words(exchange.purpose)}"
    if exchange.thread and exchange.thread != kept.exchange.thread:
        return _SUB_AGENT
    if step.is_reply and kept.is_reply:
        if exchange is kept.exchange:
            return "Other choice"
        return "Retry" if exchange.started_at > kept.exchange.started_at else "Earlier attempt"
    if step.parent is None and step.role == "system" and _task(step) == _task(kept):
        return "Other system text"
    before = step.parent
    while before and before.role != "assistant":
        before = before.parent
    return "Branch" if before else _SEPARATE
