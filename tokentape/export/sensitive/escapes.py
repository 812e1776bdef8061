"""Text as a reader would take it, and the way back to how it is spelled.

Tool arguments and results hold JSON, addresses and HTML, often one inside another.
"""

import html
import re
import unicodedata
from bisect import bisect_right
from urllib.parse import unquote

import regex

from tokentape.model.terms import INVISIBLE

_ESCAPE = re.compile(
    r"""(?<!\\)\\+(?:u[0-9a-fA-F]{4}|[nrt"'/_@])|%(?:25){0,3}(?:[2-7][0-9A-Fa-f]|0[9ADad])"""
    r"|%[C-Fc-f][0-9A-Fa-f](?:%[89ABab][0-9A-Fa-f]){1,3}"
    r"|&(?:#\d{2,5}|#x[0-9a-fA-F]{2,4}|[A-Za-z]{2,8});"
)
# macOS spells an accent apart from its letter. Looking for those is slower.
_BEYOND_ASCII = regex.compile(rf"{_ESCAPE.pattern}|{INVISIBLE}|\p{{L}}[\u0300-\u036f]+")
_INVISIBLE = regex.compile(INVISIBLE)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_LOOKALIKES = {
    **{wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)},
    **dict.fromkeys((0xA0, 0x2007, 0x2009, 0x202F, 0x3000), ord(" ")),
    **dict.fromkeys((0x2010, 0x2011, 0x2012, 0x2013, 0x2212), ord("-")),
}


class Unescaped:
    def __init__(self, spelled: str) -> None:
        parts, at, length = [], 0, 0
        # After each escape: the position in the text, and the one in its spelling.
        self._ours, self._theirs = [0], [0]
        for escape in (_ESCAPE if spelled.isascii() else _BEYOND_ASCII).finditer(spelled):
            if not (meant := _meaning(escape[0])).isascii():
                meant = _INVISIBLE.sub("", meant)
            parts += [spelled[at : escape.start()], meant]
            length += escape.start() - at + len(meant)
            self._ours.append(length)
            self._theirs.append(at := escape.end())
        text = "".join([*parts, spelled[at:]])
        self.text = text if text.isascii() else text.translate(_LOOKALIKES)

    def spelled_at(self, position: int) -> int:
        step = bisect_right(self._ours, position) - 1
        return self._theirs[step] + position - self._ours[step]


def _meaning(escape: str) -> str:
    if escape[0] == "\\":
        code = escape.lstrip("\\")
        return chr(int(code[1:], 16)) if code[0] == "u" else _CONTROLS.get(code, code)
    if escape[0] == "%":
        return unquote(escape if "%" in escape[1:] else f"%{escape[-2:]}")
    if escape[0] == "&":
        return html.unescape(escape)
    return unicodedata.normalize("NFC", escape)
