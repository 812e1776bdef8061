"""Named byte strings in one blob, and each as a patch against an earlier version of itself.

A patch keeps the bytes that both versions share at the start and at the end, and compresses the
rest with what it replaces as the dictionary. Appending costs one comparison, and an edit near the
start (a timestamp, a sliding window) still stores little more than the edit. A primer, which the
reader has from elsewhere, can be part of the dictionary too.
"""

import struct
import threading
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import zstandard

from tokentape.model.arrays import shared_prefix_length

Sections = dict[str, bytes]

_SECTION = struct.Struct("<BI")  # lengths of the name and of the data
_PATCH = struct.Struct("<IIB")  # bytes kept at the start and the end; what its dictionary holds
_REPLACED, _PRIMER = 1, 2
_LEVEL = 3
_WORTH_A_DICTIONARY = 2048
_WORTH_A_PRIMER = 128
_WORTH_KEEPING = 32


def pack(sections: Mapping[str, bytes]) -> bytes:
    parts: list[bytes] = []
    for name, data in sections.items():
        parts += (_SECTION.pack(len(name), len(data)), name.encode("ascii"), data)
    return b"".join(parts)


def unpack(blob: bytes) -> Sections:
    sections = {}
    position = 0
    while position < len(blob):
        name_length, length = _SECTION.unpack_from(blob, position)
        start = position + _SECTION.size + name_length
        position = start + length
        sections[blob[start - name_length : start].decode("ascii")] = blob[start:position]
    return sections


def size_of(sections: Mapping[str, bytes]) -> int:
    return sum(map(len, sections.values()))


class _Contexts(threading.local):
    """Setting one up costs more than a small section does."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(_LEVEL)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def compress(data: bytes) -> bytes:
    return _contexts.compressor.compress(data)


def compress_parts(parts: Sequence[bytes], dictionary: bytes) -> bytes:
    """Compress them as one, but each with its own byte frequencies."""
    size = sum(map(len, parts))
    stream = _compressor(dictionary, size).compressobj(size)
    done = [
        stream.compress(p) + stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for p in parts[:-1]
    ]
    return b"".join([*done, stream.compress(parts[-1]), stream.flush()])


def decompress(data: bytes, dictionary: bytes = b"") -> bytes:
    if not dictionary:
        return _contexts.decompressor.decompress(data)
    return zstandard.ZstdDecompressor(dict_data=_dictionary(dictionary)).decompress(data)


def make_patch(old: bytes, new: bytes, primer: bytes = b"") -> bytes:
    """`primer` is something else that the new bytes may repeat. Reading then needs it too."""
    head = tail = 0
    if old:
        before, after = np.frombuffer(old, np.uint8), np.frombuffer(new, np.uint8)
        head = _shared_length(before, after)
        tail = _shared_length(before[head:][::-1], after[head:][::-1])
    replaced, added = old[head : len(old) - tail], new[head : len(new) - tail]
    needs = _REPLACED * (min(len(replaced), len(added)) >= _WORTH_A_DICTIONARY)
    needs |= _PRIMER * (min(len(primer), len(added)) >= _WORTH_A_PRIMER)
    dictionary = (replaced if needs & _REPLACED else b"") + (primer if needs & _PRIMER else b"")
    compressor = _compressor(dictionary, len(added)) if needs else _contexts.compressor
    return _PATCH.pack(head, tail, needs) + compressor.compress(added)


def apply_patch(buffer: bytearray, patch: bytes, primer: Callable[[], bytes] = bytes) -> None:
    """Turn the old version into the new one, in place."""
    head, tail, needs = _PATCH.unpack_from(patch)
    end = len(buffer) - tail
    dictionary = bytes(buffer[head:end]) if needs & _REPLACED else b""
    dictionary += primer() if needs & _PRIMER else b""
    buffer[head:end] = decompress(patch[_PATCH.size :], dictionary)


def as_edit(patch: bytes, primer: Callable[[], bytes]) -> tuple[int, bytes, int] | None:
    """Return how many bytes are kept at the start, the new ones, and how many at the end.

    Return None if the new ones cannot be read without the old version.
    """
    head, tail, needs = _PATCH.unpack_from(patch)
    if needs & _REPLACED:
        return None
    return head, decompress(patch[_PATCH.size :], primer() if needs else b""), tail


def stands_alone(patch: bytes) -> bool:
    """Whether it needs nothing of the old version."""
    head, tail, needs = _PATCH.unpack_from(patch)
    return not (head or tail or needs & _REPLACED)


def rewritten_bytes(patch: bytes, new_length: int) -> int:
    """Return how many bytes applying the patch has to decompress."""
    head, tail, _ = _PATCH.unpack_from(patch)
    return int(new_length - head - tail)


def _compressor(dictionary: bytes, size: int) -> zstandard.ZstdCompressor:
    # The default tables are too small to find matches across a long conversation.
    reach = max((len(dictionary) + size).bit_length(), zstandard.WINDOWLOG_MIN)
    parameters = zstandard.ZstdCompressionParameters.from_level(
        _LEVEL,
        window_log=min(reach, 27),
        hash_log=min(reach, 24),
        chain_log=min(reach, 24),
        write_checksum=True,  # With another dictionary it would give other bytes, and no error.
    )
    return zstandard.ZstdCompressor(
        dict_data=_dictionary(dictionary), compression_params=parameters
    )


def _dictionary(content: bytes) -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(content, dict_type=zstandard.DICT_TYPE_RAWCONTENT)


def _shared_length(one: np.ndarray, other: np.ndarray) -> int:
    length = shared_prefix_length(one, other)
    return length if length >= _WORTH_KEEPING else 0
