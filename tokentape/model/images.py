"""The images and other media in messages. No pixel is ever decoded, and no address fetched."""

import base64
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from typing import Any, NamedTuple

from tokentape.model.jsonio import (
    JsonObject,
    as_object,
    fields_set,
    objects,
    text_bytes,
    without_nulls,
)

UNKNOWN_TYPE = "application/octet-stream"
# Only formats that hold nothing but pixels, since a browser is given these types.
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "image/bmp": rb"BM....\0\0\0\0",
    "image/avif": rb"....ftypavif",
}
_NOT_FOR_THE_MODEL = ("type", "cache_control", "image_url", "url")
_LONGEST_SETTING = 256


class MediaKind(StrEnum):
    IMAGE = "image"
    AUDIO = "audio"
    VIDEO = "video"
    FILE = "file"


_WORDS = {kind.value: kind for kind in MediaKind} | {"document": MediaKind.FILE}


class Medium(NamedTuple):
    """A content part for which a prompt's ids hold only placeholders."""

    message: int
    kind: MediaKind
    url: str | None
    """Of a Chat image: a data URL or an address."""
    settings: JsonObject
    payload: JsonObject
    """Its other fields, which may be large, such as a native image's `source`."""


def media_of(messages: Any, settings: JsonObject | None = None) -> list[Medium]:
    """Return the media of messages in any protocol, in order. `settings` hold for all of them."""
    return [
        _medium(index, kind, part, settings or {})
        for index, message in enumerate(messages if isinstance(messages, list) else ())
        if type(message) is dict and type(message.get("content")) is not str
        for kind, part in _media_parts(message)
    ]


def shared_with_media(
    shared_ids: int,
    ours: Iterable[object],
    theirs: Iterable[object],
    start_of: Callable[[int], int],
) -> int:
    """Equal ids are the same tokens only up to the first medium that differs.

    `start_of` takes its place among the media, and returns the first token that may be its.
    """
    pairs = enumerate(zip(ours, theirs, strict=False))
    first = next((at for at, (one, other) in pairs if one != other), None)
    return shared_ids if first is None else min(shared_ids, start_of(first))


def kind_of(part: JsonObject) -> MediaKind | None:
    """vLLM knows a part by its type, or else by its keys."""
    if (named := str(part.get("type") or list(part))) == "text":
        return None
    return next((kind for word, kind in _WORDS.items() if word in named), None)


def medium_key(part: JsonObject) -> str:
    """Equal for the parts that show the model the same, however they are spelled."""
    medium = _medium(0, MediaKind.IMAGE, part, {})
    rest = json.dumps([kind_of(part), medium.settings, medium.payload], sort_keys=True)
    return sha256_of(text_bytes(rest + (medium.url or "")))


def is_surely_media(part: JsonObject) -> bool:
    """For where any JSON may stand, in which `kind_of` would take a `profile` for a file."""
    named = str(part.get("type"))
    word = named.removeprefix("input_").removesuffix("_url")
    # A tool's own data may well have one of these as its type.
    return word in _WORDS and (named not in (MediaKind.AUDIO, MediaKind.VIDEO) or named in part)


def _media_parts(holder: JsonObject) -> Iterator[tuple[MediaKind, JsonObject]]:
    """A native tool result holds parts of its own, and a computer call's output is one."""
    inner = holder.get("content") or holder.get("output")
    for part in [inner] if isinstance(inner, dict) else objects(inner):
        if kind := kind_of(part):
            yield kind, part
        elif "text" not in part:
            yield from _media_parts(part)


def _medium(message: int, kind: MediaKind, part: JsonObject, settings: JsonObject) -> Medium:
    given = part.get("image_url")
    url = given.get("url") if isinstance(given, dict) else given
    own = {k: v for k, v in (part | as_object(given)).items() if k not in _NOT_FOR_THE_MODEL}
    payload = {k: v for k, v in own.items() if not _is_setting(v)}
    own = without_nulls({k: v for k, v in own.items() if k not in payload})
    if not isinstance(url, str):  # An address in another spelling still tells two images apart.
        url, payload = None, payload | fields_set(part, "url", "image_url")
    return Medium(message, kind, url, settings | own, payload)


def _is_setting(value: Any) -> bool:
    return (
        len(value) <= _LONGEST_SETTING
        if isinstance(value, str)
        else not isinstance(value, dict | list)
    )


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def bytes_in(url: str | None, *, strict: bool = False) -> bytes:
    """Return what a data URL holds. An address holds nothing, and nor does bad base64.

    Stray characters are passed over. With `strict`, only whitespace is.
    """
    head, _, text = (url or "").partition(",")
    if not (is_data_url(head) and head.endswith(";base64")):
        return b""
    try:
        return base64.b64decode("".join(text.split()) if strict else text, validate=strict)
    except ValueError:
        return b""


def data_url(data: bytes) -> str:
    return f"data:{media_type_of(data)};base64,{base64.b64encode(data).decode()}"


def media_type_of(data: bytes) -> str:
    """The bytes decide, as they do in the engines. Agents often name another type."""
    found = (name for name, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL))
    return next(found, UNKNOWN_TYPE)


def sha256_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
