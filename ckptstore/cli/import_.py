"""`ckpt import`."""

from typing import TYPE_CHECKING

import click

from ckptstore.cli import options as shared
from ckptstore.cli.completion import complete_runs
from ckptstore.cli.output import emit

if TYPE_CHECKING:
    from ckptstore.store import Store


@click.command("import")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path())
@click.option(
    "--run",
    metavar="NAME",
    shell_complete=complete_runs,
    help="The run to add them to.  [default: their folder's name]",
)
@click.option(
    "--metrics",
    metavar="LOG",
    multiple=True,
    type=click.Path(),
    help="A Keras or Lightning CSV log, or a trainer_state.json; repeat it for more.",
)
@click.option(
    "--epoch-offset",
    metavar="N",
    type=int,
    help="The epoch in a file's name less its epoch in the log, if that is unclear.",
)
@click.option("--dry-run", is_flag=True, help="Show the join and store nothing.")
@shared.store_option
@shared.json_option
def command(
    store: Store,
    paths: tuple[str, ...],
    run: str | None,
    metrics: tuple[str, ...],
    epoch_offset: int | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Make a run of checkpoint files that you already have.

    PATH is a file, a folder or a glob. The formats are .keras, .weights.h5 (or .weights.json for
    shards), legacy .h5, TensorFlow checkpoints, .safetensors, .npz, .pt, .pth, Lightning's .ckpt
    and Hugging Face folders. The files are only read, and importing again adds only what is new.

    \b
    Example:
      ckpt import checkpoints/ --metrics log.csv --run cnn
    """
    from ckptstore.cli import heap

    heap.share_between_threads()
    imported = store.import_(
        *paths, run=run, metrics=metrics, epoch_offset=epoch_offset, dry_run=dry_run
    )
    new, updated, present = map(imported.count, ("new", "updated", "present"))
    summary = (
        f"{'Would add' if dry_run else 'Added'} {new} checkpoint{'s' * (new != 1)} "
        f"to run {imported.run!r}"
        + f"; {updated} with new metrics" * bool(updated)
        + f"; {present} already there" * bool(present)
    )
    payload = {"run": imported.run, "added": new, "checkpoints": imported.checkpoints}
    emit(as_json, payload, f"{imported}\n\n{summary}.")
