from pathlib import Path
from typing import TYPE_CHECKING

import click

from ckptstore.cli import options as shared
from ckptstore.cli.completion import complete_checkpoints
from ckptstore.cli.output import emit
from ckptstore.tables import cell

if TYPE_CHECKING:
    from ckptstore.metrics import Mode
    from ckptstore.store import Store


@click.command("export")
@click.argument("reference", metavar="CHECKPOINT", shell_complete=complete_checkpoints)
@shared.output_option
@shared.ranking_options
@shared.store_option
@shared.json_option
def command(
    store: Store,
    reference: str,
    output: Path | None,
    metric: str | None,
    mode: Mode | None,
    as_json: bool,
) -> None:
    """Write one checkpoint as a model file.

    CHECKPOINT is RUN:7 (an epoch), RUN:step=500, RUN:best or RUN:last.

    \b
    Example:
      ckpt export cnn:best -o best.keras
    """
    if output is None:
        raise click.UsageError("say where to write it, as in -o best.keras.")
    checkpoint = store.checkpoint(reference, metric=metric, mode=mode)
    path = store.export(checkpoint, output)
    emit(as_json, checkpoint.row() | {"output": str(path)}, f"Wrote {cell(checkpoint)} to {path}")
