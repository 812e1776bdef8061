"""Proving that a conversation which no engine has served is all there in its rendering.

A template passes over what it does not know, and there are no served ids to show that it has.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from tokentape.engines.samples import Sample
from tokentape.engines.vllm import Vllm
from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.model.marked import escaped, plain
from tokentape.model.messages import (
    REASONING_FIELDS,
    THINK_END,
    any_reasoning,
    calls_of,
    name_and_arguments,
    text_of,
    with_reasoning_apart,
    with_reasoning_once,
)
from tokentape.model.record import Record, SpanKind, TokenFlag
from tokentape.tokenization.failures import AttributionError, AttributionFailure
from tokentape.tokenization.templates.conversation import part_text
from tokentape.tokenization.templates.renderer import Rendering
from tokentape.tokenization.templates.turns import AssistantTurn
from tokentape.tokenization.templates.vocabulary import Vocabulary

_T = TypeVar("_T")
Render = Callable[[list[JsonObject]], Rendering]

_SPACE = re.compile(r"\s+")
_OPEN_THOUGHT = re.compile(r"\s*<think>(?!.*</think>)", re.DOTALL)
_THOUGHT = re.compile(r"\s*<think>")
_MAY_DROP = "To train without it, set preserve_thinking to false in --chat-template-kwargs."


def with_known_roles(
    messages: list[JsonObject], samples: Mapping[int, _T], template: str | None
) -> tuple[list[JsonObject], dict[int, _T]]:
    """Give a template that lacks the role `developer` those messages as vLLM would."""
    arranged = Vllm.preprocessing.arranged(messages, template or "")
    moved = dict(zip(_replies(messages), _replies(arranged), strict=True))
    return arranged, {moved[at]: sample for at, sample in samples.items()}


def as_templates_take(messages: list[JsonObject]) -> list[JsonObject]:
    return [
        _with_reasoning_read(m) if m.get("role") == "assistant" else m
        for m in map(_with_arguments, messages)
    ]


def _with_reasoning_read(reply: JsonObject) -> JsonObject:
    """Rendering takes the first of its fields as an engine would, even an empty one."""
    if any_reasoning(reply):
        reply = {name: v for name, v in reply.items() if v != "" or name not in REASONING_FIELDS}
    return with_reasoning_apart(with_reasoning_once(reply))


def render_whole(
    render: Render,
    messages: list[JsonObject],
    tools: Any,
    trained: Container[int],
    reasoned: Container[int],
) -> tuple[list[JsonObject], Rendering]:
    """Return the messages as the template takes all of them, or raise AttributionError.

    Reasoning inside the content goes into its field, unless the template has none for it. It must
    be there for the messages in `reasoned`.
    """

    def proved(spelled: list[JsonObject]) -> tuple[list[JsonObject], Rendering]:
        rendering = render(spelled)
        if (opened := _with_thoughts_opened(spelled, rendering, trained)) != spelled:
            spelled, rendering = opened, render(opened)
        for cause in _faults(rendering, spelled, objects(tools), trained, reasoned):
            raise _refusal(cause)
        return spelled, rendering

    messages = list(map(_with_arguments, messages))
    apart = as_templates_take(messages)
    try:
        return proved(apart)
    except AttributionError:
        if apart != messages:
            with suppress(AttributionError):
                return proved(messages)
        raise


def with_last_stop(rendering: Rendering, render: Render, messages: list[JsonObject]) -> Rendering:
    """Close the last reply where the next role's tag is the stop token, as it is for GLM."""
    turn = _turn_of(rendering, len(messages) - 1)
    if turn is None or turn.body_end < turn.end:
        return rendering
    results = [
        {"role": "tool", "tool_call_id": call.get("id"), "content": "Result"}
        for call in calls_of(messages[-1])
    ]
    with suppress(AttributionError):
        longer = render(messages + (results or [{"role": "user", "content": "Question"}]))
        if (closed := _turn_of(longer, turn.message)) and closed.body_end < closed.end:
            ours, theirs = rendering.text[: turn.end].rstrip(), longer.text[: closed.body_end]
            text = ours + longer.text[len(theirs.rstrip()) : closed.end]
            last = replace(turn, body_end=len(text) - closed.end + closed.body_end, end=len(text))
            return replace(rendering, text=text, turns=[*rendering.turns[:-1], last])
    return rendering


def check_stops(
    record: Record,
    messages: list[JsonObject],
    samples: Mapping[int, Sample],
    vocabulary: Vocabulary,
) -> None:
    """Raise AttributionError unless each reply that we encoded ends with a stop token."""
    ends = {(placed.exchange_id, placed.index): placed.end for placed in record.generations}
    for at, (exchange, generation) in samples.items():
        if generation.token_ids is not None or generation.is_cut_short:
            continue
        end = ends.get((exchange.id, generation.index))
        if not end or not record.flags[end - 1] & TokenFlag.STOP.value:
            raise _refusal(f"The chat template ends {_name(messages, at)} with no stop token.")
        if vocabulary.added_text(int(record.token_ids[end - 1])) is None:
            what = f"What the chat template ends {_name(messages, at)} with"
            raise _refusal(f"{what} is no token of this vocabulary.")


def _with_arguments(message: JsonObject) -> JsonObject:
    """An engine reads empty arguments as an empty object. A template would print nothing."""
    calls = [
        call | {"function": function | {"arguments": "{}"}}
        if (function := as_object(call.get("function"))).get("arguments") == ""
        else call
        for call in calls_of(message)
    ]
    return message | {"tool_calls": calls} if calls else message


