from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from ckptstore.cli import options as shared
from ckptstore.cli.completion import complete_runs
from ckptstore.cli.output import emit
from ckptstore.errors import CkptError, some
from ckptstore.tables import cell

if TYPE_CHECKING:
    from ckptstore.archive.verify import Damage
    from ckptstore.store import Store


@click.command("verify")
@click.option(
    "--run",
    "runs",
    metavar="RUN",
    multiple=True,
    shell_complete=complete_runs,
    help="A run's name or a glob; repeat it for more.  [default: the whole store]",
)
@click.option("--repair", is_flag=True, help="Set damaged checkpoints aside. Nothing is deleted.")
@shared.store_option
@shared.json_option
def command(store: Store, runs: tuple[str, ...], repair: bool, as_json: bool) -> None:
    """Check every stored byte; exit 1 on damage.

    \b
    Example:
      ckpt verify --repair
    """
    report = store.verify(runs or None, repair=repair)
    lines = [*map(_line, report.damage), *(f"Note: {note}" for note in report.notes)]
    verdict = "no damage" if not report.damage else "damage repaired" if report.ok else "DAMAGED"
    lines.append(f"Checked {report.checkpoints} checkpoints: {verdict}.")
    emit(as_json, {"ok": report.ok, **asdict(report)}, "\n".join(map(cell, lines)))
    if not report.ok:
        raise CkptError("the store is damaged. `ckpt verify --repair` makes the rest usable.")


def _line(damage: Damage) -> str:
    if damage.checkpoint is None:
        return f"{'Rewritten' if damage.repaired else 'Damaged'}: {damage.problem}"
    tensors = f", tensors {some(damage.tensors)}" if damage.tensors else ""
    action = "Set aside" if damage.repaired else "Damaged"
    return f"{action}: checkpoint {damage.checkpoint}{tensors}: {damage.problem}"
