"""How a model writes its replies, learned from sample turns that its own chat template renders.

A response template is used only if it reads those turns back. The same turns show what a grammar
has to allow around an answer or a call.
"""

# ruff: noqa: RUF001

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject
from tokentape.model.messages import THINK_END, calls_of, name_and_arguments
from tokentape.tokenization.failures import AttributionError, AttributionFailure
from tokentape.tokenization.templates.chat_model import ChatModel
from tokentape.tokenization.templates.patches import PRESERVING
from tokentape.tokenization.templates.response_parser import ReplyParser, ResponseTemplate
from tokentape.tokenization.templates.response_templates import built_in
from tokentape.tokenization.templates.turns import TAG

_THOUGHT, _ANSWER, _NAME = "Sample thought.", "Sample answer, é.", "sample_tool"
_ONE = {"query": "Sample"}
_TYPED = {"query": '1\n "2"', "limit": 3, "exact": True, "where": {"paths": ["a", None]}}
_TYPES = {"query": "string", "limit": "integer", "exact": "boolean", "where": "object"}
_SCHEMA = {"type": "object", "properties": {k: {"type": kind} for k, kind in _TYPES.items()}}
_FUNCTION = {"name": _NAME, "description": "A sample.", "parameters": _SCHEMA}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_QUESTION: list[JsonObject] = [{"role": "user", "content": "Question"}]
_STYLES = {
    "json": r'\{\s*"query":\s*"Sample"\s*\}',
    "qwen_xml": r"<parameter=query>\s*Sample\s*</parameter>",
    "glm_xml": r"<arg_key>query</arg_key>\s*<arg_value>Sample</arg_value>",
    "deepseek_xml": r"<｜DSML｜parameter .*?</｜DSML｜parameter>",
    "deepseek_v4_1_xml": r"<｜DSML｜ parameter .*?</｜DSML｜ parameter>",
}
"""By xgrammar's name for each way to write arguments."""


class UnreadableError(ValueError):
    """No response template reads this model's turns."""


class Lead(NamedTuple):
    """What stands before an answer, or before the name in a turn's first call."""

    alone: str
    after_reasoning: str


class CallSyntax(NamedTuple):
    lead: Lead
    before_arguments: str
    style: str
    between: str | None
    """From one call's arguments to the next one's name. None where a turn holds one call."""
    end: str


class ReplySyntax(NamedTuple):
    response_template: bytes
    terminators: frozenset[str]
    opens_reasoning: str | None
    """None if the template shows none."""
    closes_reasoning: str
    answer: Lead
    calls: CallSyntax | None


class _Turn(NamedTuple):
    message: JsonObject
    prompt: str
    prefill: str
    text: str
    terminator: str


