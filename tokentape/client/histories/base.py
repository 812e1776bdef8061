"""What every history can do: check its items against their sources, and become a record."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Unpack

from tokentape.client.errors import HistoryError
from tokentape.client.histories.source import Source
from tokentape.client.record import Record
from tokentape.client.tokenizing import Options, explained, records_of, tokenizers_for
from tokentape.engines.samples import Sample
from tokentape.model import record
from tokentape.model.exchange import Exchange
from tokentape.model.jsonio import JsonObject
from tokentape.tokenization.histories.tree import History
from tokentape.tokenization.templates.catalog import Tokenizers


@dataclass(frozen=True, slots=True)
class Origin:
    """The captured conversation that a view was made from."""

    exchanges: list[Exchange]
    history: History
    labels: Callable[[], JsonObject]
    """Gives the trajectory's fields of a record, as they are now."""


@dataclass(eq=False, kw_only=True)
class BaseHistory(ABC):
    model: str | None = None
    _origin: Origin | None = field(default=None, init=False, repr=False)
    _pristine: object = field(default=None, init=False, repr=False)
    """The `_state` that equals the origin."""

    @property
    def edited(self) -> bool:
        """Whether this is no longer the conversation that was served."""
        return self._state() != self._pristine if self._origin else bool(self._sources())

    def tokenize(self, *, model: str | None = None, **options: Unpack[Options]) -> Record:
        """Return the record. Raise HistoryError if an item contradicts its source."""
        if model and self.model and model != self.model:
            raise HistoryError(f"This is a history of {self.model!r}, not of {model!r}.")
        model = model or self.model
        self._validate(model)
        origin, tokenizers = self._origin, tokenizers_for(options)
        if origin and not self.edited:
            return records_of([origin.history], origin.exchanges, tokenizers, origin.labels())[0]
        if model is None:
            raise HistoryError("These messages come from no exchange. Pass model=.")
        with explained():
            built = self._compose(tokenizers, model)
        if origin is None:
            return Record._of(built)
        history = origin.history
        generations = history.marked(built.generations)
        return Record._of(built, id=history.id, generations=generations, **origin.labels())

    def _validate(self, model: str | None) -> None:
        self._check_items()
        for source in self._sources():
            if source.exchange.model != model:
                raise HistoryError(
                    f"{source} is of the model {source.exchange.model!r}, not of {model!r}."
                )

    def _sample(self, source: Source | None) -> Sample | None:
        """Return the generation whose ids and logprobs an item keeps, if there is one."""
        if source is None or (generation := source.generation) is None:
            return None
        sample = Sample(source.exchange, generation)
        # A reply that was copied from another history was not sampled under this prompt.
        return sample if not self._origin or sample in self._origin.history.samples else None

    def _attach(self, origin: Origin | None, *, edited: bool = False) -> None:
        self._origin, self._pristine = origin, None if edited else self._state()

    @abstractmethod
    def _sources(self) -> list[Source]: ...

    @abstractmethod
    def _state(self) -> object:
        """Return a value that changes with every edit that could change a token."""

    @abstractmethod
    def _check_items(self) -> None: ...

    @abstractmethod
    def _compose(self, tokenizers: Tokenizers, model: str) -> record.Record: ...
