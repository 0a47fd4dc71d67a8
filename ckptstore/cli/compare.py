from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ckptstore.cli import options as shared
from ckptstore.cli.completion import complete_files, complete_strategies
from ckptstore.cli.output import emit
from ckptstore.notices import notice
from ckptstore.tables import cell

if TYPE_CHECKING:
    from ckptstore.store import Store


def _whole_numbers(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> list[int]:
    return [click.IntRange(min=1)(word, param, ctx) for text in given for word in text.split(",")]


@click.command("compare")
@shared.run_option
@shared.data_option
@click.option(
    "--test",
    metavar="TEST",
    shell_complete=complete_files,
    help="Test data. It is reported, and chooses nothing.",
)
@click.option(
    "-k",
    "--k",
    "ks",
    metavar="K,...",
    multiple=True,
    callback=_whole_numbers,
    help="The values of k to try.  [default: 2,3,5,10,20]",
)
@click.option(
    "--strategy",
    "-s",
    "strategies",
    metavar="NAME",
    multiple=True,
    shell_complete=complete_strategies,
    help="Try only this one; repeat it for more.  [default: all]",
)
@click.option(
    "--all", "every", is_flag=True, help="Show every k, and why strategies were left out."
)
@click.option(
    "--report",
    metavar="PAGE.html",
    type=click.Path(path_type=Path, dir_okay=False),
    help="Write the results and charts as one HTML page.",
)
@shared.output_option
@click.option("--one-model", is_flag=True, help="With -o, export the best one-model choice.")
@shared.ranking_options
@shared.model_options
@shared.cluster_option
@shared.store_option
@shared.json_option
def command(
    store: Store,
    runs: tuple[str, ...],
    ks: list[int],
    strategies: tuple[str, ...],
    every: bool,
    report: Path | None,
    output: Path | None,
    one_model: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Try every strategy against the best single checkpoint, and name the winner.

    It chooses on validation data alone; -o exports the winner. Predictions are cached in the
    store, so a second comparison runs no model.

    \b
    Example:
      ckpt compare --data val.npz --test test.npz --report report.html -o winner.keras
    """
    shared.refuse_overwriting([output, report], *settings.values())
    settings |= {"k": ks} if ks else {}
    comparison = store.compare(runs or None, strategies=strategies or None, **settings)
    if not runs:
        shared.say_which([run[0].run for run in comparison.runs])
    for note in comparison.notes:
        notice(cell(note))
    if not as_json:  # before the export, which may fail
        click.echo(comparison.text(every))
    chosen = comparison.one_model if one_model else comparison.winner
    written = {
        "report": report and comparison.report(report),
        "output": output and chosen.recipe.save(output),
    }
    lines = [cell(f"Wrote {path}") for path in written.values() if path]
    if as_json or lines:
        emit(as_json, comparison.describe() | written, "\n".join(lines))
