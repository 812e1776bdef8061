"""Finding the ids that a template puts after a reply.

They are cut from a rendering of the reply and what follows it, so they are the template's own. The
turns before it are left out, unless the template is seen to carry state from turn to turn.
"""

import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tokentape.engines.continuation import Miss
from tokentape.engines.preprocessing import IMAGE_PART
from tokentape.engines.sampling import sampled_model
from tokentape.model.exchange import TokenIds
from tokentape.model.images import media_of
from tokentape.model.jsonio import JsonObject, as_object, fields_set, objects, text_bytes
from tokentape.model.messages import (
    SYSTEM_ROLES,
    THINK_END,
    TURN_FIELDS,
    calls_of,
    text_of,
)
from tokentape.preserve import OutgoingCall
from tokentape.preserve.notes import MissError
from tokentape.tokenization.failures import AttributionError
from tokentape.tokenization.templates.catalog import Tokenizers
from tokentape.tokenization.templates.chat_model import ChatModel
from tokentape.tokenization.templates.encoder import Encoder
from tokentape.tokenization.templates.process import RenderProcess
from tokentape.tokenization.templates.renderer import Rendering
from tokentape.tokenization.templates.turns import AssistantTurn

_T = TypeVar("_T")
# Harmony ends the reasoning's message and begins another.
_CLOSER = re.compile(rb"\s*((?:<[^<>\s]{1,40}>|\[/[A-Z_]{1,40}\])(?:<\|start\|>assistant)?)")
_TOOL = {
    "type": "function",
    "function": {
        "name": "look",
        "description": "Look.",
        "parameters": {"type": "object", "properties": {}},
    },
}


class Continuation(NamedTuple):
    """The first `kept` sampled ids are followed by `ids`."""

    kept: int
    ids: TokenIds


class Trial(NamedTuple):
    """A tiny conversation, and the ids that end its prompt if we render as the engine does."""

    messages: list[JsonObject]
    ending: list[int]


