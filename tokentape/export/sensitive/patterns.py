"""The user's own patterns."""

from dataclasses import dataclass
from pathlib import Path

import regex

from tokentape.export.files import ExportError
from tokentape.formats.textfiles import decoded, lines_of


@dataclass(frozen=True, slots=True)
class Patterns:
    """What the user adds to the detector, and takes from it."""

    sensitive: tuple[str, ...] = ()
    harmless: tuple[str, ...] = ()
    phone_regions: tuple[str, ...] = ()


def check_pattern(pattern: str) -> str:
    try:
        compiled = regex.compile(pattern)
    except regex.error as error:
        raise ValueError(f"{pattern!r} is no regular expression: {error}") from None
    if compiled.fullmatch(""):
        raise ValueError(f"{pattern!r} matches an empty text")
    return pattern


def read_patterns(path: Path) -> list[str]:
    """A pattern that is misread finds nothing and nobody notices, so every doubt is an error."""
    patterns = []
    try:
        with path.expanduser().open("rb") as file:
            lines = list(lines_of(decoded(file)))
    except (OSError, ValueError) as error:
        raise ExportError(f"--sensitive-patterns-file: {error}") from None
    for number, line in enumerate(lines, 1):
        try:
            if regex.search(r"\p{Surrogate}", line):
                raise ValueError("this is not UTF-8. Save the file as that")
            if regex.fullmatch(r"""(["']).*\1|#(?:\s.*)?""", line.strip()):
                raise ValueError(
                    "the file takes no comments, and no quotes around a pattern. To search for "
                    "that first sign, put a backslash before it"
                )
            patterns += [check_pattern(line.strip())] if line.strip() else []
        except ValueError as error:
            raise ExportError(f"{path}, line {number}: {error}.") from None
    if not patterns:
        raise ExportError(f"{path} holds no pattern.")
    return patterns
