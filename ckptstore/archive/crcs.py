"""CRC32C of chunks, one by one or end to end."""

import struct
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

from ckptstore.archive.storage import Bytes

SIZE = 4
OF_SEALED = struct.pack("<I", 0x48674BC7)
"""The CRC of any bytes that end with their own CRC."""


def of_each(chunks: Sequence[Bytes]) -> bytes:
    """Each chunk's CRC, as zarr stores it."""
    return struct.pack(f"<{len(chunks)}I", *map(_crc, chunks))


def match(crcs: bytes, chunk_bytes: int, *spans: Bytes) -> bool:
    """Whether the spans, end to end, are chunks with these CRCs.

    A call for each chunk would have reading threads queue for the interpreter, so the CRC of the
    whole is worked out from theirs.
    """
    found = 0
    for span in filter(len, spans):
        found = _crc(span, found)
    return found == _joined(crcs, chunk_bytes)


@lru_cache(maxsize=64)
def _joined(crcs: bytes, chunk_bytes: int) -> int:
    joined, *others = struct.unpack(f"<{len(crcs) // SIZE}I", crcs)
    if others:
        a, b, c, d = _shifts(chunk_bytes)
        for crc in others:
            w, x, y, z = joined.to_bytes(SIZE, "little")
            joined = a[w] ^ b[x] ^ c[y] ^ d[z] ^ crc
    return int(joined)


@lru_cache(maxsize=64)
def _shifts(length: int) -> list[list[int]]:
    """What each byte of a CRC contributes once `length` more bytes follow. It is linear."""
    zeros = bytes(length)
    constant = _crc(zeros)
    tables = [[0] for _ in range(SIZE)]
    for bit in range(8 * SIZE):
        image, table = _crc(zeros, 1 << bit) ^ constant, tables[bit // 8]
        table += [entry ^ image for entry in table]
    return tables


def _crc(data: Bytes, before: int = 0) -> int:
    return _crc32c()(data, before)


@cache
def _crc32c() -> Callable[[Bytes, int], int]:
    from crc32c import crc32c  # slow to import, and listing needs none

    return crc32c
