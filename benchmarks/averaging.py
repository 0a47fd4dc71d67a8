"""Averaging k checkpoints, beside NumPy and torch loops over safetensors files."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from safetensors import safe_open

import ckptstore
from benchmarks.harness import (
    CKPT,
    Row,
    against,
    evict,
    measured,
    memory_row,
    race,
    sync,
)
from benchmarks.inputs import MODELS, Model
from benchmarks.limits import bare_export, bare_loop, read_through

_ROOM = 5.2e9  # of each kind of file, so that both stay in the page cache
_DISK = 26e9


def with_numpy(paths: list[Path]) -> dict:
    with ExitStack() as stack:
        first, *rest = (stack.enter_context(safe_open(path, "np")) for path in paths)
        means = {}
        for name in first.keys():  # noqa: SIM118
            tensor = first.get_tensor(name)
            total = tensor.astype(np.float64)
            for file in rest:
                total += file.get_tensor(name)
            total /= len(paths)
            means[name] = total.astype(tensor.dtype)
        return means


def with_torch(paths: list[Path]) -> dict:
    with ExitStack() as stack:
        first, *rest = (stack.enter_context(safe_open(path, "pt")) for path in paths)
        means = {}
        for name in first.keys():  # noqa: SIM118
            tensor = first.get_tensor(name)
            total = tensor.double()
            for file in rest:
                total += file.get_tensor(name)
            means[name] = total.div_(len(paths)).to(tensor.dtype)
        return means


def rows(scratch: Path, names: list[str]) -> Iterator[Row]:
    for model in map(MODELS.get, names):
        ks = [k for k in (2, 5, 50) if k * model.nbytes <= _DISK]
        warm = [k for k in ks if k * model.nbytes <= _ROOM]
        folder = scratch / "averaging"
        paths = [folder / f"{number}.safetensors" for number in range(max(warm))]
        with ckptstore.open(folder / "store").record("run") as run:
            for number, weights in enumerate(model.checkpoints(max(ks))):
                run.add(weights, metrics={"val_loss": number})
                if number < len(paths):
                    safetensors.numpy.save_file(weights, paths[number])
                    sync(paths[number])
        del weights
        for k in warm:
            yield from _warm(model, folder, paths[:k])
        for k in ks:
            yield from _cold(model, folder, k)
        command = ["ensemble", "-s", "cs", "-k", str(max(ks)), "--store", folder / "store"]
        _, peak = measured([*CKPT, *command, "-o", folder / "ours.out.safetensors"])
        yield memory_row(f"{model}, k={max(ks)}", peak)
        shutil.rmtree(folder)


def _warm(model: Model, folder: Path, paths: list[Path]) -> Iterator[Row]:
    k, large = len(paths), model.nbytes >= 1e8
    case, rounds = f"{model}, k={k}", _rounds(model, k)

    def recipe():
        return ckptstore.open(folder / "store").ensemble("cs", "run", k=k)

    def to_file(average, library, name):
        library.save_file(average(paths), folder / f"{name}.out.safetensors")
        sync(folder / f"{name}.out.safetensors")

    contenders = {
        "ours": lambda: recipe().weights.load(),
        "NumPy": lambda: with_numpy(paths),
        "torch": lambda: with_torch(paths),
    }
    # Some systems drop idle pages, and ckptstore would then read round the cache every time.
    read_through([*_packs(folder, k), *paths], direct=False)
    times = race(contenders | {"bare loop": _bare(model, folder, k)}, rounds)
    row = against("Average, files to memory", case, times, 3 if large else 1, "NumPy", "torch")
    yield row.beside(times, "bare loop", "NumPy", "torch")
    contenders = {
        "ours": lambda: recipe().save(folder / "ours.out.safetensors"),
        "NumPy": lambda: to_file(with_numpy, safetensors.numpy, "NumPy"),
        "torch": lambda: to_file(with_torch, safetensors.torch, "torch"),
    }
    limit = "bare loop and write"
    output = folder / f"{limit}.out.safetensors"
    ready = b"".join(array.tobytes() for array in recipe().weights.load().values())
    export = partial(bare_export, _packs(folder, k), np.dtype(model.dtype), output, ready)
    times = race(
        contenders | {limit: export},
        rounds,
        lambda name: (folder / f"{name}.out.safetensors").unlink(True),
        False,
    )
    row = against(
        "Average, files to a synced file", case, times, 2 if large else 1, "NumPy", "torch"
    )
    yield row.beside(times, limit, "NumPy", "torch")
    ours, *peers = (
        safetensors.torch.load_file(folder / f"{n}.out.safetensors") for n in contenders
    )
    for theirs in peers:  # the peers round 16-bit types twice, so the last bit may differ
        for name, tensor in ours.items():
            if not torch.equal(tensor, theirs[name]):
                torch.testing.assert_close(tensor, theirs[name])


def _cold(model: Model, folder: Path, k: int) -> Iterator[Row]:
    store, packs = folder / "store", _packs(folder, k)
    contenders = {
        "ours": lambda: ckptstore.open(store).ensemble("cs", "run", k=k).weights.load(),
        "direct reads": lambda: read_through(packs, direct=True),
        "bare loop": _bare(model, folder, k, direct=True),
    }
    if k == 5:
        contenders["ordinary reads"] = lambda: read_through(packs, direct=False)
    times = race(contenders, _rounds(model, k), lambda name: evict(store), warm_up=False)
    job, case = "Average, cold cache", f"{model}, k={k}"
    yield against(job, case, times, 0.75, "direct reads").beside(times, "bare loop", "direct reads")
    if k == 5:
        yield against(job, case, times, None, "ordinary reads")


def _rounds(model: Model, k: int) -> int:
    work = k * (model.nbytes + 100_000 * len(model.shapes))  # the peers pay for each tensor too
    return 11 if work < 7e8 else 5 if work < 1.6e9 else 3


def _bare(model: Model, folder: Path, k: int, direct: bool = False) -> Callable[[], object]:
    return partial(bare_loop, _packs(folder, k), np.dtype(model.dtype), direct)


def _packs(folder: Path, k: int) -> list[Path]:
    return sorted(folder.glob("store/archive.zarr/packs/*/0*"))[:k]
