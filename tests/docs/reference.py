"""Prints docs/commands.md. `make docs` runs this, and a test holds the page to it."""

import click

from ckptstore.cli import main

HEAD = """\
# Command reference

`make docs` generates this page from `--help`.

Results go to standard output, and progress and notices to standard error. The exit code is 0 for
success, 1 for a failure that is explained, and 2 for a usage error. `record` exits as its command
did, but never with 0 if a checkpoint was lost. In JSON, NaN and infinity appear as `null`.
"""


def page():
    top = click.Context(main, info_name="ckpt", terminal_width=96, **main.context_settings)
    parts = [HEAD]
    for name in main.list_commands(top):
        command = main.get_command(top, name)
        text = command.get_help(click.Context(command, top, name))
        parts.append(f"## ckpt {name}\n\n```text\n{text}\n```\n")
    return "\n".join(parts)


if __name__ == "__main__":
    print(page(), end="")
