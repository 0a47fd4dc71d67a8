from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from ckptstore.cli import options as shared
from ckptstore.cli.output import emit
from ckptstore.errors import CkptError
from ckptstore.tables import byte_size, text_table

if TYPE_CHECKING:
    from ckptstore.store import Store


@click.command("compact")
@shared.run_option
@click.option(
    "--abandoned", is_flag=True, help="Also take runs that another machine left unfinished."
)
@shared.store_option
@shared.json_option
def command(store: Store, runs: tuple[str, ...], abandoned: bool, as_json: bool) -> None:
    """Recompress finished runs, losing nothing.

    Each checkpoint becomes a difference from the one before. If this is interrupted, run it again.

    \b
    Example:
      ckpt compact --run '*'
    """
    results = store.compact(runs or None, abandoned=abandoned)
    rows = [
        {
            "run": result.run,
            "before": byte_size(result.bytes_before),
            "after": byte_size(result.bytes_after),
            "ratio": f"{result.bytes_after / max(1, result.bytes_before):.3f}",
            "skipped": result.skipped,
        }
        for result in results
    ]
    emit(as_json, [asdict(result) for result in results], text_table(rows))
    if all(result.skipped for result in results):
        raise CkptError(f"run {results[0].run!r} was not compacted: {results[0].skipped}.")
