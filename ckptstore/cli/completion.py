"""What the shell offers for Tab."""

import os
from contextlib import suppress

import click
from click.shell_completion import BashComplete, CompletionItem

import ckptstore
from ckptstore.errors import CkptError

_BREAKS = (":", "=")


def complete_runs(ctx: click.Context, param: click.Parameter, start: str) -> list[str]:
    with suppress(CkptError):
        runs = ckptstore.open(ctx.params.get("store")).runs()
        return [run.name for run in runs if run.name.startswith(start)]
    return []


def complete_checkpoints(ctx: click.Context, param: click.Parameter, start: str) -> list[str]:
    runs = complete_runs(ctx, param, start.partition(":")[0])
    references = (f"{run}:{where}" for run in runs for where in ("best", "last"))
    return [reference for reference in references if reference.startswith(start)]


def complete_strategies(ctx: click.Context, param: click.Parameter, start: str) -> list[str]:
    from ckptstore import registry

    return [name for name in registry.names() if name.startswith(start)]


def complete_files(ctx: click.Context, param: click.Parameter, start: str) -> list[CompletionItem]:
    """For values that are often paths, but may be a URL or FILE.py:FUNCTION."""
    return [CompletionItem(start, type="file")]


class Bash(BashComplete):
    """Bash cuts words at `:` and `=`, and replaces only the last piece of `RUN:best`."""

    def get_completion_args(self) -> tuple[list[str], str]:
        args, incomplete = super().get_completion_args()
        words: list[str] = []
        previous = ""
        for piece in (*args, incomplete):
            if words and (piece in _BREAKS or previous in _BREAKS):
                words[-1] += piece
            else:
                words.append(piece)
            previous = piece
        return words[:-1], words[-1]

    def get_completions(self, args: list[str], incomplete: str) -> list[CompletionItem]:
        items = super().get_completions(args, incomplete)
        if ":" in incomplete and ":" in os.environ["COMP_WORDS"].split():
            for item in items:
                item.value = item.value.rpartition(":")[2]
        return items
