"""A command whose options include those of the strategy that it is given."""

import typing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from ckptstore.cli.completion import complete_strategies

if TYPE_CHECKING:
    from ckptstore.registry import Option, Strategy

_PREFIX = "strategy_option_"
_EXTRA = "ckptstore.strategy_options"


class StrategyCommand(click.Command):
    """Passes `strategy`, a name, and `options`: those of the strategy's that the user set."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        choice = click.Option(
            ["--strategy", "-s"],
            metavar="NAME",
            required=True,
            shell_complete=complete_strategies,
            help="`ckpt strategies` lists them. With --help, its own options are shown too.",
        )
        self.params.insert(0, choice)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        from ckptstore import registry

        finder = click.Command(None, params=[click.Option(["--strategy", "-s"])])
        first_pass = finder.make_context(
            None, list(args), ignore_unknown_options=True, resilient_parsing=True
        )
        name = first_pass.params["strategy"]
        if isinstance(name, str) and (not ctx.resilient_parsing or name in registry.names()):
            ctx.meta[_EXTRA] = click_options(registry.strategy(name))
        try:
            return super().parse_args(ctx, args)
        except click.MissingParameter as error:
            if error.param is not self.params[0]:
                raise
            remedy = f"Choose from {', '.join(registry.names())}; `ckpt strategies` describes them."
            raise click.MissingParameter(remedy, ctx, error.param) from None

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        choice, *rest = super().get_params(ctx)
        return [choice, *ctx.meta.get(_EXTRA, ()), *rest]

    def invoke(self, ctx: click.Context) -> Any:
        own = {name: ctx.params.pop(name) for name in list(ctx.params) if name.startswith(_PREFIX)}
        ctx.params["options"] = {
            name.removeprefix(_PREFIX): value
            for name, value in own.items()
            if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE
        }
        return super().invoke(ctx)


def click_options(strategy: Strategy) -> list[click.Option]:
    return [_click_option(option, strategy.name) for option in strategy.options.values()]


def _click_option(option: Option, strategy: str) -> click.Option:
    long = f"--{option.name.replace('_', '-')}"
    kind, settings = option.type, dict[str, Any]()
    if typing.get_origin(kind) in (list, tuple):
        kind, settings["multiple"] = typing.get_args(kind)[0], True
    if kind is bool:
        flags = [f"{long}/--no-{long[2:]}"]
    else:
        short = len(option.name) == 1 and option.name not in "hos"
        flags = [f"-{option.name}", long] if short else [long]
        if typing.get_origin(kind) is typing.Literal:
            settings["type"] = click.Choice(typing.get_args(kind))
        elif kind is Path:
            settings["type"] = click.Path(path_type=Path)
        else:
            settings["type"] = kind if kind in (int, float) else str
    default = "" if option.default is None else f"  [default: {option.default}]"
    return click.Option(
        [*flags, _PREFIX + option.name],
        required=option.required,
        help=f"An option of {strategy}.{default}",
        **settings,
    )
