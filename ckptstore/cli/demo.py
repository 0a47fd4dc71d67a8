"""`ckpt demo`."""

import os
import shlex
from dataclasses import asdict

import click

import ckptstore
from ckptstore.cli.completion import complete_files
from ckptstore.cli.options import json_option
from ckptstore.cli.output import emit
from ckptstore.tables import text_table


@click.command("demo")
@click.option(
    "--store",
    "location",
    metavar="STORE",
    shell_complete=complete_files,
    default="ckpt-demo",
    show_default=True,
    help="Where to record. Your own store is left alone unless you name it.",
)
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True)
@json_option
def command(location: str, seed: int, as_json: bool) -> None:
    """Train a small network, smooth it, and print before and after.

    It takes some seconds, and needs Keras. The data is scikit-learn's handwritten digits.

    \b
    Example:
      ckpt demo --seed 3
    """
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from ckptstore.demo import EPOCHS, RUN, K, run_demo

    store = ckptstore.open(location)
    demo = run_demo(store, seed)
    named = {
        "before: the best checkpoint": demo.before,
        f"after: the best {K}, averaged": demo.after,
    }
    rows = [
        {
            "model": name,
            "epochs": ", ".join(map(str, score.epochs)),
            "log-loss": score.log_loss,
            "accuracy": score.accuracy,
        }
        for name, score in named.items()
    ]
    change = demo.after.log_loss / demo.before.log_loss - 1
    where = f"--store {shlex.quote(store.location)}"
    text = f"""Recorded {EPOCHS} epochs as run {RUN!r}. On {demo.test_images} held-out images:

{text_table(rows)}

Smoothing {"cut" if change < 0 else "raised"} the log-loss by {abs(change):.1%}. Next:
  ckpt ls {RUN} {where}
  ckpt compare {where}
  ckpt ensemble --strategy cs -o digits.keras {where}"""
    emit(as_json, {"store": store.location, "run": RUN} | asdict(demo), text)
