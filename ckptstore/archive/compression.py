"""Compressing one chunk of whole numbers, as zarr's pcodec and zstd codecs do.

pcodec is called directly, since importing zarr takes longer than reading a small model.
"""

from functools import cache
from typing import Any

import numpy as np

from ckptstore.archive.storage import Bytes
from ckptstore.errors import DamageError

BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_PCODEC = {"level": 8}
_ZSTD = {"level": 3, "checksum": False}


def codecs(dtype: np.dtype) -> list[dict[str, Any]]:
    """What tells zarr how to read the chunks."""
    if dtype.itemsize == 1:
        return [BYTES, {"name": "zstd", "configuration": _ZSTD}]
    return [{"name": "numcodecs.pcodec", "configuration": _PCODEC}]


def encode(values: np.ndarray, *, are_differences: bool) -> bytes:
    encoded: bytes
    if values.itemsize == 1:
        encoded = _zstd().encode(values)
    else:
        from pcodec import ChunkConfig, DeltaSpec, standalone

        # Neighbouring weights move independently, and looking for a trend is a quarter of the work.
        trend = DeltaSpec.no_op() if are_differences else DeltaSpec.auto()
        config = ChunkConfig(compression_level=_PCODEC["level"], delta_spec=trend)
        encoded = standalone.simple_compress(values, config)
    # The uncompressed copy is about to be deleted on the strength of this one.
    decode_into(encoded, decoded := np.empty_like(values))
    if not np.array_equal(decoded, values):
        raise DamageError("a chunk does not decompress to what was compressed")
    return encoded


def decode_into(encoded: Bytes, out: np.ndarray) -> None:
    if out.itemsize == 1:
        _zstd().decode(encoded, out=out)
    else:
        from pcodec import standalone

        standalone.simple_decompress_into(bytes(encoded), out)


@cache
def _zstd() -> Any:
    from zarr.registry import get_numcodec

    return get_numcodec({"id": "zstd", **_ZSTD})
