"""The Python examples of a Markdown page.

A page's blocks run in order, as one program. A comment on the line before a block changes that:

    <!-- test: lab -->                    it needs a real engine, and runs only in `make test-live`
    <!-- test: covered by tests/x.py -->  that file tests it, so here it is only compiled

A comment that opens with the line `<!-- test: setup` holds code that runs but is not shown.
"""

import re
import textwrap
from dataclasses import dataclass

_BLOCK = re.compile(
    r"^ *<!-- test: setup\n(?P<setup>.*?)^ *-->"
    r"|(?:^ *<!-- test: (?P<mark>[^\n]*?) -->\s*?)?"
    r"^ *```(?:python|py)\b[^\n]*\n(?P<shown>.*?)^ *```",
    re.DOTALL | re.MULTILINE,
)


@dataclass
class Example:
    code: str
    """It starts with blank lines, so that a traceback names the line of the page."""
    needs_lab: bool = False
    covered_by: str | None = None


def examples_in(page):
    examples, marks = [], 0
    for block in _BLOCK.finditer(page):
        part, mark = "shown" if block["setup"] is None else "setup", block["mark"]
        code = "\n" * page.count("\n", 0, block.start(part)) + textwrap.dedent(block[part])
        covered = re.fullmatch(r"covered by (tests/\S+)", mark or "")
        marks += part == "setup" or mark == "lab" or bool(covered)
        examples.append(Example(code, mark == "lab", covered and covered[1]))
    if marks != page.count("<!-- test:"):
        raise ValueError(f"A `test:` comment is unknown, or stands before no block.\n{__doc__}")
    return examples
