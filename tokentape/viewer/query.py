"""Filters as they stand in a page's address. They are those of the REST API, and `problem`."""

from collections.abc import Callable
from contextlib import suppress
from datetime import date
from functools import partial
from typing import Any
from urllib.parse import urlencode

from starlette.exceptions import HTTPException
from starlette.requests import Request

from tokentape.capture_store.overview import Problem
from tokentape.capture_store.queries import Position
from tokentape.model import clock
from tokentape.model.names import one_of
from tokentape.model.terms import checked_phrase
from tokentape.model.trajectory import (
    KEYED_FILTERS,
    Filters,
    Sort,
    finite,
    is_keyed,
    keyed_filters,
    split_pair,
)

PAGE_SIZE = 50


def _sorted_value(text: str) -> float:
    return float(text) if text in ("inf", "-inf") else finite(text)


def _end(text: str) -> int:
    """To a person, "until" a day includes that day."""
    with suppress(ValueError):
        return clock.from_iso(date.fromisoformat(text).isoformat()) + clock.DAY
    return clock.from_iso(text)


def _truth(text: str) -> bool:
    if text not in ("true", "false"):
        raise ValueError(f"{text!r} is neither true nor false")
    return text == "true"


def _count(text: str) -> int:
    if not (text.isdecimal() and len(text) < 19):
        raise ValueError(f"{text!r} is not a whole number in range")
    return int(text)


def _position(text: str) -> Position:
    created_at, _, name = text.partition(":")
    if not name.isprintable():
        raise ValueError(f"{name!r} is no trajectory id")
    return _count(created_at), name


_FILTERS: dict[str, Callable[[str], Any]] = {
    "model": str,
    "run": str,
    "group": str,
    "since": clock.from_iso,
    "until": _end,
    "min_reward": finite,
    "max_reward": finite,
    "finished": _truth,
    "q": checked_phrase,
    "tool": str,
    "user": str,
    "min_length": _count,
    "max_length": _count,
}
_COMMON = ("q", "run", "group", "model", "since", "until", "min_reward", "max_reward")
"""The form shows these at once."""
_OTHERS: dict[str, Callable[[str], Any]] = {
    "problem": Problem.parse,
    "sort": partial(one_of, Sort),
    "older_than": _position,
    "at": _sorted_value,
    "start": _count,
    "branch": _count,
    "compare": str,
}


class Query:
    def __init__(self, request: Request, *others: str) -> None:
        """Read the filters and the named other parameters. Refuse the rest, and bad values."""
        self._filtering: list[tuple[str, str]] = []
        self._values: dict[str, Any] = {}
        self.pending = 0
        """How many trajectories the filters cannot judge yet."""
        readers = _FILTERS | {name: _OTHERS[name] for name in others}
        for name, text in request.query_params.multi_items():
            if name == "q":
                text = text.strip()
            if name in KEYED_FILTERS and text:  # The form's one field for all keys.
                key, text = _read({name: split_pair}, name, text)
                name = f"{name}.{key}"
            if is_keyed(name) or (text and name in _FILTERS):
                self._filtering.append((name, text))
            if text and not is_keyed(name):
                self._values[name] = _read(readers, name, text)
        try:
            keyed = keyed_filters(self._filtering)
        except ValueError as error:
            raise HTTPException(400, f"{error}.") from error
        self.filters = Filters(**{name: self.get(name) for name in _FILTERS}, **keyed)

    def get(self, name: str) -> Any:
        return self._values.get(name)

    @property
    def sort(self) -> Sort:
        return self.get("sort") or Sort.NEWEST

    @property
    def page(self) -> slice:
        start = self.get("start") or 0
        return slice(start, start + PAGE_SIZE)

    def typed(self, name: str) -> str:
        """Return a filter as it was written."""
        return dict(self._filtering).get(name, "")

    def pairs(self, kind: str) -> list[str]:
        """Return a keyed filter's entries as the form has them."""
        found = ((name.partition("."), text) for name, text in self._filtering)
        return [f"{key}={text}" for (name, _, key), text in found if name == kind]

    @property
    def is_filtering(self) -> bool:
        return bool(self._filtering)

    @property
    def has_rare_filters(self) -> bool:
        return any(name not in _COMMON for name, _ in self._filtering)

    def link(self, **changes: Any) -> str:
        """Return a query string with the same filters, but for these. None leaves one out."""
        pairs = [pair for pair in self._filtering if pair[0] not in changes]
        pairs += [(name, value) for name, value in changes.items() if value is not None]
        return f"?{urlencode(pairs, doseq=True, safe=':')}" if pairs else ""


def _read(readers: dict[str, Callable[[str], Any]], name: str, text: str) -> Any:
    if name not in readers:
        known = ", ".join([*readers, *(f"{kind}.KEY" for kind in KEYED_FILTERS)])
        raise HTTPException(400, f"{name!r} is no parameter of this page. It takes: {known}.")
    try:
        return readers[name](text)
    except ValueError as error:
        raise HTTPException(400, f"{name}: {str(error).removesuffix('.')}.") from error
