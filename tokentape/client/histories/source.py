"""Where an item of a history comes from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from tokentape.client.errors import HistoryError
from tokentape.model.exchange import Exchange, Generation
from tokentape.model.jsonio import JsonObject

T = TypeVar("T")


@dataclass(frozen=True, slots=True, repr=False)
class Source:
    """A place in an exchange's request or response. The indices that do not apply are None."""

    exchange: Exchange
    request_index: int | None = None
    """Among the request's `messages` or `input`."""
    choice_index: int | None = None
    prompt_index: int | None = None
    output_indices: tuple[int, ...] | None = None
    """The items of a Responses `output`: one, or all that make up a Chat message."""
    generation_index: int | None = None
    _converted: JsonObject | None = field(default=None, compare=False)
    """What the place became when its history was converted to Chat."""

    @property
    def output_index(self) -> int | None:
        indices = self.output_indices or ()
        return indices[0] if len(indices) == 1 else None

    @property
    def generation(self) -> Generation | None:
        """What wrote the item, with its ids and logprobs. None for a request's item."""
        index = self.generation_index if self.choice_index is None else self.choice_index
        return next((g for g in self.exchange.generations if g.index == index), None)

    def _indices(self) -> dict[str, object]:
        names = (name for name in self.__slots__ if name.endswith(("_index", "_indices")))
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def __repr__(self) -> str:
        indices = "".join(f", {name}={value}" for name, value in self._indices().items())
        return f"Source({self.exchange.id!r}{indices})"


def require_indices(source: Source, *allowed: set[str]) -> None:
    if set(source._indices()) not in allowed:
        raise HistoryError(f"{source} has indices that conflict, or lacks one.")


def generation_of(source: Source) -> Generation:
    if (generation := source.generation) is None:
        raise HistoryError(f"{source} has an index that is out of range.")
    return generation


def pick(items: Sequence[T], index: int | None, source: Source) -> T:
    if type(index) is not int or not 0 <= index < len(items):
        raise HistoryError(f"{source} has an index that is out of range.")
    return items[index]
