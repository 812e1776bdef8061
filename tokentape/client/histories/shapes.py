"""What differs between the items of Chat, Messages and Responses. One algorithm reads all three."""

import json
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

from tokentape.client.errors import HistoryError
from tokentape.client.histories.source import Source, generation_of, pick, require_indices
from tokentape.engines.native import output_indices
from tokentape.model.exchange import Exchange, Generation, Protocol
from tokentape.model.jsonio import JsonObject, as_object, objects
from tokentape.model.messages import Strictness, is_copy, message_key
from tokentape.protocols.responses.items import input_items

Placed = tuple[JsonObject, Source]


class Shape(ABC):
    def sent(self, exchange: Exchange) -> list[JsonObject]:
        """Return the request's own items."""
        return objects(as_object(exchange.request).get("messages"))

    @abstractmethod
    def reply(self, exchange: Exchange, generation: Generation) -> list[Placed]: ...

    def as_message(self, item: JsonObject) -> JsonObject:
        """Return an item in the form in which messages are compared. Nothing is translated."""
        return item

    def is_the_models(self, item: JsonObject) -> bool:
        return item.get("role") == "assistant"

    def is_faithful(self, item: JsonObject, original: JsonObject) -> bool:
        """Whether an item is its original, with or without the reasoning."""
        return is_copy(self.as_message(item), self.as_message(original), Strictness.VERBATIM)

    def has_same_answer(self, item: JsonObject, other: JsonObject) -> bool:
        ours, theirs = (message_key(self.as_message(i), Strictness.ANSWER) for i in (item, other))
        return ours == theirs

    def original(self, source: Source) -> JsonObject:
        """Return the item that a source names, or raise."""
        if source.request_index is not None:
            require_indices(source, {"request_index"})
            return pick(self.sent(source.exchange), source.request_index, source)
        for item, place in self.reply(source.exchange, generation_of(source)):
            if place == source:
                return item
        raise HistoryError(f"{source} has indices that conflict or are out of range.")


class ChatShape(Shape):
    def reply(self, exchange: Exchange, generation: Generation) -> list[Placed]:
        return [(generation.message, Source(exchange, choice_index=generation.index))]

    def original(self, source: Source) -> JsonObject:
        if source._converted is None:
            return super().original(source)
        shape = SHAPES[source.exchange.protocol]
        for index in source.output_indices or [None]:
            indices = None if index is None else (index,)
            # The system text has no index.
            if source._indices():
                shape.original(replace(source, output_indices=indices))
        return source._converted


class MessagesShape(Shape):
    def reply(self, exchange: Exchange, generation: Generation) -> list[Placed]:
        message = {"role": "assistant", "content": as_object(exchange.response).get("content", [])}
        return [(message, Source(exchange, generation_index=generation.index))]

    def as_message(self, item: JsonObject) -> JsonObject:
        blocks = [_without(block, "cache_control", "signature") for block in _blocks(item)]
        thoughts = [b for b in blocks if b.get("type") in ("thinking", "redacted_thinking")]
        content = [block for block in blocks if block not in thoughts]
        reasoning = json.dumps(thoughts, sort_keys=True) if thoughts else ""
        return {"role": item.get("role"), "content": content, "reasoning": reasoning}


class ResponsesShape(Shape):
    def sent(self, exchange: Exchange) -> list[JsonObject]:
        return input_items(as_object(exchange.request))

    def reply(self, exchange: Exchange, generation: Generation) -> list[Placed]:
        """A result that the server itself got for a call follows that call, as nobody's sample."""
        response = as_object(exchange.response)
        spans = output_indices(response)
        own = spans[generation.index]
        start = max((at + 1 for span in spans[: generation.index] for at in span), default=0)
        output = response["output"]
        end = len(output) if generation.index == len(spans) - 1 else max(own) + 1
        return [
            (as_object(output[at]), self._source(exchange, at, generation if at in own else None))
            for at in range(start, end)
        ]

    def original(self, source: Source) -> JsonObject:
        if source._indices().keys() != {"output_indices"}:
            return super().original(source)
        output = as_object(source.exchange.response).get("output") or []
        return as_object(pick(output, source.output_index, source))

    def is_the_models(self, item: JsonObject) -> bool:
        kind = str(item.get("type"))
        return kind == "reasoning" or kind.endswith("_call") or super().is_the_models(item)

    def _source(self, exchange: Exchange, at: int, writer: Generation | None) -> Source:
        index = writer.index if writer else None
        return Source(exchange, output_indices=(at,), generation_index=index)

    def as_message(self, item: JsonObject) -> JsonObject:
        if item.get("type", "message") == "message":
            return {"role": item.get("role"), "content": _blocks(item)}
        return {"role": item["type"], "content": [_without(item, "id", "status")]}


SHAPES: dict[Protocol, Shape] = {
    Protocol.CHAT: ChatShape(),
    Protocol.MESSAGES: MessagesShape(),
    Protocol.RESPONSES: ResponsesShape(),
}


def _blocks(item: JsonObject) -> list[JsonObject]:
    content = item.get("content")
    return [{"text": content}] if isinstance(content, str) else objects(content)


def _without(item: JsonObject, *keys: str) -> JsonObject:
    return {key: value for key, value in _without_nulls(item).items() if key not in keys}


def _without_nulls(value: Any) -> Any:
    """A null in a tool's `input` is the model's own."""
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {k: v if k == "input" else _without_nulls(v) for k, v in value.items() if v is not None}
