import h5py
import numpy as np

KERAS = "model-{:02d}.weights.h5"
LOSSES = [0.9, 0.5, 0.7, 0.8]


def write(path, value, key="w"):
    """A checkpoint whose weights are all `value`, written without ckptstore."""
    path.parent.mkdir(parents=True, exist_ok=True)
    array = np.full(3, value, np.float32)
    if path.suffix == ".npz":
        np.savez(path, **{key: array})
    else:
        with h5py.File(path, "w") as file:
            file["layers/dense/vars/0"] = array
    return path


def series(folder, pattern, numbers):
    for number in numbers:
        write(folder / pattern.format(number), number)
    return folder


def log(path, losses, first=0):
    lines = [f"{epoch},{loss}" for epoch, loss in enumerate(losses, first)]
    path.write_text("\n".join(["epoch,val_loss", *lines]) + "\n")
    return path


def seen(store, run=None, metric="val_loss"):
    """(epoch, the weights' value, the metric) for each checkpoint."""
    history = store.history(*[run] if run else [])
    return [(c.epoch, next(iter(c.weights.values()))[0], c.metrics.get(metric)) for c in history]
