"""Tiny models and NumPy references."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ckptstore import StorageError
from ckptstore.archive.writer import Writer


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.ReLU(), nn.Linear(6, 3)
    )


class Tied(nn.Module):
    def __init__(self, value=0.0, count=0):
        super().__init__()
        self.embed = nn.Embedding(5, 3)
        self.head = nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight
        self.narrow = nn.Parameter(torch.full((2,), value, dtype=torch.bfloat16))
        self.register_buffer("table", torch.tensor([2**62 + 1, 7]))
        self.register_buffer("batches", torch.tensor(count))
        nn.init.constant_(self.embed.weight, value)


def samples(count, seed=0):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :3].argmax(1)


def loader(count, seed=0, batch_size=8):
    return DataLoader(TensorDataset(*samples(count, seed)), batch_size=batch_size)


def record(store, models, name="run"):
    with store.record(name) as run:
        for epoch, model in enumerate(models, 1):
            run.add(model, epoch=epoch, metrics={"val_loss": 1 / epoch})
    return store.history(name)


def mean_of(states):
    """Summed in float64 and rounded once; integers from the last."""
    return {
        name: torch.from_numpy(np.mean([s[name].double().numpy() for s in states], 0)).to(
            last.dtype
        )
        if last.is_floating_point()
        else last
        for name, last in states[-1].items()
    }


def assert_same(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def places(history):
    return [(c.epoch, c.step) for c in history]


def fail_to_open(monkeypatch, times):
    """Have the store refuse the next few runs that are opened."""
    real, failures = Writer.__init__, [StorageError("the disk is full.")] * times

    def open_writer(*arguments):
        if failures:
            raise failures.pop()
        real(*arguments)

    monkeypatch.setattr(Writer, "__init__", open_writer)
