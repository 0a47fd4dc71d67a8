import ml_dtypes
import numpy as np

from ckptstore import formats
from ckptstore.formats.base import SavedModel
from ckptstore.tensors import Arrays

ENDINGS = [".safetensors", ".npz", ".weights.h5"]


def assorted():
    rng = np.random.default_rng(0)
    names = (
        "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 complex64"
    )
    arrays = {name: (rng.random((3, 5)) * 100).astype(name) for name in names.split()}
    for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2"):
        arrays[name] = rng.normal(size=7).astype(getattr(ml_dtypes, name))
    return arrays | {
        "scalar": np.array(2**53 + 1),
        "empty": np.zeros((0, 4), np.float32),
        "strided": rng.normal(size=(4, 6)).T,
        "group/größe": np.array([np.nan, -0.0, np.inf], np.float32),
        "several blocks": np.arange(2_300_001, dtype=np.int32),
    }


def save(path, arrays, **fields):
    return formats.write(path, SavedModel(Arrays(arrays), **fields))


def load(path):
    with formats.read(path) as saved:
        return saved.weights.load()


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    for name in expected:
        got, want = np.asarray(found[name]), np.asarray(expected[name])
        assert (name, got.dtype, got.shape) == (name, want.dtype, want.shape)
        assert got.tobytes() == want.tobytes(), name
