"""The library's objects as strict JSON, which has no NaN and no infinity."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tokentape.model import jsonio
from tokentape.model.jsonio import JsonObject, without_nulls

Path = list[str | int]
_NON_FINITE = "non_finite"


def plain(value: Any, non_finite: list[Any] | None = None, path: Path | None = None) -> Any:
    """Return JSON values, with null for each NaN or infinity, whose place goes to `non_finite`."""
    path = path or []
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: plain(item, non_finite, [*path, key]) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, non_finite, [*path, at]) for at, item in enumerate(value)]
    if isinstance(value, float) and not math.isfinite(value):
        if non_finite is not None:
            non_finite.append([path, str(value)])
        return None
    if value is None or isinstance(value, str | int | float):
        return value
    cause = "has a key that is no string" if isinstance(value, dict) else "is not JSON"
    raise TypeError(f"{'.'.join(map(str, path))}, a {type(value).__name__}, {cause}.")


def dump_labels(**labels: Any) -> JsonObject:
    """A list of places tells a NaN from a null and from the text "NaN", at any depth."""
    places: list[Any] = []
    dumped: JsonObject = plain(labels, places)
    return dumped | {_NON_FINITE: places} if places else dumped


def load_labels(dumped: JsonObject, *names: str) -> JsonObject:
    labels: JsonObject = plain({name: dumped[name] for name in names if name in dumped})
    for (*path, last), spelled in dumped.get(_NON_FINITE, ()):
        holder = labels
        for step in path:
            holder = holder[step]
        holder[last] = float(spelled)
    # ART writes a NaN as a string.
    for numbers, keys in ((labels, ["reward"]), (metrics := labels.get("metrics") or {}, metrics)):
        numbers.update({key: math.nan for key in keys if numbers.get(key) == "NaN"})
    return without_nulls(labels)


@contextmanager
def reading(kind: str, dumped: JsonObject | str | bytes) -> Iterator[JsonObject]:
    """Give the object, and turn whatever its reader stumbles over into a ValueError."""
    try:
        value = jsonio.loads_exact(dumped) if isinstance(dumped, str | bytes) else dumped
        if not isinstance(value, dict):
            raise ValueError(f"it is a {type(value).__name__}, not an object")
        yield value
    except KeyError as error:
        raise ValueError(f"This is not the JSON of a {kind}: it lacks {error}.") from None
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"This is not the JSON of a {kind}: {error}") from None
