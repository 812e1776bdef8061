"""Text as search terms. We cut it ourselves, so that every database gives the same answers.

A term is a word, or one sign such as `_` or an emoji. In scripts that put no spaces between words,
each character makes a term with the one after it. No term holds ASCII punctuation, so none can be
query syntax. Terms are stored: what changes them must also have stores indexed again.
"""

import hashlib
import re
import string
import unicodedata
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
import regex

from tokentape.model.arrays import shared_prefix_length

MAX_PHRASE_TERMS = 100
MAX_TERM_BYTES = 40

# Folding leaves no full-width character, so these and the signs below can stand for nothing else.
BREAK = "\uff58"
"""Stands between two texts, so that no phrase runs from one into the next."""
_DIGEST, _TAG = "\uff44", "\uff54"
_SIGNS = {ord(sign): ord(sign) + 0xFEE0 for sign in string.punctuation}
_LOOKALIKES = str.maketrans("øłđ\u0131\u2018\u2019\u201c\u201d", "oldi''\"\"")

NO_SPACES = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Line_Break=SA}\u30fc]"
"""The characters of scripts that put no spaces between words, as a class for `regex`."""
INVISIBLE = r"\p{Default_Ignorable_Code_Point}"
_UNITS = rf"[[\p{{L}}\p{{N}}\p{{M}}]--{NO_SPACES}]+|[^\s\p{{Cc}}\p{{Cs}}]"
_UNIT = regex.compile(_UNITS, regex.V1)
_UNIT_BACKWARDS = regex.compile(_UNITS, regex.V1 | regex.REVERSE)
_UNSPACED = regex.compile(NO_SPACES)
# Accents, Hebrew and Arabic vowel points, and what is invisible. Other marks are letters in effect.
_IGNORED = regex.compile(
    r"[\u0300-\u0337\u0339-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u0640\u064b-\u0652\u0670"
    rf"{INVISIBLE}]+"
)
_ENCODED = re.compile(r"[A-Za-z0-9+/]{256,}")
_DATA_URL = re.compile(r";base64,[A-Za-z0-9+/]*")


class Phrase(NamedTuple):
    terms: tuple[str, ...]
    is_open: bool = False
    """Whether the last term is only how a term of the text begins."""


def phrase_of(text: str) -> Phrase:
    """Raise ValueError for one that cannot be looked for."""
    units = _UNIT.findall(fold(text))
    if not units:
        raise ValueError("the phrase has no word or sign to look for")
    if len(units) > MAX_PHRASE_TERMS:
        raise ValueError(
            f"a phrase has at most {MAX_PHRASE_TERMS} words and signs, not {len(units)}. In "
            "scripts without spaces, each character counts"
        )
    terms = _terms(units)
    if not _UNSPACED.match(units[-1]):
        return Phrase(tuple(terms))
    # The text may go on with any character, or with none.
    is_paired = len(units) > 1 and _UNSPACED.match(units[-2])
    return Phrase(tuple(terms[:-1])) if is_paired else Phrase(tuple(terms), is_open=True)


def checked_phrase(text: str) -> str:
    phrase_of(text)
    return text


def tag_term(kind: str, tag: int) -> str:
    """Return a term that stands for a fact about a call, and that no text gives."""
    return f"{_TAG}{kind}{tag % (1 << 64):x}"


def fold(text: str) -> str:
    """Remove case, accents and base64 data."""
    text = _ENCODED.sub(" ", _DATA_URL.sub(";base64, ", text))
    if text.isascii():
        return text.lower()
    plain = _IGNORED.sub("", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", plain).translate(_LOOKALIKES)


def terms_of(folded: str) -> list[str]:
    return _terms(_UNIT.findall(folded))


def changed_part(before: str, folded: str) -> str:
    """Return as much of a folded text as has every phrase that the other one lacks."""
    old, new = (
        np.frombuffer(t.encode("utf-32-le", "surrogatepass"), "<i4") for t in (before, folded)
    )
    head = shared_prefix_length(old, new)
    tail = shared_prefix_length(old[head:][::-1], new[head:][::-1])
    earlier = islice(_UNIT_BACKWARDS.finditer(folded, 0, head), MAX_PHRASE_TERMS, None)
    later = islice(_UNIT.finditer(folded, len(folded) - tail), MAX_PHRASE_TERMS, None)
    return folded[next((u.start() for u in earlier), 0) : next((u.end() for u in later), None)]


def _terms(units: list[str]) -> list[str]:
    """Each distinct unit is looked at once."""
    special = [
        unit
        for unit in set(units)
        if not (unit.isascii() and unit.isalnum() and len(unit) <= MAX_TERM_BYTES)
    ]
    if unspaced := set(filter(_UNSPACED.match, special)):
        pairs = pairwise([*units, ""])
        units = [a + b if a in unspaced and b in unspaced else a for a, b in pairs]
    spelled = {unit: _spelled(unit) for unit in special if unit not in unspaced}
    return list(map(spelled.get, units, units)) if spelled else units


def _spelled(unit: str) -> str:
    if len(data := unit.encode()) > MAX_TERM_BYTES:
        return _DIGEST + hashlib.blake2b(data, digest_size=10).hexdigest()
    return unit.translate(_SIGNS)
