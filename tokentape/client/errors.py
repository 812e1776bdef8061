"""What the library raises."""

from collections import Counter

_ADVICE = {
    "no_tokenizer": "Pass base_model= (a hub id or a folder) or tokenizer= to tokenize().",
    "no_chat_template": "Pass chat_template= to tokenize().",
}


class TokentapeError(Exception):
    """The base of the library's own errors."""


class UnreachableError(TokentapeError, ConnectionError):
    """No answer came from the server."""


class ApiError(TokentapeError):
    """The server answered with an error. `type` is its name for the kind, such as `unavailable`."""

    def __init__(self, message: str, status: int = 0, type: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.type = type


class NotFoundError(ApiError, LookupError):
    """The server has no such trajectory, group, exchange or batch."""


class TooFewGroupsError(ApiError):
    """A batch was not taken. `usable` groups were there, and `skipped` counts the others by why."""

    usable: int
    skipped: Counter[str]


class HistoryError(TokentapeError, ValueError):
    """No single faithful history can be had, or an item contradicts its source."""


class AttributionError(TokentapeError, ValueError):
    """A record's content mask is unproved or empty."""


def advised(cause: str, failure: str | None) -> str:
    """Add the way out of an attribution failure, in the library's options."""
    return f"{cause.strip()} {_ADVICE.get(str(failure), '')}".strip()
