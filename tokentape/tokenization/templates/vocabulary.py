"""Between text and token ids."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokentape.model.exchange import TokenIds
from tokentape.tokenization.failures import AttributionError, AttributionFailure

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Positions = NDArray[np.int64]

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
# Byte-level vocabularies spell the bytes that cannot be printed as the characters from U+0100 on.
_BYTE_LEVEL = {0x100 + rank: byte for rank, byte in enumerate(_HIDDEN)}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_LONG = 8192
_SURROGATE = re.compile("[\ud800-\udfff]")


class Tokens(NamedTuple):
    """Ids, and the characters that each one holds a part of."""

    ids: TokenIds
    starts: Positions
    ends: Positions

    def part(self, tokens: slice) -> "Tokens":
        return Tokens(self.ids[tokens], self.starts[tokens], self.ends[tokens])


class Vocabulary:
    def __init__(self, tokenizer: "Tokenizer") -> None:
        framed = tokenizer.encode("a")
        self.leading_ids: list[int] = (
            framed.ids[: framed.special_tokens_mask.index(0)]
            if 0 in framed.special_tokens_mask
            else []
        )
        """What the tokenizer puts before a raw prompt."""
        trims = b'"trim_offsets":true' in _state(tokenizer.post_processor)
        if trims or tokenizer.truncation or tokenizer.padding:
            tokenizer = tokenizer.from_str(tokenizer.to_str())
            tokenizer.post_processor = None
            tokenizer.no_truncation()
            tokenizer.no_padding()
        self.tokenizer = tokenizer
        self._added_texts = {n: t.content for n, t in tokenizer.get_added_tokens_decoder().items()}
        self.added = {text: n for n, text in self._added_texts.items()}
        self._is_byte_level = b'"ByteLevel"' in _state(tokenizer.decoder)
        self._bytes: dict[int, bytes] = {}

    def encode(self, text: str, after: str = "") -> Tokens:
        """Encode text that follows the added token `after`, which no merge reaches across."""
        whole = _encodable(after + text)
        if len(whole) < _LONG:
            encoding = self.tokenizer.encode(whole, add_special_tokens=False)
        else:  # Only the batch call lets other threads run meanwhile, but it wakes a thread pool.
            (encoding,) = self.tokenizer.encode_batch([whole], add_special_tokens=False)
        skipped = 1 if after else 0
        offsets = np.array(encoding.offsets[skipped:], np.int64).reshape(-1, 2) - len(after)
        return _tokens(encoding.ids[skipped:], offsets, len(text))

    def ids_of(self, text: str, after: str = "") -> TokenIds:
        """The same ids, a third sooner."""
        whole = [_encodable(after + text)]
        (encoding,) = self.tokenizer.encode_batch_fast(whole, add_special_tokens=False)
        return np.array(encoding.ids[bool(after) :], np.int32)

    def encode_ordinary(self, text: str) -> Tokens:
        """Encode text in which nothing counts as an added token."""
        words = self.tokenizer.pre_tokenizer.pre_tokenize_str(text)
        ids = [token.id for word, _ in words for token in self.tokenizer.model.tokenize(word)]
        return self._laid_over(text, ids)

    def _laid_over(self, text: str, ids: list[int]) -> Tokens:
        """Find the characters of tokens whose bytes spell the text."""
        sizes = np.cumsum([0, *map(len, self.pieces(ids))])
        # The character that each byte belongs to.
        characters = np.cumsum(np.frombuffer(text.encode(), np.uint8) & 0xC0 != 0x80) - 1
        spans = np.stack([characters[sizes[:-1]], characters[sizes[1:] - 1] + 1], axis=1)
        return _tokens(ids, spans, len(text))

    def pieces(self, ids: Iterable[int]) -> list[bytes]:
        """Return the bytes of each token. An unknown id has none."""
        known = self._bytes
        return [known[n] if n in known else known.setdefault(n, self._piece(n)) for n in ids]

    @cached_property
    def all_pieces(self) -> list[bytes]:
        return list(map(self._piece, range(max([self._size() - 1, *self._added_texts]) + 1)))

    def special_ids(self) -> list[int]:
        """Return the tokens that an engine leaves out of a reply's text."""
        return [n for n, t in self.tokenizer.get_added_tokens_decoder().items() if t.special]

    def added_text(self, token_id: int) -> str | None:
        return self._added_texts.get(token_id)

    def _size(self) -> int:
        return int(self.tokenizer.get_vocab_size())

    def _token(self, token_id: int) -> str:
        return self.tokenizer.id_to_token(token_id) or ""

    def _piece(self, token_id: int) -> bytes:
        token = self._token(token_id)
        if token_id in self._added_texts:
            return token.encode()
        if self._is_byte_level:
            return token.translate(_BYTE_LEVEL).encode("latin-1", "replace")
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        return token.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()


class SlowVocabulary(Vocabulary):
    """A tokenizer that is written in Python, like Kimi's. Its tokens must spell their text."""

    def __init__(self, tokenizer: Any) -> None:
        self._slow = tokenizer
        self._added_texts = {n: t.content for n, t in tokenizer.added_tokens_decoder.items()}
        self.added = {text: n for n, text in self._added_texts.items()}
        self._bytes = {}
        self._is_byte_level = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}" in tokenizer.tokenize(" ")
        framed, bare = tokenizer.encode("a"), self.ids_of("a").tolist()
        self.leading_ids = framed[: framed.index(bare[0])] if bare and bare[0] in framed else []

    def encode(self, text: str, after: str = "") -> Tokens:
        ids, text = self.ids_of(text, after).tolist(), _encodable(text)
        if b"".join(self.pieces(ids)) != text.encode():
            detail = f"{type(self._slow).__name__} cannot say which characters a token holds."
            raise AttributionError(AttributionFailure.LABELS_UNPROVED, detail)
        return self._laid_over(text, ids)

    def ids_of(self, text: str, after: str = "") -> TokenIds:
        tokens = self._slow.tokenize(_encodable(after + text))
        return np.array(self._slow.convert_tokens_to_ids(tokens)[bool(after) :], np.int32)

    def special_ids(self) -> list[int]:
        return [n for n, token in self._slow.added_tokens_decoder.items() if token.special]

    def _size(self) -> int:
        return len(self._slow)

    def _token(self, token_id: int) -> str:
        with suppress(LookupError, ValueError):
            return self._slow.convert_ids_to_tokens(token_id) or ""
        return ""


def _encodable(text: str) -> str:
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _state(part: object) -> bytes:
    state = part.__getstate__()
    return state if isinstance(state, bytes) else b""


def _tokens(ids: list[int], offsets: Positions, length: int) -> Tokens:
    starts = offsets[:, 0].clip(0)
    # A normalizer can fold a character into the one before it, which leaves a hole.
    ends = np.maximum(offsets[:, 1], np.append(starts[1:], length)[: len(ids)])
    return Tokens(np.array(ids, np.int32), starts, np.maximum.accumulate(ends))
