"""Text as a reader would take it, and the way back to how it is spelled.

Tool arguments and results hold JSON, addresses and HTML, often one inside another.
"""

import html
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from urllib.parse import unquote

import regex

from tokentape.model import jsonio
from tokentape.model.terms import INVISIBLE

# JSON inside JSON doubles each backslash, so their number does not count.
_HIGH_SURROGATE = r"\\+u[dD][89abAB][0-9a-fA-F]{2}(?=\\+u[dD][c-fC-F])"
_JSON = rf"(?:{_HIGH_SURROGATE})?\\*(?!\\\\){jsonio.ESCAPE}"
_ESCAPE = re.compile(
    rf"(?=\\)(?<!\\)(?:{_JSON}|\\+['_@])"
    r"|%(?:25){0,3}(?:[2-7][0-9A-Fa-f]|0[9ADad])"
    r"|%[C-Fc-f][0-9A-Fa-f](?:%[89ABab][0-9A-Fa-f]){1,3}"
    r"|&(?:#\d{2,5}|#x[0-9a-fA-F]{2,4}|[A-Za-z]{2,8});"
)
# macOS spells an accent apart from its letter. Looking for those is slower.
_BEYOND_ASCII = regex.compile(rf"{_ESCAPE.pattern}|{INVISIBLE}|\p{{L}}[\u0300-\u036f]+")
_INVISIBLE = regex.compile(INVISIBLE)
# As often part of a path or a password as an escape, so they are read both ways.
_RARE = ("\\b", "\\f")
_BACKSLASHES = re.compile(r"\\+")
_LOOKALIKES = {
    **{wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)},
    **dict.fromkeys((0xA0, 0x2007, 0x2009, 0x202F, 0x3000), ord(" ")),
    **dict.fromkeys((0x2010, 0x2011, 0x2012, 0x2013, 0x2212), ord("-")),
}


class Unescaped:
    def __init__(self, spelled: str, *, keeps_invisible: bool, keeps_rare: bool) -> None:
        parts, at, length = [], 0, 0
        # At both ends of each escape: the position in the text, and the one in its spelling.
        self._ours, self._theirs = [0], [0]
        for escape in (_ESCAPE if spelled.isascii() else _BEYOND_ASCII).finditer(spelled):
            if keeps_rare and escape[0].endswith(_RARE):
                continue
            meant = _meaning(escape[0]) if keeps_invisible else visible(_meaning(escape[0]))
            parts += [spelled[at : escape.start()], meant]
            start = length + escape.start() - at
            self._ours += [start, length := start + len(meant)]
            self._theirs += [escape.start(), at := escape.end()]
        text = "".join([*parts, spelled[at:]])
        self.text = text if text.isascii() else text.translate(_LOOKALIKES)

    def span(self, start: int, end: int) -> tuple[int, int]:
        """Return where a part of the text is spelled, without what is invisible around it."""
        first, last = bisect_right(self._ours, start) - 1, bisect_right(self._ours, end - 1)
        if last == len(self._ours) or self._ours[last] > end:
            last -= 1
        return (
            self._theirs[first] + start - self._ours[first],
            self._theirs[last] + end - self._ours[last],
        )


def readings(spelled: str) -> Iterator[Unescaped]:
    """An invisible character may stand inside a value, or be all that ends one."""
    for keeps_rare in (True, False) if any(rare in spelled for rare in _RARE) else (True,):
        yield (kept := Unescaped(spelled, keeps_invisible=True, keeps_rare=keeps_rare))
        if visible(kept.text) != kept.text:
            yield Unescaped(spelled, keeps_invisible=False, keeps_rare=keeps_rare)


def visible(text: str) -> str:
    return text if text.isascii() else _INVISIBLE.sub("", text)


@lru_cache(1024)
def _meaning(escape: str) -> str:
    if escape[0] == "\\":
        once = _BACKSLASHES.sub(r"\\", escape)
        return once[1] if once[1] in "'_@" else jsonio.unescaped(once)
    if escape[0] == "%":
        return unquote(escape if "%" in escape[1:] else f"%{escape[-2:]}")
    if escape[0] == "&":
        return html.unescape(escape)
    return unicodedata.normalize("NFC", escape)
