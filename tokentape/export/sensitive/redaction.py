"""Replacing the sensitive values of one trajectory, in any JSON."""

import json
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import Any

from cachetools import LRUCache, cached

from tokentape.export.sensitive.detection import DIGITS, Detector, Find, Kind, digits_of
from tokentape.export.sensitive.escapes import Unescaped, readings
from tokentape.model import jsonio
from tokentape.model.images import UNKNOWN_TYPE, bytes_in, is_data_url, media_type_of

_Change = Callable[[tuple[str, ...], str], Sequence[str]]
"""Takes texts that are read as one, and their key."""

_BASE64_URL = re.compile(
    r"(?i:data:(?P<medium>image|audio|video|application/pdf)?)[^,]{0,100};base64,[\w+/=\s]*"
)
_BASE64 = re.compile(r"[A-Za-z0-9+/]{64,}=*")
_SMALLEST_NUMBER = 1_000_000
_LONGEST_DIALLING_PREFIX = 5
_SHORTEST_KNOWN, _SHORTEST_INSIDE_WORDS = 6, 12


class Redactor:
    """Learns the values first, since one that its context gives away may recur without that."""

    def __init__(self, detector: Detector) -> None:
        self._detector = detector
        self.counts: Counter[str] = Counter()
        """Distinct values by kind."""
        self._same_as: dict[tuple[Kind, str], str] = {}
        self._placeholders: dict[tuple[Kind, str], str] = {}
        self._texts: dict[str, Kind] = {}
        self._numbers: dict[str, Kind] = {}
        self._finds: dict[tuple[tuple[str, ...], str], list[Find]] = {}
        self._redacted: dict[tuple[tuple[str, ...], str], Sequence[str]] = {}

    def learn(self, value: Any) -> None:
        _mapped(value, "", self._learn)

    def redact(self, value: Any) -> Any:
        return _mapped(value, "", self._redact) if self.counts else value

    def holds_any(self, value: Any) -> bool:
        """Whether there is a value that was learned."""
        found = []

        def look(texts: tuple[str, ...], key: str) -> Sequence[str]:
            found.append(tuple(self._redact(texts, key)) != texts)
            return texts

        if self.counts:
            _mapped(value, "", look)
        return any(found)

    def _learn(self, texts: tuple[str, ...], key: str) -> Sequence[str]:
        self._found(texts, key)
        return texts

    def _found(self, texts: tuple[str, ...], key: str) -> list[Find]:
        if (finds := self._finds.get((texts, key))) is not None:
            return finds
        finds = [*self._detector.find("".join(texts), key)]
        if len(texts) > 1:  # A value may be cut across parts, or end only where its part does.
            for text, at in zip(texts, accumulate(map(len, texts), initial=0), strict=False):
                own = self._detector.find(text)
                finds += (f._replace(start=f.start + at, end=f.end + at) for f in own)
        self._finds[texts, key] = merged = _merged(finds)
        for _, _, kind, value in merged:
            self._remember(kind, value, value)
            self._placeholder(kind, value)
        # A value that one of its kind covers may recur alone. Two that begin together are one
        # value, on whose end two readings disagree.
        for start, _, kind, value in finds:
            whole = merged[bisect_right(merged, start, key=attrgetter("start")) - 1]
            if kind is whole.kind:
                same = self._same_as[kind, whole.value] if start == whole.start else value
                self._remember(kind, value, same)
        return merged

    def _placeholder(self, kind: Kind, value: str) -> str:
        """Numbered on first use, so that how a text was cut into parts shifts no number."""
        if (key := (kind, self._same_as[kind, value])) not in self._placeholders:
            self.counts[kind.value] += 1
            self._placeholders[key] = kind.placeholder(self.counts[kind.value])
        return self._placeholders[key]

    def _remember(self, kind: Kind, value: str, same_as: str) -> None:
        if (kind, value) in self._same_as:
            return
        self._same_as[kind, value] = same_as
        self._redacted.clear()
        if kind in (Kind.PHONE, Kind.CARD):
            self._numbers[value] = kind
        elif kind is not Kind.EMAIL and len(value) >= _SHORTEST_KNOWN:
            self._texts[value] = kind

    def _redact(self, texts: tuple[str, ...], key: str) -> Sequence[str]:
        if (texts, key) not in self._redacted:
            whole = "".join(texts)
            recurring = (find for read in readings(whole) for find in self._recurring(read))
            finds = _merged([*self._found(texts, key), *recurring])
            changed = self._replaced(texts, finds)
            if finds and len(texts) == 1 and _parsed(changed[0]) is None and _parsed(whole):
                # A number has become a placeholder, which needs quotes.
                changed = [json.dumps(self.redact(_parsed(whole)), ensure_ascii=False)]
            self._redacted[texts, key] = changed
        return self._redacted[texts, key]

    def _recurring(self, read: Unescaped) -> Iterator[Find]:
        text = read.text
        for value in [value for value in self._texts if value in text]:
            edge = "" if len(value) >= _SHORTEST_INSIDE_WORDS else "[A-Za-z0-9]"
            pattern = f"(?<!{edge}){re.escape(value)}(?!{edge})" if edge else re.escape(value)
            for match in re.finditer(pattern, text):
                yield Find(*read.span(*match.span()), self._texts[value], value)
        for run in DIGITS.finditer(text) if self._numbers else ():
            digits = digits_of(run[0])
            places = [run.start() + n for n, sign in enumerate(run[0]) if sign.isdecimal()]
            for start in range(len(digits)):
                for value in (digits[start : start + size] for size in range(7, 20)):
                    if kind := self._numbers.get(value):
                        # Other numbers in the run stay, but not a phone's country code.
                        has_code = kind is Kind.PHONE and start <= _LONGEST_DIALLING_PREFIX
                        first = run.start() if has_code else places[start]
                        end = places[start + len(value) - 1] + 1
                        yield Find(*read.span(first, end), kind, value)

    def _replaced(self, texts: tuple[str, ...], finds: list[Find]) -> list[str]:
        """A placeholder stands in the part where its value began."""
        changed = []
        for text, offset in zip(texts, accumulate(map(len, texts), initial=0), strict=False):
            pieces, at = [], 0
            for start, end, kind, value in finds:
                if offset < end and start < offset + len(text):
                    placeholder = self._placeholder(kind, value) if start >= offset else ""
                    pieces += [text[at : max(start - offset, 0)], placeholder]
                    at = end - offset
            changed.append("".join([*pieces, text[at:]]))
        return changed


