"""Averaging far more than the process may hold."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import ckptstore
from benchmarks.harness import CKPT, Row, measured, memory_row
from benchmarks.inputs import Model

_LIMIT_KIB = 400 << 10


def rows(scratch: Path, names: list[str]) -> Iterator[Row]:
    model, store = Model("one 512 MiB tensor", np.float32, [(1 << 17, 1 << 10)]), scratch / "memory"
    with ckptstore.open(store).record("run") as run:
        for number, weights in enumerate(model.checkpoints(50)):
            run.add(weights, metrics={"val_loss": number})
    # The kernel refuses the process more writable memory than this, which is less than one member.
    limited = ["sh", "-c", f'ulimit -d {_LIMIT_KIB} && exec "$@"', "sh", *CKPT, "ensemble"]
    for strategy, k in (("cs", 5), ("cs", 50), ("median", 5)):
        options = ["-s", strategy, "-k", str(k), "--store", store, "-o", scratch / "out.weights.h5"]
        _, peak = measured([*limited, *options])
        yield memory_row(f"{model.title}, {strategy}, k={k}, limited to 400 MiB", peak)
    shutil.rmtree(store)
