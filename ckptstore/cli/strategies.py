from typing import TYPE_CHECKING, Any

import click

from ckptstore.cli import options as shared
from ckptstore.cli.completion import complete_strategies
from ckptstore.cli.output import emit
from ckptstore.cli.strategy_command import click_options
from ckptstore.notices import notice
from ckptstore.tables import text_table

if TYPE_CHECKING:
    from ckptstore.registry import Strategy
    from ckptstore.store import Store


@click.command("strategies")
@click.argument("name", required=False, shell_complete=complete_strategies)
@shared.store_option
@shared.json_option
def command(store: Store, name: str | None, as_json: bool) -> None:
    """List the installed strategies, or explain one.

    \b
    Example:
      ckpt strategies ema
    """
    from ckptstore import registry

    if name is not None:
        strategy = registry.strategy(name)
        emit(as_json, [_facts(strategy)], _explanation(strategy))
        return
    loaded, broken = registry.available()
    for problem in broken.values():
        notice(problem)
    rows = [{"strategy": strategy.name, "what it does": strategy.summary} for strategy in loaded]
    emit(as_json, [_facts(strategy) for strategy in loaded], text_table(rows))


def _facts(strategy: Strategy) -> dict[str, Any]:
    return {
        "name": strategy.name,
        "summary": strategy.summary,
        "package": strategy.package,
        "needs_data": strategy.needs_data,
        "options": {name: option.default for name, option in strategy.options.items()},
    }


def _explanation(strategy: Strategy) -> str:
    own = click.Command(None, params=[*click_options(strategy)], add_help_option=False)
    formatter = click.HelpFormatter()
    own.format_options(click.Context(own), formatter)
    needs = " It needs validation data." if strategy.needs_data else ""
    parts = [f"{strategy.name}: {strategy.doc}", f"From {strategy.package}.{needs}"]
    return "\n\n".join([*parts, formatter.getvalue()]).strip()
