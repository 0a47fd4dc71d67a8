from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from ckptstore.cli import options as shared
from ckptstore.cli.output import emit
from ckptstore.errors import CkptError
from ckptstore.tables import byte_size, text_table

if TYPE_CHECKING:
    from ckptstore.archive.prune import Pruning
    from ckptstore.metrics import Mode
    from ckptstore.store import Store


@click.command("prune")
@click.option("--keep", metavar="RULES", help="What to keep, such as best=5,last=2,every=10.")
@click.option("--all", "whole", is_flag=True, help="Remove the runs named by --run altogether.")
@shared.run_option
@click.option("--dry-run", is_flag=True, help="Show what would go, and delete nothing.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask before deleting.")
@click.option(
    "--abandoned", is_flag=True, help="With --all, also runs that another machine left unfinished."
)
@shared.ranking_options
@shared.store_option
@shared.json_option
def command(
    store: Store,
    keep: str | None,
    whole: bool,
    runs: tuple[str, ...],
    dry_run: bool,
    yes: bool,
    abandoned: bool,
    metric: str | None,
    mode: Mode | None,
    as_json: bool,
) -> None:
    """Delete the checkpoints that no rule keeps.

    A checkpoint stays if any rule keeps it: best=K, last=K, or every=N for each Nth epoch. A best
    rule also keeps the epochs just before the best, which lks needs; lks=0 lets those go.

    \b
    Example:
      ckpt prune --keep best=5,last=2 --dry-run
    """
    if whole == (keep is not None):
        raise click.UsageError("give either --keep RULES or --all.")
    if abandoned and not whole:
        raise click.UsageError("--abandoned goes with --all.")
    if keep is None:
        plans = store.remove(runs, dry_run=True, abandoned=abandoned)
    else:
        plans = store.prune(keep, runs or None, metric=metric, mode=mode, dry_run=True)
    if not runs:
        shared.say_which([plan.run for plan in plans])
    text = text_table([row for plan in plans for row in plan.rows()]) + "\n"
    if not dry_run:
        if not yes and any(plan.removed or plan.bytes_freed for plan in plans):
            _confirm(f"{text}Remove {_total(plans)}?")
            text = ""
        plans = store.carry_out(plans)
    payload = [
        {"run": plan.run, "dry_run": dry_run, "bytes": plan.bytes_freed, "checkpoints": plan.rows()}
        for plan in plans
    ]
    emit(as_json, payload, f"{text}{'Would remove' if dry_run else 'Removed'} {_total(plans)}.")


def _total(plans: Sequence[Pruning]) -> str:
    count = sum(len(plan.removed) for plan in plans)
    freed = byte_size(sum(plan.bytes_freed for plan in plans))
    return f"{count} checkpoint{'s' * (count != 1)} ({freed})"


def _confirm(question: str) -> None:
    try:
        click.confirm(question, abort=True, err=True)
    except click.Abort:
        raise CkptError("nothing was deleted. Answer y, or add --yes.") from None
