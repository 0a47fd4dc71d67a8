import numpy as np

from ckptstore.archive.root import open_storage


def weights_at(epoch, size=1000):
    random = np.random.default_rng(epoch)
    return {"kernel": random.standard_normal(size, np.float32), "count": np.array(epoch)}


def record(store, epochs, size=1000, name="run", **options):
    """Later epochs are better."""
    with store.record(name, **options) as run:
        for epoch in epochs:
            run.add(weights_at(epoch, size), epoch=epoch, metrics={"val_loss": 1 / epoch})


def mean_of(epochs, size=1000):
    total = sum(weights_at(epoch, size)["kernel"].astype(np.float64) for epoch in epochs)
    return (total / len(epochs)).astype(np.float32)


def assert_holds(store, epochs, size=1000):
    """Exactly these epochs, each stored once and whole, and nothing left over."""
    history = store.history("run")
    assert [checkpoint.epoch for checkpoint in history] == list(epochs)
    for checkpoint in history:
        np.testing.assert_equal(dict(checkpoint.weights), weights_at(checkpoint.epoch, size))
    report = store.verify()
    assert (report.checkpoints, report.damage, report.notes) == (len(epochs), [], [])


def everything_in(location):
    storage = open_storage(location)
    return b"".join(entry.key.encode() + storage.get(entry.key) for entry in storage.walk(""))
