"""Keras 3's `.weights.h5`: one dataset a variable, at paths such as `layers/dense/vars/0`."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import h5py

from ckptstore import models
from ckptstore.blocks import Spec
from ckptstore.blueprint import Blueprint
from ckptstore.errors import CkptError, require, some
from ckptstore.formats import keras_legacy
from ckptstore.formats.base import RECIPE_KEY, SavedModel
from ckptstore.formats.hdf5_reader import Hdf5, open_hdf5, text
from ckptstore.formats.hdf5_writer import Layout
from ckptstore.formats.reading import joined, natural_order, open_region, shard_files, shard_map
from ckptstore.new_files import new_file
from ckptstore.tensors import Tensors

_OPTIMIZER = re.compile(
    r"optim|(?<![a-z])(opt|sgd|adam|adamw|adamax|adadelta|adafactor|adagrad|ftrl|lamb|lion|muon"
    r"|nadam|rmsprop)(?![a-z])"
)


def write(path: Path, saved: SavedModel) -> None:
    with new_file(path) as file:
        layout(modernised(saved)).write(file)


def modernised(saved: SavedModel) -> SavedModel:
    """Weights from a legacy file under Keras 3's names, which only the built model can tell."""
    older = saved.blueprint.facts.get("layout")
    if older is None:
        return saved
    if "config.json" not in saved.blueprint.files:
        remedy = "Export to .h5" if older == "legacy_h5" else "Export to a folder"
        raise CkptError(
            "these weights came in an older format, whose names Keras 3's files do not use. "
            f"{remedy}, which loads as the imported files did."
        )
    remedy = "export to .h5, which loads as the imported files did."
    try:
        require("keras", "tensorflow")
    except CkptError as error:
        raise CkptError(f"{error} Or {remedy}") from error
    try:
        runner = models.runner(saved.blueprint)
        runner.load(saved.weights)
    except CkptError as error:
        raise CkptError(
            "these legacy weights cannot be converted, because Keras cannot rebuild the model. "
            + remedy.capitalize()
        ) from error
    weights, blueprint = models.capture(runner.model)
    return replace(saved, weights=weights, blueprint=blueprint)


def layout(saved: SavedModel) -> Layout:
    def annotate(file: h5py.File) -> None:
        if saved.recipe is not None:
            file.attrs[RECIPE_KEY] = json.dumps(saved.recipe, default=str)

    return Layout(saved.weights, annotate)


@contextmanager
def read(path: Path) -> Iterator[SavedModel]:
    """One file of either of Keras's layouts, or a sharded set by its `.weights.json`."""
    sharded = path.name.lower().endswith(".json")
    with ExitStack() as stack:
        files = [
            stack.enter_context(open_hdf5(stack.enter_context(open_region(shard))))
            for shard in (shard_files(path) if sharded else [path])
        ]
        if keras_legacy.is_legacy(files[0]):
            yield keras_legacy.parse(files[0])
            return
        if sharded:
            _check_shards(path, files)
        yield parse(files)


def parse(files: Sequence[Hdf5]) -> SavedModel:
    paths = {path: file for file in files for path in file.datasets}
    optimizers = ("optimizer/", *(f"{o}/" for p, f in paths.items() if (o := _optimizer(f, p))))
    weights = joined(
        file.tensors(
            {p: p for p in sorted(file.datasets, key=natural_order) if not p.startswith(optimizers)}
        )
        for file in files
    )
    facts = {"quantized": names} if (names := _quantized(weights)) else {}
    framework = "keras" if any("vars/" in name for name in weights) else "numpy"
    recipe = json.loads(text(files[0].file.attrs.get(RECIPE_KEY, "null")))
    return SavedModel(weights, Blueprint(framework, facts=facts), recipe)


def _check_shards(index: Path, files: Sequence[Hdf5]) -> None:
    by_name = {file.region.path.name: file.file for file in files}
    layers = shard_map(index).items()
    if missing := [layer for layer, names in layers if any(layer not in by_name[n] for n in names)]:
        raise CkptError(
            f"{str(index)!r} lists layers that its shards lack: {some(missing, 5)}. "
            "Check that the index and the shards are from the same save."
        )


def _optimizer(file: Hdf5, path: str) -> str | None:
    """The group of an optimizer that is an attribute, as a GAN's are, given its step counter."""
    owner, dataset = path.removesuffix("/vars/0"), file.datasets[path]
    if owner == path or dataset.shape != () or dataset.dtype.kind not in "iu":
        return None
    name = text(file.file[f"{owner}/vars"].attrs.get("name", ""))
    return owner if _OPTIMIZER.search(f"{owner.rpartition('/')[2]} {name}".lower()) else None


def _quantized(weights: Tensors) -> list[str]:
    """The variables of quantized layers, known by their types: a weights file has no config."""
    layers: dict[str, dict[str, Spec]] = {}
    for name, spec in weights.specs.items():
        layers.setdefault(name.rpartition("/")[0], {})[name] = spec
    found: list[str] = []
    for variables in layers.values():
        specs = list(variables.values())
        packed = any(s.dtype.name in ("int8", "uint8") and len(s.shape) > 1 for s in specs)
        if packed and any(s.dtype.kind not in "biu" for s in specs):
            found += list(variables)[:: 2 if len(specs) == 3 else 1]  # of three, one is the bias
        # float8 training ends a layer with three pairs of a scale and its history.
        elif len(specs) > 6 and [len(s.shape) for s in specs[-6:]] == [0, 1] * 3:
            found += list(variables)[-6:]
    return found