class SampleTurns:
    """For one model on one engine, under a request's template `settings` and the engine's own."""

    def __init__(
        self,
        model: ChatModel,
        engine: str,
        settings: JsonObject,
        defaults: JsonObject,
        *,
        with_tools: bool,
    ) -> None:
        self._model, self._defaults = model, defaults
        self._tools = _TOOLS if with_tools else None
        arguments = jsonio.as_object(settings.get("chat_template_kwargs")) | PRESERVING
        self._request = settings | {"tools": self._tools, "chat_template_kwargs": arguments}
        self._renderer = model.renderer(
            engine, settings.get("chat_template"), with_tools=with_tools, preserving=True
        )
        self._terminators: frozenset[str] = frozenset()

    def syntax(self, given: JsonObject | None) -> ReplySyntax:
        """Return it under the template `given`, or else under the first that reads the samples."""
        turns = list(self._samples())
        source = self._renderer.chat_format.source
        own = [self._model.response_template] if self._model.response_template else []
        candidates = own + built_in(thinks=source is None or THINK_END in source)
        misread = []
        for template in [given] if given else candidates:
            if not (found := self._first_misread(template, turns)):
                return self._learn(jsonio.dumps(template))
            misread.append(found)
        at, problem = max(misread, key=lambda found: found[0])
        raise UnreadableError(f"The chat template writes a turn as {turns[at].text!r}, {problem}.")

    def _samples(self) -> Iterator[_Turn]:
        yield self._turn(_ANSWER)
        yield self._turn(_ANSWER, _THOUGHT)
        if not self._tools:
            return
        if _NAME not in (called := self._turn("", "", _TYPED)).text:
            raise UnreadableError("The chat template leaves tool calls out.")
        yield called
        yield self._turn("", _THOUGHT, _ONE)
        result = {"role": "tool", "content": "Result", "tool_call_id": "call00000", "name": _NAME}
        yield self._turn(_ANSWER, _THOUGHT, after=[called.message, result])
        # Not every template takes these.
        with suppress(AttributionError):
            yield self._turn(_ANSWER, "", _ONE)
        with suppress(AttributionError):
            yield self._turn("", "", _ONE, {})

    def _turn(
        self,
        text: str,
        thought: str = "",
        *calls: JsonObject,
        after: list[JsonObject] | None = None,
    ) -> _Turn:
        message: JsonObject = {"role": "assistant", "content": text}
        if thought:
            message["reasoning"] = thought
        for at, arguments in enumerate(calls):
            function = {"name": _NAME, "arguments": json.dumps(arguments)}
            call = {"id": f"call0000{at}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        messages = [*_QUESTION, *(after or []), message]
        request = self._request | {"messages": messages, "add_generation_prompt": False}
        rendering = self._renderer.render(request, defaults=self._defaults, check=False)
        if not rendering.turns or (turn := rendering.turns[-1]).message != len(messages) - 1:
            raise AttributionError(AttributionFailure.AMBIGUOUS_BOUNDARY, "A turn has no end.")
        self._terminators, whole = rendering.terminators, rendering.text
        prompt, prefill = whole[: turn.header_end], whole[turn.header_end : turn.start]
        text, terminator = whole[turn.start : turn.body_end], whole[turn.body_end : turn.end]
        return _Turn(message, prompt, prefill, text, terminator)

    def _first_misread(self, template: JsonObject, turns: list[_Turn]) -> tuple[int, str] | None:
        try:
            loaded = ResponseTemplate.of(jsonio.dumps(template))
        except ValueError as error:
            return 0, f"and the response template is not valid: {error}"
        for at, turn in enumerate(turns):
            parser = ReplyParser(loaded, loaded.begun_turn(turn.prompt + turn.prefill), self._tools)
            parts = [part for character in turn.text for part in parser.feed(character)]
            parts += parser.finish("", turn.terminator, is_cut=False)
            reasoning, content = (
                "".join(str(value) for kind, value in parts if kind == wanted).strip()
                for wanted in ("reasoning", "content")
            )
            calls = [_parsed(*part[1]) for part in parts if part[0] == "call"]
            sent = [_parsed(*name_and_arguments(call)) for call in calls_of(turn.message)]
            # Templates may leave out reasoning, text or a second call, or write text as reasoning.
            sent = sent[: turn.text.count(_NAME)]
            shown = [text * (text in turn.text) for text in (_THOUGHT, _ANSWER)]
            is_same = shown == [reasoning, content] or (sent and shown == [content, reasoning])
            if not is_same or calls != sent:
                return at, f"which is read as {reasoning=}, {content=} and {calls=}"
        return None

    def _learn(self, template: bytes) -> ReplySyntax:
        reasoned = self._turn(_ANSWER, _THOUGHT)
        opening, is_shown, rest = reasoned.text.partition(_THOUGHT)
        closer = tag[0] if is_shown and (tag := re.search(TAG, rest)) else THINK_END

        def lead(first: str, alone: _Turn, reasoned: _Turn) -> Lead:
            plain = alone.text.partition(first)[0]
            closed = reasoned.text.partition(first)[0].partition(closer)
            return Lead(plain, closed[2] if closed[1] else plain)

        calls = None
        if self._tools:
            called = self._turn("", "", _ONE)
            calls = self._calls(called, lead(_NAME, called, self._turn("", _THOUGHT, _ONE)))
        answer = lead(_ANSWER, self._turn(_ANSWER), reasoned)
        opens = opening if is_shown else None
        return ReplySyntax(template, self._terminators, opens, closer, answer, calls)

    def _calls(self, called: _Turn, lead: Lead) -> CallSyntax | None:
        for style, arguments in _STYLES.items():
            if one := re.search(f"{_NAME}(.*?){arguments}(.*)", called.text, re.DOTALL):
                between = None
                with suppress(AttributionError):
                    text = self._turn("", "", _ONE, _ONE).text
                    two = re.search(f"{arguments}(.*?){_NAME}", text, re.DOTALL)
                    # The engine would stop at a terminator.
                    if two and not any(token in two[1] for token in self._terminators):
                        between = two[1]
                return CallSyntax(lead, one[1], style, between, one[2])
        return None


def _parsed(name: object, arguments: str) -> tuple[object, object]:
    return name, json.loads(arguments)