class Seams:
    """For one model on one engine. `defaults` are the engine's own template arguments.

    Each method raises MissError if the template allows no seam.
    """

    def __init__(self, model: ChatModel, engine: str, defaults: JsonObject) -> None:
        self._model = model
        self._engine = engine
        self._defaults = defaults
        self._is_local = functools.lru_cache(64)(self._check_locality)

    def after_reply(
        self, request: JsonObject, message: int, output: TokenIds
    ) -> Continuation | None:
        """Go on from a reply that came back unchanged as `message`, if it closed its turn."""
        reply = request["messages"][message]
        # An empty answer would leave nothing to find the turn by.
        standing_in = _bare(reply) if calls_of(reply) else _said("assistant", "Answer")
        rendering, turn = self._cut(request, message, standing_in)
        stop = self._model.vocabulary.added_text(int(output[-1]))
        if stop not in rendering.terminators:
            return None
        if stop != rendering.text[turn.body_end : turn.end] and not self._closes_turns(request):
            # GLM ends a turn with the next role's tag, and the model foresaw another role.
            return None
        return Continuation(len(output), self._encode(rendering, turn.end, output[-1:]))

    def after_reasoning(
        self, request: JsonObject, message: int, output: TokenIds, reasoning: str
    ) -> Continuation | None:
        """Keep only the sampled reasoning, if it was closed, and at the end of a token."""
        pieces = self._model.vocabulary.pieces(output.tolist())
        closed = _end_of_reasoning(pieces, text_bytes(reasoning)) if reasoning else None
        if closed is None:
            return None
        kept, closer = closed
        rendering, turn = self._cut(request, message, _bare(request["messages"][message]))
        if kept == len(output) and closer in rendering.terminators:
            return None  # The turn ended there: a parser took the whole reply for reasoning.
        text = rendering.text
        bodies = (m.start for m in rendering.marks if m.label.message == turn.message)
        block = text.find(closer, turn.start, min(bodies, default=turn.body_end))
        start = turn.start if block < 0 else block + len(closer)
        if pieces[kept - 1].isspace():
            start = turn.after_blank_lines(text, start)
        return Continuation(kept, self._encode(rendering, start, output[kept - 1 : kept]))

    def check_placeholders(self, request: JsonObject, ids: TokenIds) -> None:
        """If the model has sampled one, vLLM would put the next image in its place."""
        shown = {"role": "user", "content": [IMAGE_PART]}
        messages = [_said("user", "Question"), _said("assistant", "Answer"), shown]
        rendering, _ = self._render(settings_of(request) | {"messages": messages}, 1)
        images, added = len(media_of(request["messages"])), self._model.vocabulary.added
        for tag in added.keys() & rendering.image_tags:
            if (count := np.count_nonzero(ids == added[tag])) != images * rendering.text.count(tag):
                raise MissError(Miss.MEDIA, f"The ids have {count} of {tag}, for {images} images.")

    def trials(self, request: JsonObject) -> list[Trial]:
        """Return a trial for each kind of seam, under this request's template settings."""
        trials = []
        for tiny, message in _samples(settings_of(request), rounds=0):
            rendering, turn = self._render(tiny, message)
            before = self._model.vocabulary.encode(rendering.text[turn.body_end : turn.end]).ids
            trials.append(
                Trial(tiny["messages"], self._encode(rendering, turn.end, before).tolist())
            )
        return trials

    def _cut(
        self, request: JsonObject, message: int, reply: JsonObject
    ) -> tuple[Rendering, AssistantTurn]:
        """Render with `reply` in place of the message. Marks are numbered as in the rendering."""
        messages = list(request["messages"])
        messages[message] = reply
        request = request | {"messages": messages}
        if self._is_local(json.dumps(settings_of(request)), bool(media_of(messages))):
            request, message = _window(request, message)
        rendering, turn = self._render(request, message)
        after = {
            mark.label.message
            for mark in rendering.marks
            if turn.end <= mark.start < mark.end and not mark.label.is_name
        }
        if any(index is None or index <= message for index in after):
            raise MissError(Miss.NO_SEAM, "The template moves earlier text into the newest turn.")
        for index, new in enumerate(request["messages"][message:], message):
            if new.get("role") in SYSTEM_ROLES and text_of(new).strip() and index not in after:
                raise MissError(Miss.NO_SEAM, "The template moves new system text to the top.")
        return rendering, turn

    def _render(self, request: JsonObject, message: int) -> tuple[Rendering, AssistantTurn]:
        try:
            renderer = self._model.renderer_for(self._engine, request)
            rendering = renderer.render(request, defaults=self._defaults, check=False)
        except AttributionError as error:
            raise MissError(Miss.NO_SEAM, error.detail or error.failure) from None
        for turn in rendering.turns:
            if turn.message == message:
                return rendering, turn
        raise MissError(Miss.NO_SEAM, "The template does not show where the reply ends.")

    def _encode(self, rendering: Rendering, start: int, before: TokenIds) -> TokenIds:
        encoder = Encoder(rendering, self._model.vocabulary, {})
        encoder.splice(before, start)
        return encoder.peek(len(rendering.text)).ids

    def _closes_turns(self, request: JsonObject) -> bool:
        messages = [_said("user", "Question"), _said("assistant", "Answer")]
        ended = settings_of(request) | {"messages": messages, "add_generation_prompt": False}
        _, turn = self._render(ended, 1)
        return turn.end > turn.body_end

    def _check_locality(self, settings: str, has_images: bool) -> bool:
        """Whether a window gives the same text after a reply as the whole conversation."""

        def tail(request: JsonObject, message: int) -> str:
            rendering, turn = self._render(request, message)
            return rendering.text[turn.end :]

        samples = _samples(json.loads(settings), rounds=2, has_images=has_images)
        try:
            return all(tail(*sample) == tail(*_window(*sample)) for sample in samples)
        except MissError:
            return False


class SeamProcess:
    """Runs `Seams` in the process that renders."""

    def __init__(self, process: RenderProcess) -> None:
        self._process = process

    async def run(self, method: Callable[..., _T], call: OutgoingCall, *arguments: Any) -> _T:
        """Call a method of `Seams` with this call's request, or raise MissError."""
        model = sampled_model(call.request)
        job = (method, call.engine.name, call.request, *arguments)
        try:
            result: _T = await self._process.run(_run_in_child, model, call.base_model, *job)
        except AttributionError as error:
            raise MissError(Miss.NO_TOKENIZER, error.detail) from None
        if isinstance(result, MissError):
            raise result
        return result


