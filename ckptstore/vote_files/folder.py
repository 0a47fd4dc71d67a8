"""A vote as a folder: one ordinary model file a member, and `recipe.json` to combine them."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ckptstore import formats
from ckptstore.data import open_data
from ckptstore.errors import CkptError
from ckptstore.evaluation.predict import Job, Predictor
from ckptstore.evaluation.rules import Stack, Tally
from ckptstore.evaluation.tasks import Head, Predicted
from ckptstore.formats.atomic import replacing_folder
from ckptstore.formats.base import SavedModel
from ckptstore.notices import without_repeats
from ckptstore.runtime import Runtime
from ckptstore.vote_files.keras import Panel, with_outputs

RECIPE = "recipe.json"
_VERSION = 1


@dataclass(frozen=True)
class SavedVote:
    """An exported vote. It needs no store."""

    members: Sequence[Path]
    recipe: Mapping[str, Any]
    """How it was made."""
    _tally: Tally
    _facts: Sequence[Mapping[str, Any]]
    _heads: Sequence[Head]
    _predictor: Predictor

    @without_repeats()
    def predict(self, x: Any) -> np.ndarray | dict[str, np.ndarray]:
        """Probabilities, or values for regression: an array, or a dict for several outputs."""
        return self._tally.combine(self._each(x)).plain()

    def _each(self, x: Any) -> Iterator[Predicted]:
        data = open_data(x)
        for path, facts in zip(self.members, self._facts, strict=True):
            with formats.read(path) as saved:
                blueprint = replace(saved.blueprint, facts={**saved.blueprint.facts, **facts})
                job = Job(replace(saved, blueprint=blueprint))
                [predicted] = self._predictor.unlabelled([job], data, self._heads)
            yield predicted


def load_vote(
    path: str | PathLike[str],
    model: Callable[[], Any] | str | None = None,
    *,
    task: str | None = None,
    outputs: str | None = None,
    batch_size: int | None = None,
) -> SavedVote:
    """Open a vote that was exported as a folder. `model` builds one member, if files cannot."""
    folder = Path(path).expanduser()
    try:
        document = json.loads((folder / RECIPE).read_bytes())
        if document["version"] > _VERSION:
            raise CkptError(f"{folder} was written by a newer ckptstore. Upgrade to load it.")
        runtime = Runtime(
            model, task or document["task"], outputs or document["outputs"], batch_size
        )
        return SavedVote(
            [folder / Path(entry["file"]).name for entry in document["files"]],
            document["recipe"],
            _tally(document["tally"]),
            [entry["facts"] for entry in document["files"]],
            [Head(**head) for head in document["heads"]],
            Predictor(runtime),
        )
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise CkptError(
            f"{folder} is not an exported vote: its {RECIPE} gave {error!r}. Export it again."
        ) from error


def write(path: Path, panel: Panel, recipe: Mapping[str, Any], ending: str | None) -> Path:
    """Members take the format that `ending` names, or else their own."""
    files = []
    with replacing_folder(path) as folder:
        for number, model in enumerate(panel.models, 1):
            blueprint = model.blueprint
            name = f"member-{number}{ending or formats.natural_ending(blueprint)}"
            formats.write(folder / name, SavedModel(model.weights, blueprint))
            # Few formats have room for the loss, which tells what the outputs are.
            known = with_outputs(blueprint, panel).facts
            facts = {key: value for key, value in known.items() if key == "outputs"}
            files.append({"file": name, "facts": facts})
        document = {
            "version": _VERSION,
            "recipe": recipe,
            "files": files,
            "task": panel.runtime.task,
            "outputs": panel.runtime.outputs,
            "heads": [asdict(head) for head in panel.heads],
            "tally": asdict(panel.tally),
        }
        (folder / RECIPE).write_text(json.dumps(document, indent=1, default=_plain))
    return path


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else str(value)


def _tally(plain: Mapping[str, Any]) -> Tally:
    stacks = (s and Stack(np.array(s["kernels"]), np.array(s["bias"])) for s in plain["stacks"])
    nested = (inner and _tally(inner) for inner in plain["nested"])
    return Tally(plain["rule"], tuple(plain["shares"]), tuple(nested), tuple(stacks))
