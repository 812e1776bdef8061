"""Histories that are lists of items, and the Chat one, to which the others convert."""

from abc import abstractmethod
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from tokentape.client.errors import HistoryError
from tokentape.client.histories.base import BaseHistory, Origin
from tokentape.client.histories.shapes import SHAPES, Shape
from tokentape.client.histories.source import Source
from tokentape.client.histories.tracing import Traced
from tokentape.engines.samples import Sample
from tokentape.model import jsonio, record
from tokentape.model.exchange import Exchange, Protocol
from tokentape.model.jsonio import JsonObject, as_object, without_nulls
from tokentape.model.messages import ENDING_FIELDS, Strictness, continued, message_key, reasoning_of
from tokentape.tokenization import composer
from tokentape.tokenization.templates.catalog import Tokenizers

_NAMED_SETTINGS = ("model", "tools", "chat_template", "chat_template_kwargs")
# They describe one call's prompt, and a history is whole.
_NO_SETTINGS = ("messages", *ENDING_FIELDS)


@dataclass(eq=False, kw_only=True)
class ItemHistory(BaseHistory):
    sources: list[Source | None] = field(default_factory=list)
    """One for each item. None marks an item that is yours, and is rendered."""
    tools: list[JsonObject] | None = None
    chat_template: str | None = None
    chat_template_kwargs: JsonObject | None = None
    settings: JsonObject = field(default_factory=dict, repr=False)
    """The request's other fields, some of which reach the template."""

    _shape: ClassVar[Shape]
    _items_field: ClassVar[str] = "messages"
    _own_fields: ClassVar[tuple[str, ...]] = ()
    """The fields of the request that only this protocol has."""

    def __post_init__(self) -> None:
        setattr(self, self._items_field, [_plain_item(item) for item in self._items])
        self.sources = list(self.sources or [None] * len(self._items))

    def replace(self, index: int, item: object) -> None:
        """Put your own item in the place of another."""
        self._items[index], self.sources[index] = _plain_item(item), None

    def append(self, item: object) -> None:
        self._items.append(_plain_item(item))
        self.sources.append(None)

    def pop(self, index: int = -1) -> JsonObject:
        self.sources.pop(index)
        return self._items.pop(index)

    @abstractmethod
    def to_chat(self) -> "ChatHistory":
        """Return the history as Chat messages, with all its evidence."""

    @property
    def _items(self) -> list[JsonObject]:
        items: list[JsonObject] = getattr(self, self._items_field)
        return items

    @classmethod
    def _of(cls, request: JsonObject, placed: Sequence[tuple[JsonObject, Source | None]]) -> Self:
        named = (*_NAMED_SETTINGS, *cls._own_fields)
        left_out = (*named, *_NO_SETTINGS, "input", "conversation", "previous_response_id")
        values: JsonObject = {name: request.get(name) for name in named}
        history = cls(**deepcopy(values))
        history.settings = deepcopy({k: v for k, v in request.items() if k not in left_out})
        history._items.extend(deepcopy(item) for item, _ in placed)
        history.sources = [source for _, source in placed]
        return history

    @classmethod
    def _view(cls, traced: Traced, origin: Origin) -> Self:
        last = origin.history.samples[-1].exchange
        history = cls._of(as_object(last.request) | {"model": last.model}, traced.items)
        history._note(traced, last)
        history._attach(origin)
        return history

    def _note(self, traced: Traced, last: Exchange) -> None:
        """Set what only this protocol knows of a captured conversation."""

    def _request(self) -> JsonObject:
        """Return the request's fields apart from the items."""
        named = {name: getattr(self, name) for name in (*_NAMED_SETTINGS, *self._own_fields)}
        return self.settings | without_nulls(named)

    def _sources(self) -> list[Source]:
        return [source for source in self.sources if source]

    def _state(self) -> object:
        keys = [message_key(self._shape.as_message(i), Strictness.VERBATIM) for i in self._items]
        return jsonio.dumps(self._request()), keys, list(self.sources)

    def _check_items(self) -> None:
        if len(self._items) != len(self.sources):
            raise HistoryError(
                f"The history has {len(self._items)} items but {len(self.sources)} sources. "
                "Change both lists alike, or use append() and pop()."
            )
        for index, (item, source) in enumerate(zip(self._items, self.sources, strict=True)):
            if not isinstance(item, dict):
                raise HistoryError(f"Item {index} is a {type(item).__name__}, not a dict.")
            if source and not self._shape.is_faithful(item, self._shape.original(source)):
                raise HistoryError(
                    f"Item {index} differs from {source}. To edit it, set sources[{index}] to "
                    "None or use replace()."
                )

    def _compose(self, tokenizers: Tokenizers, model: str) -> record.Record:
        chat = self.to_chat()
        messages: list[JsonObject] = []
        samples = {}
        for message, source in zip(chat.messages, chat.sources, strict=True):
            sample = chat._sample(source)
            if messages and _is_prefill(messages[-1], source):
                message = continued(messages.pop(), message)
            # With its reasoning removed, a reply is no longer the ids that were sampled.
            if sample and (reasoning_of(message) or not reasoning_of(sample.generation.message)):
                samples[len(messages)] = sample
            messages.append(message)
        request = chat._request() | {"messages": messages}
        return composer.tokenize_messages(
            request, samples, tokenizers, model=model, edited=self.edited
        )


@dataclass(eq=False)
class ChatHistory(ItemHistory):
    """A conversation in Chat Completions' shape. It may also be built from plain messages."""

    messages: list[JsonObject] = field(default_factory=list)

    _shape = SHAPES[Protocol.CHAT]

    def to_chat(self) -> "ChatHistory":
        return self


def _is_prefill(message: JsonObject, following: Source | None) -> bool:
    """Whether the reply that follows a message only went on from it, in the same turn."""
    if following is None or following.generation is None or message.get("role") != "assistant":
        return False
    return Sample(following.exchange, following.generation).is_prefilled


def _plain_item(value: object) -> Any:
    """Return a copy in which the SDKs' objects are the dicts that they would send."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_unset=True, by_alias=True)
    if isinstance(value, dict):
        return {key: _plain_item(inner) for key, inner in value.items()}
    return [_plain_item(inner) for inner in value] if isinstance(value, list | tuple) else value
