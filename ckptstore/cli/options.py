"""Options that mean the same in every command."""

import re
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import ckptstore
from ckptstore.cli.completion import complete_files, complete_runs
from ckptstore.notices import notice

if TYPE_CHECKING:
    from ckptstore.store import Store


def say_which(names: list[str]) -> None:
    """For a command that was given no --run."""
    notice(f"using run{'s' * (len(names) > 1)} {', '.join(map(repr, names))}.")


def refuse_overwriting(outputs: Iterable[Path | None], *given: object) -> None:
    """`given` are the command's other settings. Any that is text may be a file that it reads."""
    read = {Path(re.sub(r"(?<=\.py):\w+$", "", x)).resolve() for x in given if isinstance(x, str)}
    for output in outputs:
        if output and output.is_file() and output.resolve() in read:
            raise click.UsageError(
                f"writing {output} would overwrite an input. Choose another name."
            )


def _open_store(ctx: click.Context, param: click.Parameter, location: str | None) -> Store:
    return ckptstore.open(location)


def _connect(ctx: click.Context, param: click.Parameter, address: str | None) -> Executor | None:
    if address is None or ctx.resilient_parsing:
        return None
    from ckptstore.dask import connect

    return ctx.with_resource(connect(address))


def _all[Function: Callable[..., Any]](
    *decorators: Callable[[Any], Any],
) -> Callable[[Function], Function]:
    def apply(function: Function) -> Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


store_option = click.option(
    "--store",
    metavar="STORE",
    shell_complete=complete_files,
    callback=_open_store,
    help="A folder or a bucket URL.  [default: $CKPT_STORE, or ./ckpt-store]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
run_option = click.option(
    "--run",
    "runs",
    metavar="RUN",
    multiple=True,
    shell_complete=complete_runs,
    help="A run's name or a glob; repeat it for more.  [default: the latest run]",
)
ranking_options = _all(
    click.option("--metric", metavar="NAME", help="Rank by this.  [default: the validation loss]"),
    click.option(
        "--mode",
        type=click.Choice(["min", "max"]),
        help="Whether a lower or a higher metric is better, if that is not known.",
    ),
)
model_options = _all(
    click.option(
        "--model",
        metavar="FILE.py:FACTORY",
        shell_complete=complete_files,
        help="Builds the model, if the store cannot: for custom layers and torch modules.",
    ),
    click.option(
        "--task",
        metavar="TASK",
        help="multiclass, binary, multilabel or regression, if the loss does not tell.",
    ),
    click.option(
        "--outputs",
        metavar="KIND",
        help="probabilities, logits or log-probabilities, if the loss does not tell.",
    ),
    click.option("--batch-size", type=click.IntRange(min=1), help="Samples to run at a time."),
    click.option(
        "--recalibrate",
        metavar="DATA",
        shell_complete=complete_files,
        help="Recompute BatchNorm statistics on these inputs.",
    ),
)
data_option = click.option(
    "--data",
    metavar="VAL",
    shell_complete=complete_files,
    help="Validation data: an .npz or FILE.py:FUNCTION.  [default: what --save-validation kept]",
)
output_option = click.option(
    "-o",
    "--output",
    metavar="OUT",
    type=click.Path(path_type=Path),
    help="Where to write. The ending chooses the format.",
)
cluster_option = click.option(
    "--cluster",
    "executor",
    metavar="ADDRESS",
    callback=_connect,
    help="Do the work on this Dask scheduler's workers.",
)
vote_option = click.option(
    "--vote",
    type=click.Choice(["soft", "weighted", "hard", "stacked"]),
    help="How a vote combines predictions.  [default: the strategy's own rule]",
)
# What `Store.ensemble` takes beside a strategy's own options.
recipe_options = _all(ranking_options, data_option, vote_option, model_options, cluster_option)
