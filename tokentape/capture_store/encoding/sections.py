"""Named byte strings in one blob, and each as a patch against an earlier version of itself.

A patch keeps the bytes that both versions share at the start and at the end, and compresses the
rest with what it replaces as the dictionary. Appending costs one comparison, and an edit near the
start (a timestamp, a sliding window) still stores little more than the edit.
"""

import struct
import threading
from collections.abc import Mapping

import numpy as np
import zstandard

from tokentape.model.arrays import shared_prefix_length

Sections = dict[str, bytes]

_SECTION = struct.Struct("<BI")  # lengths of the name and of the data
_PATCH = struct.Struct("<II?")  # bytes kept at the start and the end; is there a dictionary?
_LEVEL = 3
_WORTH_A_DICTIONARY = 2048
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


def decompress(data: bytes) -> bytes:
    return _contexts.decompressor.decompress(data)


def make_patch(old: bytes, new: bytes) -> bytes:
    if not old:
        return _PATCH.pack(0, 0, False) + compress(new)
    before, after = np.frombuffer(old, np.uint8), np.frombuffer(new, np.uint8)
    head = _shared_length(before, after)
    tail = _shared_length(before[head:][::-1], after[head:][::-1])
    replaced, added = old[head : len(old) - tail], new[head : len(new) - tail]
    if min(len(replaced), len(added)) < _WORTH_A_DICTIONARY:
        return _PATCH.pack(head, tail, False) + compress(added)
    # The default tables are too small to find matches across a long conversation.
    reach = (len(replaced) + len(added)).bit_length()
    parameters = zstandard.ZstdCompressionParameters.from_level(
        _LEVEL, window_log=min(reach, 27), hash_log=min(reach, 24), chain_log=min(reach, 24)
    )
    compressor = zstandard.ZstdCompressor(
        dict_data=_dictionary(replaced), compression_params=parameters
    )
    return _PATCH.pack(head, tail, True) + compressor.compress(added)


def apply_patch(buffer: bytearray, patch: bytes) -> None:
    """Turn the old version into the new one, in place."""
    head, tail, has_dictionary = _PATCH.unpack_from(patch)
    end = len(buffer) - tail
    if has_dictionary:
        decompressor = zstandard.ZstdDecompressor(dict_data=_dictionary(bytes(buffer[head:end])))
        buffer[head:end] = decompressor.decompress(patch[_PATCH.size :])
    else:
        buffer[head:end] = decompress(patch[_PATCH.size :])


def as_edit(patch: bytes) -> tuple[int, bytes, int] | None:
    """Return how many bytes are kept at the start, the new ones, and how many at the end.

    Return None if the new ones cannot be read without the old version.
    """
    head, tail, has_dictionary = _PATCH.unpack_from(patch)
    return None if has_dictionary else (head, decompress(patch[_PATCH.size :]), tail)


def stands_alone(patch: bytes) -> bool:
    return not any(_PATCH.unpack_from(patch))


def rewritten_bytes(patch: bytes, new_length: int) -> int:
    """Return how many bytes applying the patch has to decompress."""
    head, tail, _ = _PATCH.unpack_from(patch)
    return int(new_length - head - tail)


def _dictionary(content: bytes) -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(content, dict_type=zstandard.DICT_TYPE_RAWCONTENT)


def _shared_length(one: np.ndarray, other: np.ndarray) -> int:
    length = shared_prefix_length(one, other)
    return length if length >= _WORTH_KEEPING else 0
