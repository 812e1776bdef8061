"""Conversations for TRL, which hands messages to a template with none of an engine's preparing."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from tokentape.engines.samples import Sample
from tokentape.formats.openai_chat import (
    Conversation,
    Settings,
    arguments_of,
    text_conversations,
    weighed,
    with_reasoning_spelled,
)
from tokentape.formats.selection import Material
from tokentape.model.jsonio import JsonObject, fields_set
from tokentape.model.messages import (
    any_reasoning,
    as_one_text,
    calls_of,
    name_and_arguments,
    texts_in,
    with_reasoning_once,
)
from tokentape.tokenization.completeness import with_known_roles

_T = TypeVar("_T")
_PLAIN_TEMPLATE = "{{ messages }}"
"""The trainer's is not known, so it is taken to lack the role `developer`."""


def trl_chat_rows(given: Material) -> Iterator[JsonObject]:
    for conversation in text_conversations(given.source, given.wanted, given.left_out):
        last, messages, trained = for_templates(conversation)
        row = {"model": last.exchange.model, "messages": weighed(messages, trained)}
        yield row | template_columns(last)


def for_templates(conversation: Conversation) -> Conversation:
    last, messages, trained = conversation
    messages, trained = with_plain_roles(list(map(_plain, messages)), trained)
    return Conversation(last, messages, trained)


def with_plain_roles(
    messages: list[JsonObject], trained: Mapping[int, _T]
) -> tuple[list[JsonObject], dict[int, _T]]:
    return with_known_roles(messages, trained, _PLAIN_TEMPLATE)


def template_columns(last: Sample) -> JsonObject:
    _, tools, arguments = Settings.of(last)
    # As text, so that loading the rows as a table cannot give a tool another's parameters.
    return {"tools": tools, "chat_template_kwargs": arguments}


def _plain(message: JsonObject) -> JsonObject:
    plain = {"role": message.get("role"), "content": as_one_text(texts_in(message))}
    plain |= fields_set(message, "name", "tool_call_id")
    if calls := calls_of(message):
        plain["tool_calls"] = list(map(_with_object, calls))
    if plain["role"] == "assistant" and (reasoning := any_reasoning(message)):
        plain["reasoning_content"] = reasoning
    return with_reasoning_spelled(with_reasoning_once(plain))


def _with_object(call: JsonObject) -> JsonObject:
    name, given = name_and_arguments(call)
    arguments = arguments_of(call)
    function = {"name": name, "arguments": given if arguments is None else arguments}
    return fields_set(call, "id") | {"type": "function", "function": function}
