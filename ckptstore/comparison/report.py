"""A comparison as one HTML page, with no scripts and nothing to fetch."""

import math
from collections.abc import Iterator
from html import escape
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np

from ckptstore.checkpoint import Checkpoint
from ckptstore.comparison.charts import COLOURS, Point, Series, intervals, lines
from ckptstore.errors import some
from ckptstore.history import History
from ckptstore.tables import html_table

if TYPE_CHECKING:
    from ckptstore.comparison.result import Comparison, Row

_STYLE = """
:root { color-scheme: light dark; --faint: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.15rem; margin: 2.2rem 0 .3rem }
.verdict { font-size: 1.1rem; font-weight: 600; margin: .3rem 0 }
.note { border-left: 3px solid #e69f00; padding-left: .7rem }
.small { opacity: .75; font-size: .88rem; margin: .3rem 0 .8rem }
.wide { overflow-x: auto } summary { cursor: pointer; margin-top: .8rem }
table { border-collapse: collapse; width: 100%; font-size: .82rem }
th, td { padding: .25rem .5rem; text-align: right; white-space: nowrap; font-variant: tabular-nums }
th:first-child, td:first-child { text-align: left } tr { border-bottom: 1px solid var(--faint) }
.chart { width: 100%; min-width: 36rem; max-width: 60rem }
.chart text { font-size: 12px; fill: currentColor }
.grid { stroke: var(--faint) } .zero { stroke: currentColor }
"""


def page(comparison: Comparison) -> str:
    title = escape(f"Strategies compared on {some((run[0].run for run in comparison.runs), 6)}")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{_STYLE}</style></head>\n<body><h1>{title}</h1>\n"
        + "\n".join(_sections(comparison))
        + "</body></html>\n"
    )


def _sections(comparison: Comparison) -> Iterator[str]:
    yield from (_paragraph("verdict", line) for line in comparison.verdict)
    yield from (_paragraph("note", f"Note: {note}") for note in comparison.notes)
    yield _section("Scores", comparison.caption, html_table(comparison.table()))
    every = html_table(comparison.table(every=True))
    yield f'<details><summary>Every k</summary><div class="wide">{every}</div></details>'
    if rows := [row for row in comparison.leaders if row is not comparison.baseline]:
        bars = [(row.label, [row.gain, *filter(None, [row.test_gain])]) for row in rows]
        names = ["validation", "test"][: len(bars[0][1])]
        about = "Right of the line is better than the single checkpoint. Test data chose nothing."
        yield _section("Gains", about, intervals(bars, names))
    if chart := _against_k(comparison):
        yield _section("Score against k", "On the validation data.", chart)
    if chart := _curves(comparison):
        about = f"Dots are the checkpoints that {comparison.winner.label} chose."
        yield _section("Training curves", about, chart)
    yield _section("The winner's members", "", comparison.winner.recipe._repr_html_())
    if comparison.skipped:
        yield "<h2>Left out</h2>"
        yield from (
            _paragraph("small", f"{name}: {why}") for name, why in comparison.skipped.items()
        )


def _against_k(comparison: Comparison) -> str:
    families: dict[str, list[Point]] = {}
    for row in comparison.results:
        if "k" in row.options:
            families.setdefault(row.family, []).append((row.options["k"], _score(comparison, row)))
    swept = {name: sorted(points) for name, points in families.items() if len(points) > 1}
    if not swept:
        return ""
    series = [
        Series(name, points, COLOURS[n % len(COLOURS)], n >= len(COLOURS), points)
        for n, (name, points) in enumerate(swept.items())
    ]
    ks = [k for points in swept.values() for k, _ in points]
    single = _score(comparison, comparison.baseline)
    series.append(Series("single checkpoint", [(min(ks), single), (max(ks), single)], "#888", True))
    return lines(series, "k", comparison.criterion, _level(series))


def _curves(comparison: Comparison) -> str:
    chosen = {checkpoint for checkpoint, share in comparison.winner.recipe.checkpoints if share}
    pool = History.joined(comparison.runs)
    epochs = [(c.run_id, c.epoch) for c in pool if not c.tag]
    by_epoch = len(set(epochs)) == len(epochs) or all(c.step is None for c in pool)

    def points(checkpoints: History, metric: str) -> list[Point]:
        def place(c: Checkpoint) -> float:
            return (c.epoch if by_epoch else c.step) or 0

        pairs = ((place(c), c.metrics.get(metric)) for c in checkpoints)
        return [(x, y) for x, y in pairs if isinstance(y, float) and math.isfinite(y)]

    metric = pool.metric if pool.can_rank else "loss"
    series = []
    for run, colour in zip(comparison.runs, cycle(COLOURS)):
        marked = points(run.where(chosen.__contains__), metric)
        series.append(Series(run[0].run, points(run, metric), colour, marked=marked))
        training = metric.partition("_")[2]
        if len(comparison.runs) == 1 and training:
            series.append(Series(f"training {training}", points(run, training), colour, True))
    series = [one for one in series if one.points]
    return lines(series, "epoch" if by_epoch else "step", metric) if series else ""


def _level(series: list[Series]) -> Point:
    """The range of the values, less any that lie far outside the rest."""
    values = np.array([y for one in series for _, y in one.points])
    low, high = np.quantile(values, [0.1, 0.9])
    near = values[(values >= low - (high - low)) & (values <= high + (high - low))]
    return min(near.min(), series[-1].points[0][1]), max(near.max(), series[-1].points[0][1])


def _score(comparison: Comparison, row: Row) -> float:
    return row.validation[comparison.criterion]


def _section(title: str, about: str, body: str) -> str:
    return f'<h2>{escape(title)}</h2>{_paragraph("small", about)}<div class="wide">{body}</div>'


def _paragraph(kind: str, text: str) -> str:
    return f'<p class="{kind}">{escape(text)}</p>'
