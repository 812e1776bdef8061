"""Reading a request's fields, with errors that say where the fault is."""

from typing import Any, TypeVar

from tokentape.model.jsonio import JsonObject
from tokentape.protocols.base import UntranslatableError

_T = TypeVar("_T")
_NAMES: dict[type, str] = {str: "a string", list: "a list", dict: "an object"}


def typed(value: Any, kind: type[_T], where: str) -> _T:
    if not isinstance(value, kind):
        raise UntranslatableError(f"{where} must be {_NAMES[kind]}.")
    return value


def string(holder: JsonObject, key: str, where: str) -> str:
    return typed(holder.get(key), str, f"{where}.{key}")


def optional(value: Any, kind: type[_T], where: str) -> _T:
    """Return the value, or an empty one of its kind for null."""
    return kind() if value is None else typed(value, kind, where)


def entries(value: Any, where: str) -> list[tuple[JsonObject, str]]:
    """Return the objects of a list that may be null, each with its place."""
    places = ((entry, f"{where}[{n}]") for n, entry in enumerate(optional(value, list, where)))
    return [(typed(entry, dict, place), place) for entry, place in places]


def refusal(where: str, what: str, advice: str = "") -> UntranslatableError:
    message = f"{where} is {what}, which has no form in Chat Completions. {advice}"
    return UntranslatableError(message.rstrip())
