"""Undoing HTTP's Content-Encoding: of a whole body within a limit, or of one as it arrives."""

import io
import zlib
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

import zstandard

Decode = Callable[[bytes], bytes]

ZLIB_ENCODINGS = ("gzip", "x-gzip", "deflate")
_ANY_HEADER, _NO_HEADER = zlib.MAX_WBITS | 32, -zlib.MAX_WBITS


def decompress(body: bytes, encoding: str, limit: int) -> bytes | None:
    """Undo zstd or one of `ZLIB_ENCODINGS`. Return None for data that is damaged or cut off.

    It stops one byte past `limit`, since a small body can hold gigabytes.
    """
    try:
        if encoding in ZLIB_ENCODINGS:
            inflater = zlib.decompressobj(_ANY_HEADER)
            plain = inflater.decompress(body, limit + 1)
            return plain if len(plain) > limit or inflater.eof else None
        reader = zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True)
        if len(plain := io.BufferedReader(reader).read(limit + 1)) > limit:
            return plain
        # Only the reader can stop at a limit, and only this can tell that data was cut off.
        checker = zstandard.ZstdDecompressor().decompressobj()
        checker.decompress(body)
        return plain if checker.eof else None
    except (zlib.error, zstandard.ZstdError):
        return None


def decoder(content_encoding: str) -> Decode:
    """Return a function that takes a body's pieces in order and gives what each decodes to."""
    names = [name.strip().lower() for name in reversed(content_encoding.split(","))]
    steps = [_DECODERS[name]() for name in names if name in _DECODERS]

    def decode(data: bytes) -> bytes:
        for step in steps:
            data = step(data) if data else data
        return data

    return decode


class _Inflater:
    """Reads gzip, of any number of members, and deflate with or without its zlib header."""

    def __init__(self, *, may_lack_header: bool = False) -> None:
        self._may_lack_header = may_lack_header
        self._member: zlib._Decompress | None = None

    def __call__(self, data: bytes) -> bytes:
        pieces = []
        while data:
            is_gzip = data[0] == 0x1F
            if self._member is None or (self._member.eof and is_gzip):
                has_header = is_gzip or data[0] & 0x0F == zlib.DEFLATED or not self._may_lack_header
                self._member = zlib.decompressobj(_ANY_HEADER if has_header else _NO_HEADER)
            elif self._member.eof:
                break  # HTTP libraries ignore padding too.
            pieces.append(self._member.decompress(data))
            data = self._member.unused_data
        return b"".join(pieces)


def _brotli() -> Decode:
    # An HTTP library asks for brotli only if one of these is installed.
    module = import_module("brotli" if find_spec("brotli") else "brotlicffi")
    process: Decode = module.Decompressor().process
    return process


_DECODERS: dict[str, Callable[[], Decode]] = {
    "gzip": _Inflater,
    "x-gzip": _Inflater,
    "deflate": lambda: _Inflater(may_lack_header=True),
    "br": _brotli,
    "zstd": lambda: zstandard.ZstdDecompressor().decompressobj(read_across_frames=True).decompress,
}
