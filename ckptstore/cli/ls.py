import time
from typing import TYPE_CHECKING

import click

from ckptstore.cli import options as shared
from ckptstore.cli.completion import complete_runs
from ckptstore.cli.curve import curve
from ckptstore.cli.output import emit
from ckptstore.errors import CkptError
from ckptstore.tables import byte_size, text_table

if TYPE_CHECKING:
    from ckptstore.history import History
    from ckptstore.metrics import Mode
    from ckptstore.store import Store


@click.command("ls")
@click.argument("run", required=False, shell_complete=complete_runs)
@click.option("--best", metavar="K", type=click.IntRange(min=1), help="Only the K best.")
@click.option("--last", metavar="K", type=click.IntRange(min=1), help="Only the last K.")
@shared.ranking_options
@shared.store_option
@shared.json_option
def command(
    store: Store,
    run: str | None,
    best: int | None,
    last: int | None,
    metric: str | None,
    mode: Mode | None,
    as_json: bool,
) -> None:
    """List the runs, or one run's checkpoints.

    \b
    Example:
      ckpt ls cnn --best 5
    """
    if best and last:
        raise click.UsageError("give --best or --last, not both.")
    if run is None and not (best or last):
        _list_runs(store, metric, mode, as_json)
        return
    whole = store.history(*([run] if run else []), metric=metric, mode=mode)
    if run is None:
        shared.say_which([whole[0].run])
    history = whole.best(best) if best else whole.last(last) if last else whole
    top = _best_of_each(whole, insist=metric is not None)
    rows = history.rows()
    for row, checkpoint in zip(rows, history, strict=True):
        del row["time"]
        row[""] = "best" if checkpoint in top.values() else None
    for column in ("run", "cycle"):
        if len({row[column] for row in rows}) == 1:
            rows = [row | {column: None} for row in rows]
    text = text_table(rows)
    if len(top) == 1 and history is whole:
        text += curve(history)
    emit(as_json, [checkpoint.row() for checkpoint in history], text)


def _best_of_each(history: History, insist: bool) -> dict[str, object]:
    try:
        return {run[0].run: run.best()[0] for run in history.by_run()}
    except CkptError:
        if insist:
            raise
        return {}


def _list_runs(store: Store, metric: str | None, mode: Mode | None, as_json: bool) -> None:
    store.require()
    runs = store.runs()
    payload = [run.row(metric, mode) for run in runs]
    rows = [
        {
            "run": row["run"],
            "checkpoints": row["checkpoints"],
            "weights": byte_size(run.history[-1].nbytes) if run.history else None,
            "metric": row["metric"],
            "best": row["best"],
            "at epoch": row["best_epoch"],
            "state": row["state"] + ", compacted" * run.compacted,
            "updated": time.strftime("%Y-%m-%d %H:%M", time.localtime(run.updated)),
        }
        for run, row in zip(runs, payload, strict=True)
    ]
    emit(as_json, payload, text_table(rows) or "No runs yet. Try `ckpt record -- python train.py`.")
