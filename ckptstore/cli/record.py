"""`ckpt record`."""

from typing import TYPE_CHECKING

import click

from ckptstore.cli.completion import complete_files
from ckptstore.cli.options import store_option

if TYPE_CHECKING:
    from ckptstore.store import Store


@click.command("record", context_settings={"allow_interspersed_args": False})
@click.option("--run", metavar="NAME", help="The run's name. By default, the script's.")
@click.option(
    "--every",
    metavar="STEPS",
    type=click.IntRange(min=1),
    help="Record each so many steps, as well as each epoch.",
)
@click.option("--keep", metavar="RULES", help="Prune as training goes, such as best=5,last=2.")
@click.option(
    "--save-validation", is_flag=True, help="Store the validation data too, for `ckpt compare`."
)
@store_option
@click.argument(
    "words",
    metavar="-- COMMAND...",
    shell_complete=complete_files,
    nargs=-1,
    required=True,
    type=click.UNPROCESSED,
)
def command(
    store: Store,
    run: str | None,
    every: int | None,
    keep: str | None,
    save_validation: bool,
    words: tuple[str, ...],
) -> None:
    """Run a training script as it is, and keep its checkpoints.

    It records Keras, Lightning and the Hugging Face Trainer, in the command and in any Python
    that the command starts. It exits as the command did, but never 0 if a checkpoint was lost.

    \b
    Example:
      ckpt record --run cnn -- python train.py --epochs 30
    """
    from ckptstore.launch.command import record_command
    from ckptstore.launch.process import exit_like

    exit_like(
        record_command(store, words, run, every=every, keep=keep, save_validation=save_validation)
    )
