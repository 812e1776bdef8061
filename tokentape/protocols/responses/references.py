"""Items that a request names by id instead of sending them again.

An item's id holds that of its response, so the store needs no index of items.
"""

import re
from collections.abc import Iterable

from tokentape.model.jsonio import JsonObject, objects

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]+)_\d+")


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def is_reference(item: JsonObject) -> bool:
    kind = item.get("type")
    return kind == "item_reference" if kind else "id" in item and "role" not in item


def referenced_responses(request: JsonObject) -> set[str]:
    named = (str(item.get("id")) for item in objects(request.get("input")) if is_reference(item))
    return {f"resp_{found[1]}" for found in map(_ITEM_ID.fullmatch, named) if found}


def resolved(request: JsonObject, responses: Iterable[JsonObject]) -> JsonObject:
    """Put the items of these responses in place of their references. Other references stay."""
    known = {item.get("id"): item for each in responses for item in objects(each.get("output"))}
    items = [
        known.get(str(item.get("id")), item)
        if isinstance(item, dict) and is_reference(item)
        else item
        for item in request["input"]
    ]
    return request | {"input": items}
