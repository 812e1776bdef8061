"""Decompressing a copy of a body as it arrives."""

import zlib
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

import zstandard

Decode = Callable[[bytes], bytes]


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

    def __init__(self) -> None:
        self._member: zlib._Decompress | None = None

    def __call__(self, data: bytes) -> bytes:
        pieces = []
        while data:
            if self._member is None or self._member.eof:
                has_header = data[0] == 0x1F or data[0] & 0x0F == zlib.DEFLATED
                self._member = zlib.decompressobj(47 if has_header else -15)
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
    "deflate": _Inflater,
    "br": _brotli,
    "zstd": lambda: zstandard.ZstdDecompressor().decompressobj(read_across_frames=True).decompress,
}
