"""What commands print."""

from collections import Counter
from typing import Any

from rich.console import Console

from tokentape.model.names import printable

# Markup and emoji codes are off, so that users' text stays text.
out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


class CommandError(Exception):
    """Ends a command with a message and no traceback."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def listed(counts: Counter[Any]) -> str:
    return ", ".join(f"{count:,} {printable(name)}" for name, count in counts.most_common())
