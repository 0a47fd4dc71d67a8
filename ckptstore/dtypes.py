"""The number types that can be stored: NumPy's own, bfloat16 and the float8 family."""

from functools import cache

import numpy as np

from ckptstore.errors import CkptError


@cache
def dtype_named(name: str) -> np.dtype:
    """The dtype whose `.name` this is."""
    if name.startswith(("bfloat", "float8_")):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)


@cache
def is_inexact(dtype: np.dtype) -> bool:
    """Whether values are floating or complex. NumPy does not count bfloat16 or float8 as such."""
    return dtype.kind in "fc" or dtype.name.startswith(("bfloat", "float8_"))


def storable(name: str, dtype: np.dtype) -> np.dtype:
    """`dtype` in this machine's byte order, or an error if tensor `name` holds no numbers."""
    if dtype.kind not in "biu" and not is_inexact(dtype):
        raise CkptError(
            f"tensor {name!r} holds {dtype} values. Only numbers and booleans can be stored: "
            "leave it out or convert it."
        )
    return dtype if dtype.isnative else dtype.newbyteorder("=")
