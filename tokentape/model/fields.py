"""The names under which an object's attributes are stored or served."""

from collections.abc import Mapping
from typing import Any

from tokentape.model.jsonio import JsonObject


class Fields:
    """Written names are permanent, so they are listed and never taken from a class.

    After renaming an attribute, list it as `written_name=new_attribute`. A field that is added
    needs a default, since older data lacks it.
    """

    def __init__(self, listed: str) -> None:
        entries = (entry.split("=") for entry in listed.split())
        self._pairs = [(entry[0], entry[-1]) for entry in entries]

    def dump(self, item: object) -> JsonObject:
        return {name: getattr(item, attribute) for name, attribute in self._pairs}

    def load(self, written: Mapping[str, Any]) -> JsonObject:
        """Return the constructor's keywords. A field that is not listed is skipped."""
        return {attribute: written[name] for name, attribute in self._pairs if name in written}