def _run_in_child(
    tokenizers: Tokenizers,
    model: ChatModel,
    method: Callable[..., Any],
    engine: str,
    request: JsonObject,
    *arguments: Any,
) -> Any:
    seams = _seams(model, engine, json.dumps(tokenizers.chat_template_kwargs or {}))
    try:
        return method(seams, tokenizers.applied_to(request), *arguments)
    except MissError as error:
        return error  # Raised, it would be logged as a fault.


@functools.lru_cache(64)
def _seams(model: ChatModel, engine: str, defaults: str) -> Seams:
    return Seams(model, engine, json.loads(defaults))


def settings_of(request: JsonObject) -> JsonObject:
    """Return what shapes a request's seams, with one tool standing for any."""
    settings = fields_set(request, "model", *TURN_FIELDS)
    if not request.get("tools"):
        return settings
    # An engine that was started without a tool parser refuses "auto".
    choice = "auto" if request.get("tool_choice") in (None, "auto") else "none"
    return settings | {"tools": [_TOOL], "tool_choice": choice}


def _window(request: JsonObject, message: int) -> tuple[JsonObject, int]:
    """Keep the system text and the last question, since switches such as /no_think live there."""
    earlier = request["messages"][:message]
    lead = [m for m in earlier[:1] if m.get("role") in SYSTEM_ROLES]
    lead += [m for m in earlier if m.get("role") == "user"][-1:]
    window = request | {"messages": [*lead, *request["messages"][message:]]}
    if tools := objects(request.get("tools")):
        # Hollow, and only those that the window can refer to: schemas are slow to render.
        calls = [call for later in window["messages"] for call in calls_of(later)]
        naming = [tools[0], as_object(request.get("tool_choice")), *calls]
        names = [as_object(each.get("function")).get("name") for each in naming]
        hollow = as_object(_TOOL["function"])
        window["tools"] = [_TOOL | {"function": hollow | {"name": n}} for n in names if n]
    return window, len(lead)


def _samples(
    settings: JsonObject, rounds: int, *, has_images: bool = False
) -> list[tuple[JsonObject, int]]:
    """Return requests that go on from a reply after so many rounds, and that reply's place."""

    def text_round(number: int) -> list[JsonObject]:
        question = _said("user", f"Question {number}")
        if has_images:  # A template may number them.
            question["content"] = [IMAGE_PART, {"type": "text", "text": question["content"]}]
        return [_said("assistant", "Answer"), question]

    def tool_round(number: int) -> list[JsonObject]:
        call_id, function = f"call0000{number}", {"name": "look", "arguments": "{}"}
        calls = [{"id": call_id, "type": "function", "function": function}]
        result = _said("tool", "Result") | {"tool_call_id": call_id}
        return [_said("assistant", "") | {"tool_calls": calls}, result]

    kinds = [tool_round, text_round] if "tools" in settings else [text_round]
    lead = [_said("user", "Question")]
    lead += [message for number in range(rounds) for kind in kinds for message in kind(number)]
    return [(settings | {"messages": lead + kind(rounds)}, len(lead)) for kind in kinds]


def _said(role: str, text: str) -> JsonObject:
    return {"role": role, "content": text}


def _bare(reply: JsonObject) -> JsonObject:
    """Return a reply without its reasoning."""
    bare = {key: value for key, value in reply.items() if key in ("role", "content", "tool_calls")}
    _, closer, answer = text_of(reply).rpartition(THINK_END)
    return bare | {"content": answer} if closer else bare


def _end_of_reasoning(pieces: Sequence[bytes], reasoning: bytes) -> tuple[int, str] | None:
    """Return how many tokens the reasoning takes, with the tag that closes it, and that tag."""
    text = b"".join(pieces)
    start, closer = -1, None
    # Short reasoning can also occur inside the tag that opens it.
    while closer is None and (start := text.find(reasoning, start + 1)) >= 0:
        closer = _CLOSER.match(text, start + len(reasoning))
    ends = np.cumsum([len(piece) for piece in pieces])
    if closer is None or closer.end() not in ends:
        return None
    kept = int(ends.searchsorted(closer.end())) + 1
    while kept < len(pieces) and pieces[kept].isspace():
        kept += 1
    return kept, closer[1].decode(errors="replace")
