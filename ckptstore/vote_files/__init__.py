"""Exporting a vote: as one Keras model where it can be, and otherwise as a folder."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptstore import formats
from ckptstore.errors import CkptError, NotApplicableError
from ckptstore.notices import notice
from ckptstore.vote_files import folder as vote_folder
from ckptstore.vote_files.keras import Panel, as_one_model


def natural_ending(panel: Panel) -> str:
    try:
        as_one_model(panel)
    except NotApplicableError:
        return ""
    return ".keras"


def write(path: Path, panel: Panel, recipe: Mapping[str, Any]) -> Path:
    """Where a folder takes a file's place, it has the file's name without the ending."""
    ending = formats.ending(path)
    if not ending:
        return vote_folder.write(path, panel, recipe, None)
    why = "only a .keras file can hold several models"
    if ending == ".keras":
        try:
            saved = as_one_model(panel)
        except NotApplicableError as error:
            why = str(error).rstrip(".")
        else:
            return formats.write(path, replace(saved, recipe=recipe))
    folder = path.with_name(path.name[: -len(ending)] or "vote")
    if folder.is_dir() and any(folder.iterdir()) and not (folder / vote_folder.RECIPE).exists():
        raise CkptError(
            f"this vote would be the folder {str(folder)!r}, since {why}, and that holds something "
            "else. Choose another name."
        )
    vote_folder.write(folder, panel, recipe, None if ending == ".keras" else ending)
    notice(
        f"this vote is the folder {folder}, not {path}: {why}. "
        f"Load it with ckptstore.load_vote({str(folder)!r})."
    )
    return folder
