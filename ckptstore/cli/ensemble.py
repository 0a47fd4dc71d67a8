import itertools
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ckptstore.cli import options as shared
from ckptstore.cli.output import emit
from ckptstore.cli.strategy_command import StrategyCommand
from ckptstore.tables import text_table

if TYPE_CHECKING:
    from ckptstore.recipes.base import Recipe
    from ckptstore.store import Store


@click.command("ensemble", cls=StrategyCommand)
@shared.run_option
@shared.output_option
@click.option("--dry-run", is_flag=True, help="Show the members and write nothing.")
@shared.recipe_options
@shared.store_option
@shared.json_option
def command(
    store: Store,
    strategy: str,
    options: dict[str, Any],
    runs: tuple[str, ...],
    output: Path | None,
    dry_run: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Combine checkpoints into one model file.

    Without -o, it writes the run's natural format under a free name.

    \b
    Example:
      ckpt ensemble --strategy cs -k 5 -o better.keras
    """
    from ckptstore.cli import heap

    shared.refuse_overwriting([output], *settings.values())
    heap.share_between_threads()
    recipe = store.ensemble(strategy, runs or None, **settings, **options)
    members = recipe.checkpoints
    if not runs:
        shared.say_which(list(dict.fromkeys(checkpoint.run for checkpoint, _ in members)))
    output = None if dry_run else recipe.save(output or _free_name(recipe))
    metric = settings["metric"]
    rows = [
        {"run": c.run, "epoch": c.epoch, "step": c.step, "coefficient": share}
        | {n: v for n, v in c.metrics.items() if n == metric or (not metric and "loss" in n)}
        for c, share in members
    ]
    closing = "Dry run: nothing was written." if dry_run else f"Wrote {output}"
    payload = recipe.describe() | {"output": output and str(output)}
    emit(as_json, payload, f"{text_table(rows)}\n{closing}")


def _free_name(recipe: Recipe) -> Path:
    stem = re.sub(r"\W+", "-", f"{recipe.latest.run[:64]}-{recipe.strategy}").strip("-")
    stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    ending = recipe.natural_ending
    return next(path for name in stems if not (path := Path(name + ending)).exists())
