"""OpenAI's chat JSONL. It is made from messages alone, so it needs neither ids nor a tokenizer."""

import json
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from typing import NamedTuple

from tokentape.engines.samples import Sample
from tokentape.formats.selection import (
    LeftOut,
    TrajectoryData,
    Wanted,
    is_other_model,
    unwanted_purpose,
)
from tokentape.model import jsonio
from tokentape.model.exchange import Generation
from tokentape.model.images import kind_of
from tokentape.model.jsonio import JsonObject, objects
from tokentape.model.messages import (
    Strictness,
    any_reasoning,
    calls_of,
    is_copy,
    name_and_arguments,
    text_of,
    texts_in,
)
from tokentape.model.record import REPLACED_RETRY
from tokentape.tokenization.histories.nodes import Node
from tokentape.tokenization.histories.tree import Tree


class Conversation(NamedTuple):
    last: Sample
    messages: list[JsonObject]
    """Those of the last request, and its reply."""
    trained: dict[int, Sample]
    """The generations that no other conversation trains, by the places of their replies."""


def reply_of(generation: Generation) -> JsonObject:
    return _plain_reply(generation.message)


def plain_messages(request: JsonObject) -> list[JsonObject]:
    """Return a request's messages, with earlier replies spelled as `reply_of` spells them."""
    return [_plain_reply(m) if _is_reply(m) else m for m in objects(request.get("messages"))]


def _plain_reply(message: JsonObject) -> JsonObject:
    filled = {key: value for key, value in message.items() if value not in (None, [])}
    return {"role": "assistant", "content": None} | filled


def chat_rows(
    source: TrajectoryData, wanted: Wanted, left_out: Counter[LeftOut]
) -> Iterator[JsonObject]:
    for last, messages, trained in conversations(source, wanted, left_out, _without_arguments):
        spelled = [with_reasoning_spelled(m) if _is_reply(m) else m for m in messages]
        tools = {"tools": given} if (given := last.chat_request.get("tools")) else {}
        yield {"model": last.exchange.model, "messages": weighed(spelled, trained)} | tools


def weighed(messages: list[JsonObject], trained: Container[int]) -> list[JsonObject]:
    return [
        m | {"weight": int(n in trained)} if _is_reply(m) else m for n, m in enumerate(messages)
    ]


def with_reasoning_spelled(reply: JsonObject) -> JsonObject:
    """Add the names that templates read: most know `reasoning_content`, and gpt-oss `thinking`."""
    if not (reasoning := any_reasoning(reply)):
        return reply
    # gpt-oss's template raises an error if a call has both a text and `thinking`, which newer
    # releases of transformers fill in where it is absent.
    thinking = "" if calls_of(reply) and text_of(reply) else reasoning
    spelled = {"reasoning_content": reasoning, "thinking": thinking}
    return reply | {name: text for name, text in spelled.items() if not reply.get(name)}


def arguments_of(call: JsonObject) -> JsonObject | None:
    """Return a call's arguments as an object, unless the model wrote something else."""
    given = name_and_arguments(call)[1] or {}
    with suppress(ValueError):
        given = jsonio.loads_exact(given) if isinstance(given, str) else given
    return given if isinstance(given, dict) else None


def text_conversations(
    source: TrajectoryData, wanted: Wanted, left_out: Counter[LeftOut]
) -> Iterator[Conversation]:
    for conversation in conversations(source, wanted, left_out):
        if reason := why_not_text(conversation):
            left_out[reason] += 1
        else:
            yield conversation


def why_not_text(conversation: Conversation) -> LeftOut | None:
    """Return why a format of plain turns and texts cannot hold a conversation."""
    for message in conversation.messages:
        if others := [p for p in objects(message.get("content")) if not texts_in({"content": [p]})]:
            return LeftOut.IMAGES if any(map(kind_of, others)) else LeftOut.NO_CHAT_FORM
        if message.get("function_call") or any("function" not in c for c in calls_of(message)):
            return LeftOut.NO_CHAT_FORM
    return LeftOut.NO_CHAT_FORM if conversation.last.is_prefilled else None


