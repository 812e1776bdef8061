import gzip
import zlib

import pytest
import zstandard

from tokentape.protocols.compression import decoder, decompress

TEXT = b"data: hello\n\n" * 100
PACKERS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstandard.compress}


@pytest.mark.parametrize("encoding", PACKERS)
def test_a_whole_body_stops_past_the_limit_and_is_refused_if_cut(encoding):
    packed = PACKERS[encoding](TEXT)

    assert decompress(packed, encoding, len(TEXT)) == TEXT
    assert decompress(packed, encoding, 10) == TEXT[:11]
    assert decompress(packed[:-1], encoding, len(TEXT)) is None


@pytest.mark.parametrize("size", [1, 10_000])
@pytest.mark.parametrize(
    ("encoding", "packed"),
    [
        *((encoding, pack(TEXT)) for encoding, pack in PACKERS.items()),
        ("x-gzip", gzip.compress(TEXT[:9]) + gzip.compress(TEXT[9:])),
        ("gzip", gzip.compress(TEXT) + bytes(8)),
        ("deflate", zlib.compress(TEXT, wbits=-15)),
    ],
    ids=[*PACKERS, "members", "padded", "no-header"],
)
def test_a_body_decodes_in_pieces_of_any_size(encoding, packed, size):
    decode = decoder(encoding)

    assert b"".join(decode(packed[n : n + size]) for n in range(0, len(packed), size)) == TEXT