def _merged(finds: list[Find]) -> list[Find]:
    """Make one of those that overlap, which goes by the first of them."""
    merged: list[Find] = []
    for find in sorted(finds, key=lambda f: (f.start, f.kind is not Kind.CREDENTIAL, -f.end)):
        if merged and find.start < merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(find.end, merged[-1].end))
        else:
            merged.append(find)
    return merged


def _mapped(value: Any, key: str, change: _Change) -> Any:
    """Change each text of a JSON value, keys and long numbers included."""
    if isinstance(value, str):
        return value if _is_media(value, key) else change((value,), key)[0]
    if isinstance(value, dict):
        return {
            _mapped(name, "", change): _mapped(item, name, change) for name, item in value.items()
        }
    if isinstance(value, list):
        parts = {
            at: item["text"]
            for at, item in enumerate(value)
            if isinstance(item, dict) and isinstance(item.get("text"), str)
        }
        if len(parts) < 2:
            return [_mapped(item, key, change) for item in value]
        texts = dict(zip(parts, change(tuple(parts.values()), ""), strict=True))
        return [
            _mapped(item | {"text": ""}, key, change) | {"text": texts[at]}
            if at in texts
            else _mapped(item, key, change)
            for at, item in enumerate(value)
        ]
    # Of random 63-bit seeds, some in a hundred pass for a card.
    if type(value) in (int, float) and _SMALLEST_NUMBER <= abs(value) < 1e40 and key != "seed":
        (changed,) = change((str(value),), key)
        return value if changed == str(value) else changed
    return value


def _is_media(text: str, key: str) -> bool:
    """Its letters say nothing about what it shows, and changing them would break it."""
    may_be = is_data_url(text) or (key in ("data", "file_data") and len(text) > 1024)
    return may_be and _is_encoded_medium(text)


# Each call repeats the images before it. The key keeps none of them in memory.
@cached(LRUCache(4096), key=lambda text: (hash(text), len(text)))
def _is_encoded_medium(text: str) -> bool:
    if url := _BASE64_URL.fullmatch(text):
        return bool(url["medium"]) or media_type_of(bytes_in(text)) != UNKNOWN_TYPE
    return bool(_BASE64.fullmatch(text))


def _parsed(text: str) -> Any:
    try:
        return jsonio.loads_exact(text) if text.lstrip()[:1] in ("{", "[") else None
    except ValueError:
        return None
