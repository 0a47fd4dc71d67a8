"""The `ckpt` command: parse, call, print. Errors become messages here and nowhere else."""

import atexit
import errno
import gc
import importlib
from typing import Any

import click
from click.shell_completion import add_completion_class

from ckptstore import notices
from ckptstore.cli.completion import Bash
from ckptstore.cli.output import progress_bar
from ckptstore.errors import CkptError

_COMMANDS = (
    *("record", "import", "ls", "show"),
    *("ensemble", "predict", "compare", "export", "strategies"),
    *("verify", "prune", "compact", "copy", "demo"),
)

add_completion_class(Bash)


class _Commands(click.Group):
    """Imports a command's module only when it is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in _COMMANDS:
            return None
        module = importlib.import_module(f"{__name__}.{'import_' if name == 'import' else name}")
        command: click.Command = module.command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        token = notices.bar.set(progress_bar)
        try:
            return super().invoke(ctx)
        except (CkptError, OSError, MemoryError) as error:
            if (
                getattr(error, "errno", None) == errno.EPIPE
            ):  # click ends quietly, as `| head` needs
                raise
            from ckptstore.redaction import redact

            raise click.ClickException(redact(str(error)) or "out of memory.") from error
        finally:
            notices.bar.reset(token)


@click.group("ckpt", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ckptstore")
def main() -> None:
    """Keep every checkpoint of a training run, and combine them into a better model.

    \b
    Example:
      ckpt record -- python train.py
      ckpt ls
      ckpt ensemble --strategy cs -o better.keras
    """
    atexit.register(gc.freeze)  # the last search for garbage is a tenth of a short command
