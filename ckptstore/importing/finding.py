"""From the paths, folders and globs that a user names to one path a checkpoint."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ckptstore import formats
from ckptstore.errors import CkptError, some
from ckptstore.formats.reading import natural_order, shard_files
from ckptstore.importing.names import NUMBERED_FOLDER
from ckptstore.notices import notice

# Saved beside checkpoints, with the same endings.
_TRAINING_STATE = re.compile(r"(optim(izer)?|scheduler|scaler|rng_state|training_args)(?![a-z])")
_SHARD = re.compile(r"-\d{5}-of-\d{5}\.")


def find(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Every checkpoint, once. A sharded one is its index, and a Hugging Face one its folder."""
    named = [match for path in paths for match in _expand(os.path.expanduser(path))]
    found = [
        file
        for path in named
        for file in (_search(path) if path.is_dir() else [path])
        if len(named) == 1 or file.is_dir() or _is_checkpoint(file)
    ]
    if not found:
        raise CkptError(
            f"there are no checkpoints in {some(map(repr, map(str, named)), 3) or 'no paths'}. "
            "`ckpt import --help` lists the formats."
        )
    indexes = {
        shard: index
        for folder in {path.parent for path in found}
        for pattern in ("*.weights.json", "*.safetensors.index.json")
        for index in folder.glob(pattern)
        if index in found or any(_may_be_shard(path, index) for path in found)
        for shard in shard_files(index)
    }
    found = [indexes.get(path, path) for path in found]
    if orphans := [path for path in found if _SHARD.search(path.name)]:
        raise CkptError(
            f"{str(orphans[0])!r} is one shard of a model, and no index beside it lists it. "
            "Restore the index, or name the model's folder."
        )
    return list({path.resolve(): path for path in reversed(found)}.values())[::-1]


def _expand(pattern: str) -> list[Path]:
    for name in (pattern, f"{pattern}.index"):  # TensorFlow names a checkpoint by its prefix
        if os.path.exists(name):
            return [Path(name)]
    if matches := glob.glob(pattern, recursive=True):
        return sorted(map(Path, matches), key=natural_order)
    raise CkptError(f"nothing matches {pattern!r}. Check the path.")


def _search(folder: Path) -> Iterator[Path]:
    entries = sorted(folder.iterdir(), key=natural_order)
    if formats.reader_for(folder):
        entries = list(filter(_holds_a_stage, entries))
        if not entries:
            yield folder
            return
        # With load_best_model_at_end it is an earlier checkpoint, under the last one's step.
        notice(f"left out the final model in {str(folder)!r}, and took its checkpoint folders.")
    elif folder.name.startswith("checkpoint-") and (folder / "trainer_state.json").exists():
        raise CkptError(f"{str(folder)!r} has no weights. Restore them, or leave the folder out.")
    for entry in entries:
        if entry.name.startswith(".") or entry.name in ("archive.zarr", "site-packages"):
            continue
        if not entry.is_dir():
            if _is_checkpoint(entry):
                yield entry
        elif not entry.is_symlink() or formats.reader_for(entry):  # links may form a loop
            yield from _search(entry)


def _holds_a_stage(entry: Path) -> bool:
    """Whether this, in a final model's folder, is one of the checkpoints that led to it."""
    numbered = NUMBERED_FOLDER.fullmatch(entry.name) and entry.is_dir() and not entry.is_symlink()
    return entry.name.startswith("checkpoint-") or bool(numbered and any(_search(entry)))


def _is_checkpoint(path: Path) -> bool:
    if formats.ending(path) == ".bin" and "model" not in path.name:
        return False
    return formats.reader_for(path) is not None and not _TRAINING_STATE.match(path.name)


def _may_be_shard(path: Path, index: Path) -> bool:
    return path.name.startswith(index.name.removesuffix(formats.ending(index)))
