import re
from pathlib import Path

import numpy as np

REPOSITORY = Path(__file__).parents[2]


def record(store, name, checkpoints, losses=None, **options):
    """Record one dict of arrays an epoch, and return the run's history."""
    losses = losses or [1 / epoch for epoch in range(1, len(checkpoints) + 1)]
    with store.record(name, **options) as run:
        for epoch, (weights, loss) in enumerate(zip(checkpoints, losses, strict=True), 1):
            run.add(weights, epoch=epoch, metrics={"val_loss": loss})
    return store.history(name)


def scalars(*values, dtype=np.float32):
    return [{"w": np.array([value], dtype)} for value in values]


def assert_same_bits(found, expected):
    assert sorted(found) == sorted(expected)
    for name, array in expected.items():
        array = np.asarray(array)
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        assert found[name].tobytes() == array.tobytes(), name


def stock_reader():
    """`read_checkpoint`, exactly as the format's page prints it."""
    page = (REPOSITORY / "docs/archive-format.md").read_text()
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], namespace)
    return namespace["read_checkpoint"]


def record_paths(store):
    root = Path(store.location, "archive.zarr")
    return sorted(path.relative_to(root).as_posix() for path in root.glob("runs/*/*/*-g*"))
