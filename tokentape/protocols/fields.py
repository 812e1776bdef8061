"""Reading a request whose shape nobody has checked yet."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from tokentape.model.jsonio import JsonObject
from tokentape.protocols.base import UntranslatableError

T = TypeVar("T")

_NAMES = {str: "a string", dict: "an object", list: "a list", bool: "true or false"}


@dataclass(slots=True)
class Node:
    """An object in a request. It knows its place, so that an error can name it."""

    value: JsonObject
    path: str = ""

    def need(self, key: str, kind: type[T]) -> T:
        value = self.value.get(key)
        if not isinstance(value, kind):
            raise UntranslatableError(f"{self.path}{key} must be {_NAMES[kind]}.")
        return value

    def get(self, key: str, kind: type[T]) -> T:
        """Return a field, or the empty value of its kind if it is absent."""
        return kind() if self.value.get(key) is None else self.need(key, kind)

    def child(self, key: str) -> "Node":
        return Node(self.get(key, dict), f"{self.path}{key}.")

    def children(self, key: str) -> Iterator["Node"]:
        items: list[Any] = self.get(key, list)
        for index, item in enumerate(items):
            if not isinstance(item, dict):
                raise UntranslatableError(f"{self.path}{key}.{index} must be an object.")
            yield Node(item, f"{self.path}{key}.{index}.")

    def blocks(self, key: str) -> list["Node"]:
        """Return content blocks. A string is short for one text block."""
        content = self.value.get(key)
        if isinstance(content, str):
            return [Node({"type": "text", "text": content}, f"{self.path}{key}.")]
        return list(self.children(key))

    @property
    def tag(self) -> str:
        return self.need("type", str)

    def refusal(self, what: str, advice: str = "") -> UntranslatableError:
        place = self.path.removesuffix(".")
        return UntranslatableError(
            f"{place}: {what} has no form in Chat Completions. {advice}".rstrip()
        )
