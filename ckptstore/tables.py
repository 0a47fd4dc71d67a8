"""Rows of plain values as a table, for a terminal or a notebook."""

import html
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

Rows = Sequence[Mapping[str, Any]]


def cell(value: Any) -> str:
    """One value as a line of text. Control characters are shown, never sent to the terminal."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4f}" if 0.01 <= abs(value) < 1e4 else f"{value:.4g}"
    if isinstance(value, list):
        return f"[{len(value)} values]"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def text_table(rows: Rows) -> str:
    """Aligned columns, numbers to the right. A column with no values is left out."""
    columns = []
    for name in _columns(rows):
        cells = [cell(name), *(cell(row.get(name)) for row in rows)]
        numeric = any(isinstance(row.get(name), int | float) for row in rows)
        width = max(map(_width, cells))
        padded = ((text, " " * (width - _width(text))) for text in cells)
        columns.append([pad + text if numeric else text + pad for text, pad in padded])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def html_table(rows: Rows) -> str:
    names = _columns(rows)

    def line(tag: str, values: Sequence[Any]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell(v))}</{tag}>' for v in values)}</tr>"

    body = "".join(line("td", [row.get(name) for name in names]) for row in rows)
    return f"<table><thead>{line('th', names)}</thead><tbody>{body}</tbody></table>"


def _columns(rows: Rows) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row)
    return [name for name in names if any(row.get(name) not in (None, "") for row in rows)]


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