def _with_thoughts_opened(
    messages: list[JsonObject], rendering: Rendering, trained: Container[int]
) -> list[JsonObject]:
    """DeepSeek opens a reply's think block only if it has reasoning, but a prompt's always."""
    unopened = {
        turn.message
        for turn in rendering.turns
        if "<think>" in turn.prefill and rendering.text.startswith(THINK_END, turn.header_end)
    }
    return [
        {"reasoning_content": ""} | message if at in unopened and at in trained else message
        for at, message in enumerate(messages)
    ]


def _faults(
    rendering: Rendering,
    messages: list[JsonObject],
    tools: list[JsonObject],
    trained: Container[int],
    reasoned: Container[int],
) -> Iterator[str]:
    """A body counts only where it is marked as its own, so equal text elsewhere proves nothing."""
    pieces = defaultdict(list)
    for start, end, label in rendering.marks:
        kind = label.kind if label.kind in (SpanKind.REASONING, SpanKind.TOOL_CALL) else None
        pieces[label.message, kind, label.is_name].append(rendering.text[start:end])
    shown = defaultdict(str, {key: _SPACE.sub("", "".join(own)) for key, own in pieces.items()})
    turns = {turn.message: rendering.text[turn.start : turn.end] for turn in rendering.turns}
    for at, message in enumerate(messages):
        texts, calls = _texts(message), calls_of(message)
        if not all(_is_in(text, shown[at, None, False]) for text in texts):
            yield f"The chat template leaves out text of {_name(messages, at)}."
        thoughts = [message[key] for key in REASONING_FIELDS if message.get(key)]
        reasoning = shown[at, SpanKind.REASONING, False]
        if at in reasoned and not all(_is_in(str(text), reasoning) for text in thoughts):
            what = f"the reasoning of {_name(messages, at)}"
            yield f"The chat template leaves out {what}. {_MAY_DROP}"
        names = "".join(name_and_arguments(call)[0] for call in calls)
        is_named = _is_in(names, shown[at, SpanKind.TOOL_CALL, True])
        if message.get("function_call") or not is_named:
            yield f"The chat template leaves out a tool call of {_name(messages, at)}."
        arguments, turn = shown[at, SpanKind.TOOL_CALL, False], turns.get(at, "")
        if not all(_has_arguments(call, arguments, turn) for call in calls):
            yield f"The chat template leaves out tool arguments of {_name(messages, at)}."
        if at in trained and _OPEN_THOUGHT.match(text_of(message)):
            yield f"The think block of {_name(messages, at)} is never closed, as if cut short."
        if at in trained and reasoning and _THOUGHT.match(text_of(message)):
            yield f"There is reasoning both in the text of {_name(messages, at)} and beside it."
        if at in trained and not rendering.escapes_bodies:
            said = "".join(map(str, [*texts, *thoughts, *calls]))
            for stop in sorted(stop for stop in rendering.terminators if stop in said):
                yield f"The text of {_name(messages, at)} holds the stop token {stop}."
    schemas = shown[None, None, False]
    for number, tool in enumerate(tools, 1):
        function = as_object(tool.get("function", tool))
        parameters = as_object(as_object(function.get("parameters")).get("properties"))
        lines = str(function.get("description") or "").splitlines()
        if not all(
            _is_in(str(t), schemas) for t in (function.get("name", ""), *lines, *parameters)
        ):
            yield f"The chat template leaves out tool {number}, or a part of it."


def _texts(message: JsonObject) -> list[str]:
    content = message.get("content")
    texts = list(map(part_text, content)) if isinstance(content, list) else [text_of(message)]
    return [*texts, str(message.get("refusal") or "")]


def _has_arguments(call: JsonObject, shown: str, turn: str) -> bool:
    """Templates have their own syntax for them, so each key and value is looked for."""
    arguments = name_and_arguments(call)[1]
    if isinstance(arguments, str):
        if _is_in(arguments, shown):
            return True
        if jsonio.load_object(arguments) is None:
            return False
        arguments = jsonio.loads_exact(arguments)
    return all(
        _is_in(leaf, shown) if isinstance(leaf, str) else str(leaf) in turn
        for leaf in _leaves(arguments)
    )


def _leaves(value: Any) -> Iterator[str | float]:
    """A boolean or a null has a spelling in each template, and is shown by its key."""
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif isinstance(value, str) or type(value) in (int, float):
        yield value


def _is_in(body: str, shown: str) -> bool:
    """Templates trim bodies, and quote them as JSON, Python or HTML does."""
    return any(_SPACE.sub("", spelled) in shown for spelled in _spellings(body))


def _spellings(body: str) -> Iterator[str]:
    yield body
    for text in (body, body.strip()):
        yield from (json.dumps(text, ensure_ascii=only)[1:-1] for only in (False, True))
        yield from (repr(text)[1:-1], plain(escaped(text)))


def _turn_of(rendering: Rendering, message: int) -> AssistantTurn | None:
    return next((turn for turn in rendering.turns if turn.message == message), None)


def _replies(messages: list[JsonObject]) -> list[int]:
    return [at for at, message in enumerate(messages) if message.get("role") == "assistant"]


def _name(messages: list[JsonObject], at: int) -> str:
    """Counted within its role, which is the same in the file however that spells its messages."""
    roles = [message.get("role") for message in messages[: at + 1]]
    return f"{roles[-1]} message {roles.count(roles[-1])}"


def _refusal(cause: str) -> AttributionError:
    return AttributionError(AttributionFailure.UNSUPPORTED_CONTENT, cause)
