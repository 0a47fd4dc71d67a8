"""Metric logs: Keras's and Lightning's CSV files, as written or as a spreadsheet saves them."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ckptstore.errors import CkptError
from ckptstore.formats.reading import explained, read_json

_POSITIONS = {"epoch": "epoch", "epochs": "epoch", "step": "step", "global_step": "step"}
_GAPS = {"", "na", "n/a", "#n/a", "#nv", "none", "null", "-", "–", "—"}
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
_PLAIN = re.compile(r"-?(?:\d+|0\.\d+|\d+\.(?:\d\d?|\d{4,}))(?:e[-+]?\d+)?")  # never grouped
_MARKS = {".", ","}
_NEGATIVE = re.compile(r"^\((.+)\)$|^(.+)-$")  # as accounting formats write them
_REPR = re.compile(r"^(?:tensor|tf\.Tensor|np\.float\d+)\(([^,()]+)(?:,.*)?\)$")
_SPACING = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")


@dataclass(frozen=True)
class Row:
    where: str
    epoch: int | None
    """As written."""
    step: int | None
    metrics: dict[str, float]


def read_log(path: Path) -> list[Row]:
    if not path.is_file():
        raise CkptError(f"there is no file {str(path)!r}. Give --metrics the training log.")
    with explained(path):
        rows = _trainer_rows(path) if path.suffix.lower() == ".json" else _csv_rows(path)
    if not any(row.metrics for row in rows):
        raise CkptError(f"{str(path)!r} has no rows with metrics. Check that it is the right log.")
    return rows


def _trainer_rows(path: Path) -> list[Row]:
    """A Hugging Face `trainer_state.json`. Its epochs are fractions, so steps place the rows."""
    return [
        Row(
            f"entry {number} of {path.name}",
            None,
            int(entry["step"]),
            {k: float(v) for k, v in entry.items() if k not in _POSITIONS and _is_number(v)},
        )
        for number, entry in enumerate(read_json(path)["log_history"], 1)
    ]


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _csv_rows(path: Path) -> list[Row]:
    header, table = _table(path)
    mark = _decimal_mark(cell for cells in table.values() for cell in cells.values())
    numeric = {
        column
        for column in header
        if any(_is_numeral(cells.get(column, "")) for cells in table.values())
    }
    rows = []
    for line, cells in table.items():
        where = f"line {line} of {path.name}"
        if not re.search(r"\d", cells.get("epoch") or cells.get("step", "")):
            continue  # a repeated header, a total or a note
        if sum(map(bool, cells.values())) == 1:
            continue  # a footer
        if "" in cells:
            raise CkptError(
                f"{where} has more cells than the header. If its numbers have decimal commas, "
                "save the file with semicolons between the cells."
            )
        values = {
            column: _value(cell, column, mark, where)
            for column, cell in cells.items()
            if column in numeric and cell.lower() not in _GAPS
        }
        epoch, step = (_whole(values.pop(name, None), name, where) for name in ("epoch", "step"))
        rows.append(Row(where, epoch, step, values))
    return rows


def _table(path: Path) -> tuple[list[str], dict[int, dict[str, str]]]:
    """The header, and the cells under it by line. Cells beyond the header are keyed ""."""
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        lines = file.readlines()
    start, delimiter, header = next(_headers(lines), (0, "", []))
    if not header:
        raise CkptError(
            f"{str(path)!r} has no header with an `epoch` or `step` column. "
            "Give --metrics a CSV log that has one, saved as UTF-8."
        )
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise CkptError(f"{str(path)!r} has two columns named {twice[0]!r}. Rename one.")
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    table = {}
    for row in reader:
        named = zip(header, row, strict=False)
        cells = {name: _bare(cell.strip()) for name, cell in named if name}
        if extra := "".join(row[len(header) :]).strip():
            cells[""] = extra
        table[start + reader.line_num] = cells
    return header, table


def _bare(cell: str) -> str:
    return match[1] if cell.endswith(")") and (match := _REPR.match(cell)) else cell


def _headers(lines: list[str]) -> Iterator[tuple[int, str, list[str]]]:
    for number, line in enumerate(lines[:100], 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = _column_names([cell.strip() for cell in cells])
            words = [name for name in names if name and _number(name, ".") is None]
            if len(words) > 1 and {"epoch", "step"} & set(words):
                yield number, delimiter, names


def _column_names(cells: list[str]) -> list[str]:
    """`Val Loss` is `val_loss` retyped, whereas a logger may well write `val_AUC`."""
    retyped = any(cell.lower() in _POSITIONS and not cell.islower() for cell in cells)
    names = ["_".join(cell.lower().split()) if retyped or " " in cell else cell for cell in cells]
    return [_POSITIONS.get(name, name) for name in names]


def _decimal_mark(cells: Iterable[str]) -> str | None:
    """The one mark that the file's unmistakable numbers use. `1,234` is not one of those."""
    marks: set[str] = set()
    for cell in cells:
        if any(mark in cell for mark in _MARKS - marks):
            mark = _own_mark(cell)
            marks.update([mark] if mark and _number(cell, mark) is not None else [])
    return marks.pop() if len(marks) == 1 else None


def _is_numeral(cell: str) -> bool:
    return any(_number(cell, mark) is not None for mark in ".,")


def _own_mark(cell: str) -> str | None:
    marks = re.findall("[.,]", cell)
    return marks[-1] if marks and not _GROUPED.fullmatch(cell) else None


def _number(cell: str, mark: str) -> float | None:
    mark = _own_mark(cell) or mark
    text = _SPACING.sub("", cell).replace("−", "-").replace("," if mark == "." else ".", "")
    text = _NEGATIVE.sub(r"-\1\2", text)
    try:
        return float(text.removesuffix("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None


def _value(cell: str, column: str, mark: str | None, where: str) -> float:
    if _PLAIN.fullmatch(cell):  # nearly every cell of a long log
        return float(cell)
    value = _number(cell, mark or ".")
    if grouped := _GROUPED.fullmatch(cell):
        unknown = grouped[1] == "," and mark is None
        # A spreadsheet that expects decimal commas turns the metric 1.234567 into 1.234.567.
        mangled = grouped[1] == "." and column not in _POSITIONS and (mark == "," or grouped[2])
        if unknown or mangled:
            raise CkptError(
                f"{where}: {column} is {cell!r}, which may have a decimal mark or a thousands "
                "separator. Use the original log, or save it without thousands separators."
            )
    if value is None:
        raise CkptError(f"{where}: {column} is {cell!r}, not a number. Correct or empty that cell.")
    return value


def _whole(value: float | None, column: str, where: str) -> int | None:
    if value is not None and not (value >= 0 and value.is_integer()):
        raise CkptError(f"{where}: {column} is {value:g}, not a whole number. Correct that cell.")
    return None if value is None else int(value)
