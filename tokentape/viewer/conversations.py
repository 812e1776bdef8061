"""A trajectory as people read it: the main conversation, and what branches off it."""

from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, takewhile

from tokentape.engines.samples import samples_of
from tokentape.model import jsonio
from tokentape.model.exchange import Exchange, Status
from tokentape.model.images import bytes_in, is_data_url, media_of, sha256_of
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.model.messages import (
    calls_of,
    name_and_arguments,
    reasoning_in,
    reasoning_of,
    text_of,
)
from tokentape.tokenization.histories.nodes import Node
from tokentape.tokenization.histories.tree import Tree
from tokentape.viewer.text import indented, words

_ENDINGS = {
    Status.ABORTED: "The engine aborted the generation.",
    Status.DISCONNECTED: "The agent hung up before the reply ended.",
}
_EXCERPT_CHARACTERS = 160


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str | None
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Picture:
    sha256: str


@dataclass(slots=True, eq=False)
class Step:
    """A message as it is shown. An edited reply follows the reply that it replaced."""

    node: Node
    parent: "Step | None" = field(default=None, repr=False)
    children: list["Step"] = field(default_factory=list, repr=False)
    turns: int = 0
    """The assistant's turns from here down. Following the most keeps the tree shallow."""
    onward: "Step | None" = field(default=None, repr=False)
    """The child with which its conversation goes on. The others branch off."""

    @property
    def message(self) -> JsonObject:
        return self.node.message

    @property
    def exchange(self) -> Exchange:
        return self.node.exchange

    @property
    def role(self) -> str:
        return str(self.message.get("role") or "no role")

    @property
    def heading(self) -> str:
        return "tool result" if self.role == "tool" else self.role

    @property
    def text(self) -> str:
        """The content. An image or a file stands as its kind."""
        return "\n".join(map(_spelled, self._parts))

    @property
    def content(self) -> list[str | Picture]:
        """The same in order, with each image whose bytes are stored as a picture."""
        found: list[str | Picture] = []
        for part in self._parts:
            media = media_of([{"content": [part]}])
            if media and (data := bytes_in(media[0].url)):
                found.append(Picture(sha256_of(data)))
            elif found and isinstance(found[-1], str):
                found[-1] += f"\n{_spelled(part)}"
            else:
                found.append(_spelled(part))
        return found

    @property
    def _parts(self) -> list[JsonObject]:
        whole = text_of(self.message) if isinstance(self.message.get("content"), str) else ""
        return objects(self.message.get("content")) or [
            {"text": whole or self.message.get("refusal") or ""}
        ]

    @property
    def reasoning(self) -> str:
        return reasoning_of(self.message).strip("\n")

    @property
    def tool_calls(self) -> list[ToolCall]:
        found = []
        for call in calls_of(self.message):
            name, arguments = name_and_arguments(call)
            found.append(ToolCall(call.get("id"), name, _readable(indented(arguments or ""))))
        return found

    @property
    def has_failed(self) -> bool:
        return self.node.is_sampled and self.exchange.status is not Status.COMPLETE

    @property
    def origin(self) -> str:
        """How an assistant's message differs from what was sampled or read in this place."""
        node, reply = self.node, self.node.reply
        if reply is None:
            return "sent by the agent, not sampled here" if self.role == "assistant" else ""
        if node.is_edit:
            return "as the agent changed it"
        notes = [] if node.is_sampled else ["sampled under an earlier context"]
        resent = node.resent or node.message
        if reasoning_in(reply.message) and not reasoning_in(resent):
            notes.append("sent back without its reasoning")
        text, echo = text_of(reply.message), text_of(resent)
        if text != echo and text.strip() == echo.strip() != "":
            notes.append("sent back with other whitespace")
        sampled, sent = ([*map(name_and_arguments, calls_of(m))] for m in (reply.message, resent))
        return ", ".join(notes + ["sent back with its arguments respelled"] * (sampled != sent))

    @property
    def failure(self) -> str:
        return failure_of(self.exchange) if self.has_failed else ""

    @property
    def turn_reward(self) -> float | None:
        reply = self.node.reply
        return reply.exchange.reward if reply and not self.node.is_edit else None

    @property
    def outcome(self) -> str:
        """How the call ended. A stream that broke off has the HTTP status 200, which misleads."""
        status, code = self.exchange.status, self.exchange.http_status or 0
        return f"{status} {code}" if code >= 300 else status

    @property
    def excerpt(self) -> str:
        """One short line. Agents put their own notes in the parts before the user's words."""
        parts = [part for part in objects(self.message.get("content")) if "text" in part]
        calls = (f"{call.name} {call.arguments}" for call in self.tool_calls)
        texts = [self.failure, str(parts[-1]["text"]) if parts else self.text, *calls]
        found = next(filter(None, map(str.strip, [*texts, self.reasoning])), "")
        return " ".join(found[:_EXCERPT_CHARACTERS].split())


def failure_of(call: Exchange) -> str:
    """Return what the proxy or the engine said went wrong."""
    return call.error or _ENDINGS.get(call.status) or indented(call.response or "")


def task_of(exchanges: Sequence[Exchange]) -> str:
    """Return an excerpt of what was asked in the first of these calls that is no side call."""
    asked = (
        Step(Node(as_object(message), sample, None))
        for exchange in sorted(exchanges, key=lambda exchange: bool(exchange.purpose))
        for sample in samples_of(exchange)
        for message in reversed(sample.messages)
    )
    return next((step.excerpt for step in asked if step.role in ("user", "prompt")), "")


