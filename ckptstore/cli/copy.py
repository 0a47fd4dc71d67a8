from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from ckptstore.cli import options as shared
from ckptstore.cli.completion import complete_files, complete_runs
from ckptstore.cli.output import emit
from ckptstore.tables import text_table

if TYPE_CHECKING:
    from ckptstore.store import Store


@click.command("copy")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, shell_complete=complete_runs)
@click.option(
    "--to",
    metavar="STORE",
    shell_complete=complete_files,
    required=True,
    help="The folder or bucket URL to copy to.",
)
@click.option(
    "--abandoned", is_flag=True, help="Also add to runs that another machine left unfinished there."
)
@shared.store_option
@shared.json_option
def command(store: Store, runs: tuple[str, ...], to: str, abandoned: bool, as_json: bool) -> None:
    """Copy runs to another store, verified.

    Copying again adds only what is missing, so it also resumes an interrupted copy, and
    restores checkpoints that `ckpt verify --repair` set aside in the target.

    \b
    Example:
      ckpt copy 'cnn*' --to s3://my-bucket/runs
    """
    rows = [asdict(result) for result in store.copy(*runs, to=to, abandoned=abandoned)]
    emit(as_json, rows, text_table(rows))
