"""PNG files of coloured blocks, made without an image library."""

import base64
import random
import struct
import zlib


def png(seed, width=128, height=64):
    """Each seed gives other colours."""
    colours = random.Random(seed).randbytes(4 * 4 * 3)
    bands = [
        b"".join(colours[3 * (4 * band + 4 * x // width) :][:3] for x in range(width))
        for band in range(4)
    ]
    rows = b"".join(b"\0" + bands[4 * y // height] for y in range(height))
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def encoded(picture):
    return base64.b64encode(picture).decode()


def image_part(picture):
    """As Chat takes it."""
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(picture)}"}}