def _spelled(part: JsonObject) -> str:
    """An address is shown, and never fetched."""
    urls = (medium.url for medium in media_of([{"content": [part]}]))
    address = "".join(f" {url}" for url in urls if url and not is_data_url(url))
    return str(part.get("text", f"[{part.get('type')}{address}]"))


def _readable(arguments: str) -> str:
    """Keep arguments as they were written, unless that would put a whole file on one line."""
    values = jsonio.load_object(arguments) or {}
    if not any(isinstance(value, str) and "\n" in value for value in values.values()):
        return arguments
    texts = {name: indented(value) for name, value in values.items()}
    return "\n".join(
        name + (":\n" if "\n" in text else ": ") + text for name, text in texts.items()
    )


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
        return sum(step.node.is_sampled for step in self.steps)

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


def main_conversation(exchanges: Sequence[Exchange]) -> Branch | None:
    """Return the branch from which all others hang."""
    roots = _roots(Tree(exchanges))
    if not roots:
        return None
    first = _main_way(roots)
    main = Branch(1, "Main conversation", _way_down(first))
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
                    child = Branch(0, _label(way, kept), _way_down(way), branch, shared)
                    branch.children.append(child)
        branch.children.sort(key=lambda child: _began(child.steps[0]))
        branches += branch.children
    for number, branch in enumerate(main.walk(), 1):
        branch.number = number
    return main


def ending_of(tree: Branch) -> Branch:
    """Return the conversation that has the rollout's last reply, side calls apart."""
    replies = (
        ((not step.exchange.purpose, not step.has_failed, _began(step)), branch)
        for branch in tree.walk()
        for step in branch.steps
        if step.node.is_sampled
    )
    return max(replies, key=lambda reply: reply[0], default=(None, tree))[1]


def _roots(tree: Tree) -> list[Step]:
    steps: dict[Node | None, Step] = {}
    for reply in tree.nodes.values():
        unseen = takewhile(lambda node: node not in steps, chain([reply], reply.ancestors()))
        for node in reversed(list(unseen)):
            after, replaced = steps.get(node.parent), steps.get(node.reply)
            if node.is_edit and replaced and replaced.parent is after and not replaced.children:
                after = replaced
            steps[node] = Step(node, after)
            if after:
                after.children.append(steps[node])
    for step in reversed(steps.values()):
        step.turns = sum(child.turns for child in step.children)
        step.turns += step.role == "assistant" and not step.has_failed
        step.onward = _main_way(step.children) if step.children else None
    return [step for step in steps.values() if step.parent is None]


def _began(step: Step) -> int:
    return step.exchange.started_at


def _weight(step: Step) -> tuple[bool, bool, int, int]:
    """Of equals, a later reply replaced an earlier one, but an earlier conversation comes first."""
    exchange = step.exchange
    order = exchange.started_at if step.node.is_sampled else -exchange.started_at
    return not exchange.purpose, not exchange.thread, step.turns, order


def _main_way(ways: Sequence[Step]) -> Step:
    """The longest, unless another has handed work to it."""
    longest = max(ways, key=_weight)
    planners = (
        way
        for way in ways
        if _began(way) < _began(longest)
        and _weight(way)[:2] == _weight(longest)[:2]
        and _delegates(way, longest)
    )
    return min(planners, key=_began, default=longest)


def _delegates(outer: Step, inner: Step) -> bool:
    """Whether one conversation began before another and went on after it, as a planner does.

    So does a simulated user, but that one speaks in between, and calls no tool to start the other.
    """
    own = _replies(outer)
    if len(own) < 2 or not (work := _replies(inner)):
        return False
    place, end = bisect_right(own, _began(work[0]), key=_began), _began(work[-1])
    if not 0 < place < len(own) or _began(own[-1]) <= end:
        return False
    return _began(own[place]) > end or bool(calls_of(own[place - 1].message))


def _replies(start: Step) -> list[Step]:
    return [step for step in _way_down(start) if step.node.is_sampled]


def _way_down(step: Step) -> list[Step]:
    way = [step]
    while onward := way[-1].onward:
        way.append(onward)
    return way


def _task(root: Step) -> Hashable:
    return next((step.node.key for step in _way_down(root) if step.role == "user"), root)


def _label(step: Step, kept: Step) -> str:
    exchange = step.exchange
    if step.has_failed:
        return "Failed call"
    if exchange.purpose and exchange.purpose != kept.exchange.purpose:
        return f"{_SIDE_CALL}: {words(exchange.purpose)}"
    if exchange.thread and exchange.thread != kept.exchange.thread:
        return _SUB_AGENT
    if step.node.is_sampled and kept.node.is_sampled:
        if exchange is kept.exchange:
            return "Other choice"
        return "Retry" if exchange.started_at > kept.exchange.started_at else "Earlier attempt"
    if step.parent is None and step.role == "system" and _task(step) == _task(kept):
        return "Other system text"
    ours, theirs = ({s.node.reply for s in _way_down(way)} - {None} for way in (step, kept))
    if ours & theirs:
        return "Earlier context" if _began(step) < _began(kept) else "Edited context"
    before = step.parent
    while before and before.role != "assistant":
        before = before.parent
    return "Branch" if before else _SEPARATE
