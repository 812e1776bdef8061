"""A byte string as copies from an earlier version, of which the writer has only a signature.

The patches of `sections` need the earlier version itself, and the relay cannot keep hundreds of
long conversations in memory. A signature takes 32 bytes for each block: its size, its hash, and
its first bytes, by which it is found again after an edit has moved it.

The hash is Python's own, which has 64 bits and a key for each process. So a signature is never
stored.
"""

import struct
from collections.abc import Iterator

import numpy as np

BLOCK_BYTES = 2048
_MAX_NEW_BLOCKS = 512
_WORTH_A_SEARCH = 64
_MISSES_TRIED = 8
_PLACES_TRIED = 16

_BLOCK = struct.Struct("<IQ20s")
_CHECK = struct.Struct("<IQ")  # of the result: its length, and the sum of its words
_STEP = struct.Struct("<III")  # how many new bytes follow; then from where and how many to copy
_BITS = (1 << 64) - 1


class WrongBaseError(ValueError):
    """A delta was applied to other bytes than it was made against."""


def signature(data: bytes) -> bytes:
    size = max(BLOCK_BYTES, len(data) // _MAX_NEW_BLOCKS)
    blocks = (data[start : start + size] for start in range(0, len(data), size))
    return b"".join(_BLOCK.pack(len(block), hash(block) & _BITS, block) for block in blocks)


def make_delta(old: bytes, new: bytes) -> tuple[bytes, bytes]:
    """Return the delta from the version with the signature `old`, and the signature of `new`."""
    delta = [_check(new)]
    blocks: list[bytes] = []
    done = 0
    for start, source, size, kept in (*_shared_runs(old, new), (len(new), 0, 0, b"")):
        added = new[done:start]
        delta += (_STEP.pack(len(added), source, size), added)
        blocks += (signature(added), kept)
        done = start + size
    return b"".join(delta), b"".join(blocks)


def apply_delta(old: bytes, delta: bytes) -> bytes:
    parts: list[memoryview] = []
    position = _CHECK.size
    while position < len(delta):
        added, source, size = _STEP.unpack_from(delta, position)
        position += _STEP.size + added
        parts += (memoryview(delta)[position - added : position], memoryview(old)[source:][:size])
    new = b"".join(parts)
    if not delta.startswith(_check(new)):
        raise WrongBaseError("its base is not what it was written against")
    return new


def _check(data: bytes) -> bytes:
    """Frames have checksums against damage. This only tells another base, at a 25th of the cost."""
    return _CHECK.pack(len(data), int(np.frombuffer(data, "<u8", len(data) // 8).sum()))


def _shared_runs(old: bytes, new: bytes) -> Iterator[tuple[int, int, int, bytes]]:
    """Give each run of shared blocks: its start in `new` and in the old, size and signature."""
    start = end = source = first = misses = 0
    for index, (size, digest, opening) in enumerate(_BLOCK.iter_unpack(old)):
        if not misses and hash(new[end : end + size]) & _BITS == digest:
            end += size
            continue
        if end > start:
            yield start, source, end - start, old[first * _BLOCK.size : index * _BLOCK.size]
        source += end - start
        misses += 1
        # A search may read all that is left, so they get rarer while they fail.
        is_tried = size >= _WORTH_A_SEARCH and (misses < _MISSES_TRIED or misses.bit_count() == 1)
        if is_tried and (found := _find(new, end, size, digest, opening)) is not None:
            start, end, first, misses = found, found + size, index, 0
        else:
            start, source = end, source + size
    if end > start:
        yield start, source, end - start, old[first * _BLOCK.size :]


def _find(data: bytes, start: int, size: int, digest: int, opening: bytes) -> int | None:
    for _ in range(_PLACES_TRIED):
        if (start := data.find(opening, start)) < 0:
            break
        if hash(data[start : start + size]) & _BITS == digest:
            return start
        start += 1
    return None
