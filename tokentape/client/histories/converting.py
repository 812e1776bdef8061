"""Messages and Responses histories, and their way to Chat, which is the proxy's own translation."""

from abc import abstractmethod
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace

from tokentape.client.errors import HistoryError
from tokentape.client.histories.chat import ChatHistory, ItemHistory
from tokentape.client.histories.shapes import SHAPES
from tokentape.client.histories.source import Source
from tokentape.client.histories.tracing import Traced
from tokentape.model.exchange import Exchange, Generation, Protocol
from tokentape.model.jsonio import JsonObject, as_object
from tokentape.protocols import messages, responses
from tokentape.protocols.base import UntranslatableError
from tokentape.protocols.messages.request import chat_messages
from tokentape.protocols.responses.items import is_sealed_elsewhere
from tokentape.protocols.translating import Field, arranged

_Converted = Iterator[tuple[JsonObject, Source | None]]
_SOURCE = "_source"


class _Converting(ItemHistory):
    def to_chat(self) -> ChatHistory:
        """Return the history as Chat messages, with all its evidence.

        Raise HistoryError for whatever has no faithful text form.
        """
        self._validate(self.model)
        try:
            request = self._chat_request()
            tagged = arranged([message | {_SOURCE: source} for message, source in self._convert()])
        except UntranslatableError as error:
            raise HistoryError(f"The history cannot be converted to Chat: {error}") from error
        placed = []
        for message in tagged:
            source = message.pop(_SOURCE, None)
            if not isinstance(message["content"], str):
                raise HistoryError("The history cannot be converted to Chat: it holds an image.")
            placed.append((message, source and replace(source, _converted=deepcopy(message))))
        chat = ChatHistory._of(request, placed)
        chat._attach(self._origin, edited=self.edited)
        return chat

    def _check_system(self, name: str) -> None:
        exchange = getattr(self, f"{name}_source")
        if exchange and getattr(self, name) != as_object(exchange.request).get(name):
            raise HistoryError(
                f"`{name}` differs from that of {exchange.id}. "
                f"To edit it, set {name}_source to None."
            )

    @abstractmethod
    def _chat_request(self) -> JsonObject: ...

    @abstractmethod
    def _convert(self) -> _Converted: ...


@dataclass(eq=False)
class MessagesHistory(_Converting):
    """A conversation in the shape of Anthropic's Messages."""

    messages: list[JsonObject] = field(default_factory=list)
    system: str | list[JsonObject] | None = field(default=None, kw_only=True)
    system_source: Exchange | None = field(default=None, kw_only=True, repr=False)

    _shape = SHAPES[Protocol.MESSAGES]
    _own_fields = ("system",)

    def _note(self, traced: Traced, last: Exchange) -> None:
        self.system_source = last if self.system else None

    def _check_items(self) -> None:
        super()._check_items()
        self._check_system("system")

    def _chat_request(self) -> JsonObject:
        return messages.to_chat(self._request() | {"messages": self.messages})

    def _convert(self) -> _Converted:
        for system in chat_messages(Field({"system": self.system, "messages": []})):
            yield system, Source(self.system_source) if self.system_source else None
        for item, source in zip(self.messages, self.sources, strict=True):
            for message in chat_messages(Field({"messages": [item]})):
                yield message, source


@dataclass(eq=False)
class ResponsesHistory(_Converting):
    """A conversation in the shape of OpenAI's Responses, with the responses it continues."""

    input: list[JsonObject] = field(default_factory=list)
    instructions: str | None = field(default=None, kw_only=True)
    instructions_source: Exchange | None = field(default=None, kw_only=True, repr=False)
    previous_response_id: str | None = field(default=None, kw_only=True)
    """A response or conversation that comes before `input`, but was not captured."""

    _shape = SHAPES[Protocol.RESPONSES]
    _items_field = "input"
    _own_fields = ("instructions", "previous_response_id")

    def _note(self, traced: Traced, last: Exchange) -> None:
        self.instructions_source = last if self.instructions else None
        self.previous_response_id = traced.unknown_start

    def _check_items(self) -> None:
        super()._check_items()
        self._check_system("instructions")

    def _chat_request(self) -> JsonObject:
        for index, item in enumerate(self.input):
            sealed = str(item.get("encrypted_content") or "")
            if is_sealed_elsewhere(sealed) and not item.get("content"):
                raise UntranslatableError(
                    f"input[{index}] is encrypted, and no summary is its text."
                )
        return responses.to_chat(self._request() | {"input": self.input})

    def _convert(self) -> _Converted:
        if self.instructions:
            source = Source(self.instructions_source) if self.instructions_source else None
            yield {"role": "system", "content": self.instructions}, source
        for item, source in zip(self.input, self.sources, strict=True):
            if item.get("type") == "compaction" and source and source.generation:
                raise UntranslatableError(
                    "the model wrote its compaction item under another prompt."
                )
        for run in self._runs():
            for message, indices in responses.chat_messages([self.input[at] for at in run]):
                yield message, _joined([self.sources[run[at]] for at in indices])

    def _runs(self) -> Iterator[list[int]]:
        """Cut the items wherever one generation follows another, so that no message spans two."""
        run: list[int] = []
        writer: Generation | None = None
        for at, source in enumerate(self.sources):
            generation = source and source.generation
            if generation and writer and generation is not writer:
                yield run
                run = []
            run.append(at)
            writer = generation or writer
        yield run


def _joined(sources: list[Source | None]) -> Source | None:
    """Return the source of a message that several items make. One edited item leaves it none."""
    known = [source for source in sources if source]
    if len(known) < len(sources):
        return None
    if resent := next((source for source in known if source.output_indices is None), None):
        return resent
    return replace(
        known[0], output_indices=tuple(at for s in known for at in s.output_indices or ())
    )
