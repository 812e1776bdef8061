"""A trajectory as people read it: the main conversation, and what branches off it."""

from bisect import bisect_right
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from tokentape.engines.native_responses import turns_before
from tokentape.model import jsonio
from tokentape.model.exchange import Exchange, Generation, Protocol, Status
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.model.messages import answer_of, call_signature, calls_of, reasoning_of, text_of
from tokentape.protocols.completions import prompts_of
from tokentape.viewer.text import indented, words

_REPLY = {"role": "assistant"}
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


@dataclass(slots=True, eq=False)
class Step:
    """One message: a reply that was captured, or what a call sent that no earlier call had."""

    message: JsonObject
    exchange: Exchange
    is_reply: bool = False
    generation: Generation | None = None
    is_edit: bool = False
    """Whether it is what the agent sent back in place of the reply before it."""
    parent: "Step | None" = field(default=None, repr=False)
    children: list["Step"] = field(default_factory=list, repr=False)
    turns: int = 0
    """The assistant's turns from here down. Following the most keeps the tree shallow."""

    @property
    def role(self) -> str:
        return str(self.message.get("role") or "no role")

    @property
    def text(self) -> str:
        """The content. An image or a file stands as its kind, since its data is of no use here."""
        parts = objects(self.message.get("content"))
        if not parts:
            return text_of(self.message) or str(self.message.get("refusal") or "")
        return "\n".join(str(part.get("text", f"[{part.get('type')}]")) for part in parts)

    @property
    def reasoning(self) -> str:
        return reasoning_of(self.message).strip("\n")

    @property
    def tool_calls(self) -> list[ToolCall]:
        found = []
        for call in calls_of(self.message):
            function = as_object(call.get("function") or call.get("custom"))
            arguments = _readable(indented(function.get("arguments", function.get("input", ""))))
            found.append(ToolCall(call.get("id"), str(function.get("name")), arguments))
        return found

    @property
    def has_failed(self) -> bool:
        return self.is_reply and self.exchange.status is not Status.COMPLETE

    @property
    def origin(self) -> str:
        """A warning for an assistant's message that is not what the model wrote."""
        if self.is_reply or self.role != "assistant":
            return ""
        return "as the agent changed it" if self.is_edit else "sent by the agent, not sampled here"

    @property
    def failure(self) -> str:
        """What the proxy or the engine said went wrong."""
        exchange = self.exchange
        if not self.has_failed:
            return ""
        return exchange.error or _ENDINGS.get(exchange.status) or indented(exchange.response or "")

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

    @property
    def gist(self) -> Hashable:
        """What stays the same when an agent sends a message back."""
        calls = [str(call.get("id") or call_signature(call)) for call in calls_of(self.message)]
        text = answer_of(self.message) if self.role == "assistant" else text_of(self.message)
        return self.role, text.strip(), tuple(calls), str(self.message.get("tool_call_id"))


class LinkedSteps:
    """Links each call's messages to those that earlier calls sent or got."""

    def __init__(self, exchanges: Sequence[Exchange]) -> None:
        self.roots: list[Step] = []
        self._all: list[Step] = []
        self._alike: dict[tuple[Step | None, Hashable], list[Step]] = {}
        self._last_way: list[tuple[JsonObject, Step]] = []
        for exchange in exchanges:
            for prompt_index, messages in enumerate(_prompts(exchange)):
                asked = self._follow(messages, exchange)
                drawn = [g for g in exchange.generations if g.prompt_index == prompt_index]
                for generation in drawn:
                    if turns := turns_before(exchange, generation):
                        asked = self._follow(messages + turns, exchange)
                    self._add(Step(_REPLY | generation.message, exchange, True, generation), asked)
                if not drawn:
                    self._add(Step(_REPLY, exchange, True), asked)
        for step in reversed(self._all):
            step.turns = sum(child.turns for child in step.children)
            step.turns += step.role == "assistant" and not step.has_failed

    def _follow(self, messages: list[JsonObject], exchange: Exchange) -> Step | None:
        way = []
        # Most calls repeat the one before, and comparing is much cheaper than digesting.
        for message, known in zip(messages, self._last_way, strict=False):
            if message != known[0] or exchange.thread != known[1].exchange.thread:
                break
            way.append(known)
        last = way[-1][1] if way else None
        for message in messages[len(way) :]:
            step = Step(message, exchange)
            same = self._alike.get((last, step.gist))
            last = _likeliest(same, exchange) if same else self._add(step, last)
            way.append((message, last))
        self._last_way = way
        return last

    def _add(self, step: Step, after: Step | None) -> Step:
        self._alike.setdefault((after, step.gist), []).append(step)
        if after and step.role == "assistant" and not step.is_reply:
            unused = [s for s in after.children if s.is_reply and not (s.children or s.has_failed)]
            if unused:
                after, step.is_edit = _likeliest(unused, step.exchange), True
        step.parent = after
        (after.children if after else self.roots).append(step)
        self._all.append(step)
        return step


def task_of(exchanges: Sequence[Exchange]) -> str:
    """Return an excerpt of what was asked in the first of these calls that is no side call."""
    asked = (
        Step(message, exchange)
        for exchange in sorted(exchanges, key=lambda exchange: bool(exchange.purpose))
        for messages in _prompts(exchange)
        for message in reversed(messages)
    )
    return next((step.excerpt for step in asked if step.role in ("user", "prompt")), "")


def _readable(arguments: str) -> str:
    """Keep arguments as they were written, unless that would put a whole file on one line."""
    values = jsonio.load_object(arguments) or {}
    if not any(isinstance(value, str) and "\n" in value for value in values.values()):
        return arguments
    texts = {name: indented(value) for name, value in values.items()}
    return "\n".join(
        name + (":\n" if "\n" in text else ": ") + text for name, text in texts.items()
    )


def _prompts(exchange: Exchange) -> list[list[JsonObject]]:
    # Not `chat_request`, which would keep every copy of the conversation in memory.
    request = jsonio.load_object((exchange.chat_body or exchange.request_body).raw) or {}
    if exchange.protocol is Protocol.COMPLETIONS:
        return [[{"role": "prompt", "content": indented(p)}] for p in prompts_of(request)]
    return [objects(request.get("messages"))]


def _likeliest(same: list[Step], exchange: Exchange) -> Step:
    """Of equal replies, an agent went on from the one linked to this call, or else the last."""
    return max(
        reversed(same), key=lambda s: (not s.has_failed, s.exchange.id == exchange.parent_id)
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
