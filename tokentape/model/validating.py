"""What settings, options and REST bodies share in their use of pydantic."""

from collections.abc import Mapping
from typing import Any

from pydantic import AfterValidator

from tokentape.model.names import check_name


def name_of(kind: str) -> AfterValidator:
    return AfterValidator(lambda name: check_name(kind, name))


def cause_of(problem: Mapping[str, Any]) -> str:
    """Return the message of one of a ValidationError's errors, as our own check worded it."""
    return str(problem["msg"]).removeprefix("Value error, ")
