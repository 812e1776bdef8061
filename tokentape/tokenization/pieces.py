"""Recovering logprobs from the text of the scored tokens, for an upstream that reports no ids."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tokentape.model.exchange import Generation, Logprobs, TokenIds, are_known
from tokentape.model.jsonio import text_bytes
from tokentape.model.messages import text_of
from tokentape.tokenization.templates.vocabulary import Tokens


class Recovered(NamedTuple):
    """Tokens for the characters `start:end` of a rendered turn."""

    start: int
    end: int
    ids: TokenIds
    logprobs: Logprobs


def recover(generation: Generation, turn: str, encode: Callable[[str], Tokens]) -> Recovered | None:
    """Return the scored tokens, if both their place in the turn and their ids can be proved."""
    logprobs = generation.logprobs
    pieces = [piece.encode("latin-1") for piece in generation.pieces or []]
    if logprobs is None or len(logprobs) != len(pieces) or _decoded(b"".join(pieces)) is None:
        return None
    for text in (turn, text_of(generation.message)):
        run = _only_run(pieces, text_bytes(text))
        start = turn.find(text)
        if run and start >= 0 and start == turn.rfind(text):
            ids = _ids(pieces[run], text, encode)
            known = np.where(are_known(logprobs), logprobs, np.nan)
            return None if ids is None else Recovered(start, start + len(text), ids, known[run])
    return None


def _only_run(pieces: list[bytes], wanted: bytes) -> slice | None:
    joined, offsets = b"".join(pieces), [0, *accumulate(map(len, pieces))]
    ends = {offset: count for count, offset in reversed(list(enumerate(offsets)))}
    runs = [
        slice(first, ends[offset + len(wanted)])
        for first, offset in enumerate(offsets[:-1])
        if pieces[first] and offset + len(wanted) in ends and joined.startswith(wanted, offset)
    ]
    return runs[0] if wanted and len(runs) == 1 else None


def _ids(pieces: list[bytes], text: str, encode: Callable[[str], Tokens]) -> TokenIds | None:
    whole = encode(text)
    # A piece may split a character, so what is compared is the character in which each one ends.
    characters = (sum(byte & 0xC0 != 0x80 for byte in piece) for piece in pieces)
    if whole.ends.tolist() == list(accumulate(characters)):
        return whole.ids
    alone = [encode(_decoded(piece) or "").ids for piece in pieces]
    return np.concatenate(alone) if all(len(ids) == 1 for ids in alone) else None


def _decoded(data: bytes) -> str | None:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None
