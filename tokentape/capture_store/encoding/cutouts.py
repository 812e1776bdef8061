"""Cutting the images out of a body, and pasting them back byte for byte.

An image's base64 gives way to a reference: a mark, its hash and how its text was escaped. What is
left is still JSON, and is parsed without ever reading an image.
"""

import base64
import hashlib
import re
from collections.abc import Mapping
from typing import Any

from cachetools import LRUCache

from tokentape.capture_store.encoding.sections import Sections
from tokentape.model import jsonio
from tokentape.model.images import UNKNOWN_TYPE, media_type_of

# JSON has one spelling of these characters, so a search of its bytes finds them all.
_MARK, _PARSED_MARK = rb"\u0007\u0000\u0006\u0001", "\x07\x00\x06\x01"
_HEX_DIGITS = 64
_REFERENCE = re.compile(re.escape(_MARK) + rb"([0-9a-f]{64})(\d)")
_OPENING = re.compile(rb';base64,|"data"\s*:\s*"')
# PHP and Swift escape the slash, and .NET the plus. The positions are stored.
_ESCAPES = ((b"", b""), (b"/", rb"\/"), (b"+", rb"\u002B"))
_TEXTS_REMEMBERED = 16_384

Hash = bytes


class Cutter:
    """Remembers recent images by a hash of their text, so that a resent one is not decoded."""

    def __init__(self) -> None:
        self._known: LRUCache[bytes, tuple[Hash, int] | None] = LRUCache(_TEXTS_REMEMBERED)

    def cut(self, bodies: Sections) -> tuple[Sections, dict[Hash, memoryview]]:
        """Return the bodies without their images, and each image's text."""
        texts: dict[Hash, memoryview] = {}
        has_images = any(b";base64," in raw or b'"base64"' in raw for raw in bodies.values())
        if not has_images or any(_MARK in raw for raw in bodies.values()):
            return bodies, texts
        return {name: self._cut(raw, texts) for name, raw in bodies.items()}, texts

    def _cut(self, raw: bytes, texts: dict[Hash, memoryview]) -> bytes:
        view, parts = memoryview(raw), list[bytes | memoryview]()
        done = at = 0
        while (found := _OPENING.search(raw, at)) and (at := raw.find(b'"', found.end())) > 0:
            if known := self._identify(text := view[found.end() : at]):
                texts[known[0]] = text
                reference = b"%b%b%d" % (_MARK, known[0].hex().encode(), known[1])
                parts += [view[done : found.end()], reference]
                done = at
        return b"".join([*parts, view[done:]])

    def _identify(self, text: memoryview) -> tuple[Hash, int] | None:
        if (key := hashlib.sha256(text).digest()) not in self._known:
            self._known[key] = _hash_and_spelling(text)
        return self._known[key]


def _hash_and_spelling(text: memoryview) -> tuple[Hash, int] | None:
    """Return None unless the text is an image that can be written back exactly."""
    if media_type_of(data := decode(text)) == UNKNOWN_TYPE:
        return None
    plain, written = base64.b64encode(data), bytes(text)
    ways = (way for way in range(len(_ESCAPES)) if _spelled(plain, way) == written)
    return next(((hashlib.sha256(data).digest(), way) for way in ways), None)


def decode(text: memoryview) -> bytes:
    """Return nothing for what is not base64."""
    try:
        return base64.b64decode(jsonio.loads(b'"%b"' % bytes(text)))
    except ValueError:
        return b""


class Paster:
    def __init__(self, images: Mapping[Hash, bytes]) -> None:
        self._images = images
        self._strings: dict[str, str] = {}

    def into_bytes(self, raw: bytes) -> bytes:
        return _REFERENCE.sub(lambda found: _spelled(self._text(found[1]), int(found[2])), raw)

    def into_value(self, value: Any) -> Any:
        """All values share one string for an image, however often it was sent."""
        if isinstance(value, dict):
            return {self.into_value(key): self.into_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.into_value, value))
        if not isinstance(value, str) or _PARSED_MARK not in value:
            return value
        if value not in self._strings:
            head, _, reference = value.partition(_PARSED_MARK)
            self._strings[value] = head + self._text(reference[:_HEX_DIGITS].encode()).decode()
        return self._strings[value]

    def _text(self, digits: bytes) -> bytes:
        return base64.b64encode(self._images[bytes.fromhex(digits.decode())])


def _spelled(text: bytes, way: int) -> bytes:
    return text.replace(*_ESCAPES[way])
