import time
from typing import TYPE_CHECKING, Any

import click

from ckptstore.cli import options as shared
from ckptstore.cli.completion import complete_checkpoints
from ckptstore.cli.output import emit
from ckptstore.tables import byte_size, cell, text_table

if TYPE_CHECKING:
    from ckptstore.metrics import Mode
    from ckptstore.store import Store


@click.command("show")
@click.argument("reference", metavar="CHECKPOINT", shell_complete=complete_checkpoints)
@shared.ranking_options
@shared.store_option
@shared.json_option
def command(
    store: Store, reference: str, metric: str | None, mode: Mode | None, as_json: bool
) -> None:
    """Show one checkpoint's metrics and tensors.

    CHECKPOINT is RUN:7 (an epoch), RUN:step=500, RUN:best or RUN:last.

    \b
    Example:
      ckpt show cnn:best
    """
    checkpoint = store.checkpoint(reference, metric=metric, mode=mode)
    weights, blueprint = checkpoint.weights, checkpoint.blueprint
    labels = blueprint.facts.get("labels", {})
    tensors: list[dict[str, Any]] = []
    for name in weights:
        shape, dtype = weights.specs[weights.aliases.get(name, name)]
        tensors.append(
            {"name": name, "label": labels.get(name), "dtype": dtype.name, "shape": list(shape)}
            | {"tied_to": weights.aliases.get(name)}
        )
    row = checkpoint.row()
    framework = f"{blueprint.framework} {blueprint.facts.get('version') or ''}".strip()
    values = sum(spec.size for spec in weights.specs.values())
    facts = row | {
        "time": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(checkpoint.time)),
        "metrics": None,
        "framework": framework,
        "weights": f"{values:,} values, {len(weights.specs)} tensors, {byte_size(weights.nbytes)}",
    }
    pairs = [(k, v) for k, v in [*facts.items(), *checkpoint.metrics.items()] if v is not None]
    width = max(len(cell(name)) for name, _ in pairs)
    head = "\n".join(f"{cell(name):{width}}  {cell(value)}" for name, value in pairs)
    table = text_table([tensor | {"shape": str(tuple(tensor["shape"]))} for tensor in tensors])
    payload = row | {"framework": framework, "bytes": weights.nbytes, "tensors": tensors}
    emit(as_json, payload, f"{head}\n\n{table}")
