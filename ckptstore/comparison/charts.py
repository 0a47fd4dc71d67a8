"""Small SVG charts, drawn here so that a report needs no script, font or plotting library."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape

WIDTH = 860
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f5bb5", "#8c6d31")

Point = tuple[float, float]


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    colour: str
    dashed: bool = False
    marked: Sequence[Point] = ()


@dataclass(frozen=True)
class _Axis:
    """Maps values from `low` to `high` onto pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    @classmethod
    def over(cls, values: Iterable[float], start: float, end: float) -> _Axis:
        values = list(values)
        low, high = min(values), max(values)
        margin = 0.04 * (high - low) or 0.05 * abs(high) or 1
        return cls(low - margin, high + margin, start, end)

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self, smallest: float = 0) -> list[float]:
        rough = max((self.high - self.low) / 8, smallest)
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * size for size in (1, 2, 5, 10) if unit * size >= rough)
        return [
            step * n for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        ]


def lines(series: Sequence[Series], x_name: str, y_name: str, level: Point | None = None) -> str:
    """Lines over a whole-number axis. Values outside the range `level` are cut off."""
    points = [point for one in series for point in one.points]
    height = max(320, 18 * len(series) + 40)
    x = _Axis.over((x for x, _ in points), 72, WIDTH - 210)
    y = _Axis.over(level or (y for _, y in points), height - 44, 10)
    parts = []
    for tick in y.ticks():
        parts.append(_line(x.start, y(tick), x.end, y(tick), "grid"))
        parts.append(_text(x.start - 8, y(tick) + 4, f"{tick:.4g}", "end"))
    parts += [_text(x(tick), y.start + 18, f"{tick:,.0f}") for tick in x.ticks(1)]
    parts.append(_text((x.start + x.end) / 2, height - 6, x_name))
    parts.append(f'<g transform="rotate(-90)">{_text(-y.start / 2, 12, y_name)}</g>')
    drawn = []
    for number, one in enumerate(series):
        stroke = f'stroke="{one.colour}"' + ' stroke-dasharray="5 4"' * one.dashed
        path = " ".join(f"{x(a)},{y(b)}" for a, b in one.points)
        drawn.append(f'<polyline points="{path}" fill="none" stroke-width="1.8" {stroke}/>')
        drawn += [
            _dot(x(a), y(b), one.colour, f"{one.name}: {b:.4g} at {a:g}") for a, b in one.marked
        ]
        top = 18 + 18 * number
        parts.append(f'<path d="M{x.end + 14} {top}h22" stroke-width="2" {stroke}/>')
        parts.append(_text(x.end + 42, top + 4, one.name, "start"))
    # An inner svg clips what it holds.
    parts.append(f'<svg width="{x.end}" height="{y.start}">{"".join(drawn)}</svg>')
    return _svg(parts, height, f"{y_name} against {x_name}")


def intervals(rows: Sequence[tuple[str, Sequence[Sequence[float]]]], names: Sequence[str]) -> str:
    """For each label, a (value, low, high) for each of `names`, as shares."""
    pitch = 12 + 10 * len(names)
    bottom = 30 + pitch * len(rows)
    values = [v for _, gains in rows for gain in gains for v in gain if math.isfinite(v)]
    # One disastrous row must not squeeze the others into a dot.
    floor = -max(0.25, 2 * max(values))
    x = _Axis.over([0, *(max(value, floor) for value in values)], 270, WIDTH - 24)
    parts = []
    for tick in x.ticks():
        parts.append(_line(x(tick), 24, x(tick), bottom, "grid" if tick else "zero"))
        parts.append(_text(x(tick), bottom + 16, f"{100 * tick:.4g}%"))
    for number, name in enumerate(names):
        parts.append(_dot(x.start + 110 * number, 10, COLOURS[number], name))
        parts.append(_text(x.start + 110 * number + 10, 14, name, "start"))
    for place, (label, gains) in enumerate(rows):
        middle = 28 + pitch * (place + 0.5)
        parts.append(_text(x.start - 10, middle + 4, label, "end", 36))
        for number, gain in enumerate(gains):
            if all(map(math.isfinite, gain)):
                value, low, high = (x(max(v, floor)) for v in gain)
                y, colour = middle + 10 * number - 5 * (len(names) - 1), COLOURS[number]
                parts.append(f'<path d="M{low} {y}H{high}" stroke="{colour}" stroke-width="2"/>')
                parts.append(_dot(value, y, colour, f"{label}, {names[number]}: {gain}"))
                if gain[0] < floor:
                    parts.append(_text(max(high, value) + 8, y + 4, f"{gain[0]:.0%}", "start"))
    return _svg(parts, bottom + 24, "gains with their intervals")


def _svg(parts: Sequence[str], height: float, label: str) -> str:
    frame = f'viewBox="0 0 {WIDTH} {height}" role="img" aria-label="{escape(label)}"'
    return f'<svg class="chart" {frame}>{"".join(parts)}</svg>'


def _line(x1: float, y1: float, x2: float, y2: float, kind: str) -> str:
    return f'<path class="{kind}" d="M{x1} {y1}L{x2} {y2}"/>'


def _dot(x: float, y: float, colour: str, title: str) -> str:
    return (
        f'<circle cx="{x}" cy="{y}" r="3.6" fill="{colour}"><title>{escape(title)}</title></circle>'
    )


def _text(x: float, y: float, text: str, anchor: str = "middle", room: int = 26) -> str:
    short = text if len(text) <= room else f"{text[: room // 2]}…{text[1 - room // 2 :]}"
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(short)}</text>'
