"""Training blocked by a checkpoint of weights on a GPU, beside torch's own ways to save them."""

import os
import shutil
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

import ckptstore
from benchmarks.harness import Row, against, race
from benchmarks.inputs import MODELS, Model


def rows(scratch: Path, names: list[str]) -> Iterator[Row]:
    if not torch.cuda.is_available():
        print("Skipping the GPU: there is none.", file=sys.stderr)
        return
    for name in names:
        yield from _blocked(MODELS[name], scratch / "gpu")
        shutil.rmtree(scratch / "gpu")


def _blocked(model: Model, folder: Path) -> Iterator[Row]:
    dtype = getattr(torch, np.dtype(model.dtype).name)
    state = {
        f"t{n}": torch.randn(s, dtype=dtype, device="cuda") for n, s in enumerate(model.shapes)
    }
    store, numbers, saving = ckptstore.open(folder / "store"), count(), []
    with store.record("run") as run:

        def train(contender: str) -> None:
            run.flush()
            while saving:
                saving.pop().result()
            os.sync()
            if contender == "ours":
                torch._foreach_add_(list(state.values()), 0.01)
            torch.cuda.synchronize()

        contenders = {
            "ours": lambda: run.add(state),
            "torch.save": lambda: torch.save(state, folder / "last.pt"),
            "async_save": lambda: saving.append(
                dcp.async_save(state, checkpoint_id=folder / str(next(numbers)), no_dist=True)
            ),
        }
        times = race(contenders, 3, train)
        train("nothing")
    ours = torch.load(store.export("run:last", folder / "ours.pt"))
    assert all(torch.equal(ours[name], tensor.cpu()) for name, tensor in state.items())
    for peer in ("torch.save", "async_save"):
        yield against("Training blocked by a checkpoint, on a GPU", str(model), times, 2, peer)
