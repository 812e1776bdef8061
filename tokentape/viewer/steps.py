"""A trajectory's calls as linked messages, each of which stands once.

Messages decide here, not ids, so that failed calls and calls without evidence have a place, and a
conversation stays one even where its tokens split into several records.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from tokentape.engines.native_responses import turns_before
from tokentape.model import jsonio
from tokentape.model.exchange import Exchange, Generation, Protocol, Status
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.model.messages import answer_of, call_signature, calls_of, reasoning_of, text_of
from tokentape.protocols.completions import prompts_of
from tokentape.viewer.text import indented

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
