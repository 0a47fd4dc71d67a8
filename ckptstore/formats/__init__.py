"""Model files, one module a format, imported only when a file of that format is met.

Each module has `read(path)`, a context manager that gives a `SavedModel` with lazy weights, and
`write(temporary_path, saved)`. Choosing the format and replacing the destination happen here.
"""

import importlib
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from types import ModuleType

from ckptstore.blueprint import Blueprint
from ckptstore.errors import CkptError
from ckptstore.formats.atomic import replacing, replacing_folder
from ckptstore.formats.base import SavedModel
from ckptstore.formats.keras_config import misloaded_layer
from ckptstore.formats.reading import explained

# The first ending that matches wins.
_WRITERS = {
    ".keras": "keras_zip",
    ".weights.h5": "keras_weights",
    ".safetensors": "safetensors",
    ".npz": "npz",
    ".pt": "torch",
    ".pth": "torch",
    ".ckpt": "torch",
    ".h5": "keras_legacy",
    ".hdf5": "keras_legacy",
}
_READERS = _WRITERS | {
    # Keras 2 wrote either layout under either name, so the contents decide.
    ".h5": "keras_weights",
    ".hdf5": "keras_weights",
    ".weights.json": "keras_weights",
    ".safetensors.index.json": "safetensors",
    ".bin": "torch",
    ".pth.tar": "torch",
    ".index": "tensorflow",
}


def write(path: str | PathLike[str], saved: SavedModel) -> Path:
    """Replace `path` atomically and durably, in the format that its ending names."""
    path = Path(path).expanduser()
    if module := _module_for(path, _WRITERS):
        destination = replacing(path)
    elif saved.blueprint.framework == "transformers":
        module, destination = "huggingface", replacing_folder(path)
    elif saved.blueprint.facts.get("layout") == "tensorflow":
        module, destination = "tensorflow", replacing_folder(path)
    else:
        raise CkptError(
            f"the name {str(path)!r} does not tell which format to write. End it in "
            f"{natural_ending(saved.blueprint)}, or in another of {', '.join(_WRITERS)}."
        )
    with destination as temporary:
        _load(module).write(temporary, saved)
    return path


@contextmanager
def read(path: str | PathLike[str]) -> Iterator[SavedModel]:
    """Open a saved model. Its weights are read on demand, until the context ends."""
    path = Path(path).expanduser()
    if not path.exists():
        raise CkptError(f"there is no {str(path)!r}. Check the path.")
    module = reader_for(path)
    if module is None:
        raise CkptError(
            f"{str(path)!r} is in no format that can be read. Those are Hugging Face model "
            f"folders and files that end in {', '.join(_READERS)}."
        )
    with ExitStack() as stack:
        with explained(path):
            saved = stack.enter_context(_load(module).read(path))
        yield saved


def reader_for(path: Path) -> str | None:
    """The module that reads this file or folder, judging by names alone."""
    if not path.is_dir():
        return _module_for(path, _READERS)
    if (path / "model.weights.h5").exists() and (path / "metadata.json").exists():
        return "keras_zip"
    described = ("config.json", "adapter_config.json", "trainer_state.json")
    weights = ("model.safetensors*", "pytorch_model.bin*", "adapter_model.*", "*-of-0*")
    if any((path / name).exists() for name in described) and any(
        next(path.glob(pattern), None) for pattern in weights
    ):
        return "huggingface"
    return None


def ending(path: Path) -> str:
    """The part of a name that tells its format, such as `.weights.h5`."""
    return max((e for e in _READERS if path.name.lower().endswith(e)), key=len, default="")


def natural_ending(blueprint: Blueprint) -> str:
    """The format that the model's own framework loads most readily. A folder has no ending."""
    if layout := blueprint.facts.get("layout"):
        return {"legacy_h5": ".h5", "tensorflow": ""}[layout]
    if blueprint.framework == "keras":
        config = blueprint.files.get("config.json")
        return ".keras" if config and not misloaded_layer(json.loads(config)) else ".weights.h5"
    endings = {"torch": ".pt", "lightning": ".ckpt", "transformers": ""}
    return endings.get(blueprint.framework, ".npz")


def _module_for(path: Path, modules: dict[str, str]) -> str | None:
    name = path.name.lower()
    return next((module for end, module in modules.items() if name.endswith(end)), None)


def _load(module: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{module}")