class Settings(NamedTuple):
    """What a row says once for all its replies, so that a change of it begins a new row."""

    model: str | None
    tools: str
    """As JSON, since the order of keys reaches the prompt."""
    arguments: JsonObject
    """The template's, as the call's engine reads them from the request."""

    @classmethod
    def of(cls, sample: Sample) -> "Settings":
        request = sample.chat_request
        arguments = sample.engine.preprocessing.arguments(request)
        tools = json.dumps(objects(request.get("tools")), ensure_ascii=False)
        return cls(sample.exchange.model, tools, arguments)


def _without_arguments(sample: Sample) -> Settings:
    """`openai` has no place for them."""
    return Settings.of(sample)._replace(arguments={})


def conversations(
    source: TrajectoryData,
    wanted: Wanted,
    left_out: Counter[LeftOut],
    settings: Callable[[Sample], Settings] = Settings.of,
) -> Iterator[Conversation]:
    """Yield each conversation that nothing continues under the same `settings`."""
    nodes = Tree(source.exchanges.values()).nodes
    replies = [node for node in nodes.values() if not (node.has_failed or node.sample.is_raw)]
    if not replies:
        left_out[LeftOut.NO_RECORDS] += 1
    ends = (r.generations[-1] for r in source.heads() if r.purpose == REPLACED_RETRY)
    replaced = {(last.exchange_id, last.index) for last in ends}
    purposes = {
        node: REPLACED_RETRY
        if (node.exchange.id, node.sample.generation.index) in replaced
        else node.exchange.purpose
        for node in replies
    }
    parents = {node: _continued_by(node, settings) for node in replies}
    continued, taken = set(parents.values()), set()
    for last in (node for node in replies if node not in continued):
        reason = _why_not(last.sample, purposes[last], wanted)
        if reason is LeftOut.SIDE_CALL and (parent := parents[last]) and parent not in taken:
            # A request for a summary ends many an ordinary conversation.
            left_out[reason] += 1
            last, reason = parent, _why_not(parent.sample, purposes[parent], wanted)
        if reason:
            left_out[reason] += 1
            continue
        trained = {}
        node: Node | None = last
        while node and node not in taken:
            taken.add(node)
            if not unwanted_purpose(purposes[node], wanted):
                trained[len(node.sample.messages)] = node.sample
            node = parents[node]
        messages = [*plain_messages(last.sample.chat_request), reply_of(last.sample.generation)]
        yield Conversation(last.sample, messages, trained)


def _continued_by(reply: Node, settings: Callable[[Sample], Settings]) -> Node | None:
    """Return the latest reply that a request holds as it was sampled, under the same settings."""
    own, messages = settings(reply.sample), reply.sample.messages
    for node in reply.ancestors():
        if (
            node.is_sampled
            and not (node.has_failed or node.sample.is_prefilled)
            and settings(node.sample) == own
            # A preserved prompt can hold a reply that the request has edited.
            and is_copy(messages[node.sample.message_index], node.message, Strictness.CONTENT)
        ):
            return node
    return None


def _why_not(sample: Sample, purpose: str | None, wanted: Wanted) -> LeftOut | None:
    if is_other_model(sample.exchange.model, wanted):
        return LeftOut.OTHER_MODEL
    if reason := unwanted_purpose(purpose, wanted):
        return reason
    if not sample.has_chat_form:
        return LeftOut.NO_CHAT_FORM
    if wanted.max_tokens is None:
        return None
    if (length := sample.most_tokens) is None:
        return LeftOut.LENGTH_UNKNOWN
    return LeftOut.TOO_LONG if length > wanted.max_tokens else None


def _is_reply(message: JsonObject) -> bool:
    return message.get("role") == "assistant"
