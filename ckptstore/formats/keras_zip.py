"""`.keras`: a zip of `config.json`, `metadata.json`, `model.weights.h5` and `assets/`."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from ckptstore.blueprint import Blueprint
from ckptstore.errors import CkptError
from ckptstore.formats import keras_config, keras_weights, zips
from ckptstore.formats.base import RECIPE_KEY, SavedModel
from ckptstore.formats.hdf5_reader import open_hdf5
from ckptstore.formats.reading import open_region
from ckptstore.models.files import inside
from ckptstore.models.keras_files import uncompiled

_WEIGHTS = "model.weights.h5"


def write(path: Path, saved: SavedModel) -> None:
    saved = keras_weights.modernised(saved)
    files = saved.blueprint.files
    if saved.blueprint.framework != "keras":
        raise CkptError("only a Keras model can be a .keras file. Export to .safetensors or .npz.")
    if "config.json" not in files:
        raise CkptError(
            "a .keras file needs the architecture, and this run has only weights. "
            "Export to .weights.h5, and load that with model.load_weights."
        )
    config = uncompiled(files["config.json"])
    if shared := keras_config.misloaded_layer(config):
        raise CkptError(
            f"layer {shared!r} is shared between nested models, which Keras cannot load from a "
            ".keras file. Export to .weights.h5, and load that with model.load_weights."
        )
    metadata = json.loads(files.get("metadata.json", b"{}"))
    if saved.recipe is not None:
        metadata[RECIPE_KEY] = saved.recipe
    members = {
        "metadata.json": json.dumps(metadata, default=str).encode(),
        "config.json": json.dumps(config).encode(),
    } | {inside(name): data for name, data in files.items() if name.startswith("assets/")}
    del config  # a vote's is large
    layout = keras_weights.layout(saved)
    with zips.writing(path) as archive:
        for name, data in members.items():
            with zips.create(archive, name, len(data)) as member:
                member.write(data)
        with zips.create(archive, _WEIGHTS, layout.size) as member:
            layout.write(member)


@contextmanager
def read(path: Path) -> Iterator[SavedModel]:
    """A zip, or the folder that `model.save(path, zipped=False)` writes."""
    with ExitStack() as stack:
        if path.is_dir():
            region = stack.enter_context(open_region(path / _WEIGHTS))
            found = {file.relative_to(path).as_posix(): file for file in path.rglob("*")}
            files = {n: f.read_bytes() for n, f in found.items() if _wanted(n) and f.is_file()}
        else:
            archive = stack.enter_context(zips.reading(path))
            region = zips.Member(archive, archive.contents.getinfo(_WEIGHTS))
            names = filter(_wanted, archive.contents.namelist())
            files = {inside(name): archive.contents.read(name) for name in names}
        saved = keras_weights.parse([stack.enter_context(open_hdf5(region))])
        metadata = json.loads(files.get("metadata.json", b"{}"))
        # Without the date, the files of one run have one blueprint, which is stored once.
        version = metadata.get("keras_version")
        files["metadata.json"] = json.dumps({"keras_version": version}).encode()
        config = json.loads(files["config.json"])
        files["config.json"] = keras_config.with_losses(config, config.get("compile_config"))
        blueprint = Blueprint("keras", files, {**saved.blueprint.facts, "version": version})
        yield replace(saved, blueprint=blueprint, recipe=metadata.get(RECIPE_KEY))


def _wanted(name: str) -> bool:
    return name in ("config.json", "metadata.json") or (
        name.startswith("assets/") and not name.endswith("/")
    )
