"""A run's ranking metric, drawn in text."""

import math
from typing import TYPE_CHECKING

from ckptstore.tables import cell

if TYPE_CHECKING:
    from ckptstore.history import History

_HEIGHT, _WIDTH = 8, 64


def curve(history: History) -> str:
    """A chart to follow the table, or nothing if there are too few points for one."""
    metric = history.metric
    points = [
        (checkpoint, value)
        for checkpoint in history
        if isinstance(value := checkpoint.metrics.get(metric), float) and math.isfinite(value)
    ]
    if len(points) < 3:
        return ""
    low, high = min(value for _, value in points), max(value for _, value in points)
    width = min(_WIDTH, 3 * len(points) - 2)
    grid = [[" "] * width for _ in range(_HEIGHT)]
    [best] = history.best()
    for number, (checkpoint, value) in sorted(enumerate(points), key=lambda p: p[1][0] == best):
        line = round((high - value) / (high - low) * (_HEIGHT - 1)) if high > low else 0
        grid[line][number * (width - 1) // (len(points) - 1)] = "@" if checkpoint == best else "*"
    labels = [cell(high), *[""] * (_HEIGHT - 2), cell(low)]
    margin = max(map(len, labels))
    lines = [f"{label:>{margin}} |{''.join(row)}" for label, row in zip(labels, grid, strict=True)]
    first, last = (str(points[end][0]).rpartition(":")[2] for end in (0, -1))
    axis = f"{'':{margin}}  {first} {last:>{max(1, width - len(first) - 1)}}"
    title = f"{cell(metric)} (@ is the best)"
    return "\n".join(["\n", title, *map(str.rstrip, lines), axis])
