"""Writing values for people, in a page or a terminal."""

import json
import re
from typing import Any

import numpy as np

from tokentape.model import clock, jsonio

# What would act or hide instead of showing: controls but tab and newline, marks that reorder or
# break text, characters of no width that no script needs (a model reads them, and a person would
# not), and halves of surrogate pairs, which cannot be encoded.
_ACTIVE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069"
    "\u200b\u2060-\u2064\ufeff\U000e0000-\U000e007f\ud800-\udfff]"
)
_BASE64 = re.compile(r'((?:;base64,|"data": ")[\w+/]{24})([\w+/=]{1000,})')
NOTHING = "\N{EN DASH}"


def visible(text: str) -> str:
    """Spell as escapes the characters that would not show as themselves. Lines stay lines."""
    return _ACTIVE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def words(name: str) -> str:
    return name.replace("_", " ")


def number(value: float | None, sign: str = "-") -> str:
    """Six digits, or more where that leaves fewer than four after the point."""
    if value is None:
        return NOTHING
    if isinstance(value, int):
        return f"{value:{sign},}"
    digits = len(f"{abs(value):.0f}") + 4
    return f"{value:{sign}z.{min(max(digits, 6), 15)}g}"


def share(part: int, whole: int) -> str:
    """Only all is 100% and only none is 0%, since the exceptions are what people look for."""
    if not whole:
        return NOTHING
    if part in (0, whole):
        return f"{part / whole:.0%}"
    return f"{min(max(part / whole, 0.001), 0.999):.1%}"


def moment(microseconds: int) -> str:
    return clock.to_iso(microseconds)[:19].replace("T", " ")


def duration(microseconds: int) -> str:
    seconds = microseconds / clock.SECOND
    for unit, size in (("d", clock.DAY_SECONDS), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1000:.0f} ms"


def indented(value: Any) -> str:
    """Return JSON for reading. A list of numbers, such as token ids, stays on one line."""
    if isinstance(value, str):
        return value
    try:
        text = json.dumps(value, indent=2, ensure_ascii=False, default=_listed)
    except RecursionError:
        return jsonio.dumps(value).decode()
    text = _BASE64.sub(lambda found: f"{found[1]}… {len(found[2]):,} more, in the raw JSON", text)
    return re.sub(r"\[\n[-+\d.eNa,\s]+\]", lambda found: _on_one_line(found[0]), text)


def _listed(array: np.ndarray) -> Any:
    # Routed experts would be hundreds of numbers for each token.
    return array.tolist() if array.ndim == 1 else f"{array.shape} numbers, in the raw JSON"


def _on_one_line(numbers: str) -> str:
    return f"[{' '.join(numbers[1:-1].split())}]"
