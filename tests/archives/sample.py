"""What the sample archives hold. `python -m tests.archives.sample` writes this version's."""

import math
import shutil
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np

import ckptstore
from ckptstore.archive.documents import FORMAT

LOSSES = [0.9, math.nan, 0.4, 0.5]
X = (np.arange(120).reshape(30, 4) * 7 % 11 / 11).astype(np.float32)
Y = np.arange(30) % 3


def weights(epoch):
    """Made by exact arithmetic, so that no library's version can change them."""
    ramp = np.arange(300, dtype=np.float32) / 64 + epoch / 8
    return {
        "kernel": ramp.reshape(30, 10),
        "tied": ramp.reshape(30, 10),
        "frozen": np.arange(400.0),
        "brain": ramp[:16].astype(ml_dtypes.bfloat16),
        "tiny": ramp[:8].astype(ml_dtypes.float8_e4m3fn),
        "count": np.int64(epoch),
        "flags": np.arange(4) < epoch,
        "empty": np.zeros((0, 2), np.float16),
    }


def dense_weights(epoch):
    return [(np.arange(12).reshape(4, 3) * epoch % 5 / 4).astype("f4"), np.zeros(3, "f4")]


def write(store):
    import keras

    for name in ("plain", "compacted/é"):
        with store.record(name) as run:
            for epoch, loss in enumerate(LOSSES[:2], 1):
                run.add(weights(epoch), epoch=epoch, metrics={"val_loss": loss})
            run.add(weights(99), epoch=3, metrics={"val_loss": 0})  # superseded by the resume
        with store.record(name, resume=True) as run:
            for epoch, loss in enumerate(LOSSES[2:], 3):
                run.add(weights(epoch), epoch=epoch, metrics={"val_loss": loss})
    store.compact("compacted/é")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
    model.compile(loss="sparse_categorical_crossentropy")
    with store.record("keras") as run:
        run.validation = ckptstore.tensors.Arrays({"x": X, "y": Y})
        for epoch in (1, 2):
            model.set_weights(dense_weights(epoch))
            run.add(model, metrics={"val_loss": model.evaluate(X, Y, verbose=0)})
    store.compare("keras", strategies="cs", k=2)


if __name__ == "__main__":
    folder = Path(__file__).with_name(f"format-{FORMAT}")
    folder.mkdir()  # a released sample is never written again
    with mock.patch("platform.node", return_value="sample"):
        write(ckptstore.open(folder))
    (folder / "index.sqlite").unlink()
    shutil.rmtree(folder / ".staging")
