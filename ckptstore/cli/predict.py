from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ckptstore.cli import options as shared
from ckptstore.cli.completion import complete_files
from ckptstore.cli.output import emit
from ckptstore.cli.strategy_command import StrategyCommand
from ckptstore.errors import CkptError
from ckptstore.tables import cell

if TYPE_CHECKING:
    from ckptstore.store import Store


@click.command("predict", cls=StrategyCommand)
@click.option(
    "--input",
    "inputs",
    metavar="X",
    shell_complete=complete_files,
    required=True,
    help="What to predict for: an .npy, an .npz or FILE.py:FUNCTION.",
)
@click.option(
    "-o",
    "--output",
    metavar="OUT",
    type=click.Path(path_type=Path),
    required=True,
    help="An .npy, or an .npz for a model with several outputs.",
)
@shared.run_option
@shared.recipe_options
@shared.store_option
@shared.json_option
def command(
    store: Store,
    strategy: str,
    options: dict[str, Any],
    inputs: str,
    output: Path,
    runs: tuple[str, ...],
    as_json: bool,
    **settings: Any,
) -> None:
    """Predict with what a strategy makes, exporting no model.

    A vote gives probabilities. One model, such as an average, gives its own outputs.

    \b
    Example:
      ckpt predict --strategy ce --input x.npy -o predictions.npy
    """
    import numpy as np

    from ckptstore.data import open_data
    from ckptstore.formats.atomic import replacing

    if output.suffix not in (".npy", ".npz"):
        raise click.BadParameter("end the name in .npy or .npz.", param_hint="-o")
    shared.refuse_overwriting([output], inputs, *settings.values())
    data = open_data(inputs)
    recipe: Any = store.ensemble(strategy, runs or None, **settings, **options)
    if not runs:
        shared.say_which(list(dict.fromkeys(c.run for c, _ in recipe.checkpoints)))
    with replacing(output) as temporary:
        predictions = recipe.predict(data)
        if isinstance(predictions, dict):
            arrays: dict[str, Any] = {f"y_{name}": array for name, array in predictions.items()}
        else:
            arrays = {"y": predictions}
        if output.suffix == ".npz":
            np.savez(temporary, **arrays)
        elif len(arrays) == 1:
            np.save(temporary, predictions)
        else:
            raise CkptError(f"the model has {len(arrays)} outputs. Write them to an .npz.")
    shapes = {name: array.shape for name, array in arrays.items()}
    listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
    payload = recipe.describe() | {"output": str(output), "shapes": shapes}
    emit(as_json, payload, cell(f"Wrote {output}: {listed}"))
