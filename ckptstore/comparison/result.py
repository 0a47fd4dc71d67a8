"""What a comparison found, as values, as text and as HTML."""

import html
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from ckptstore.errors import some
from ckptstore.history import History
from ckptstore.recipes.base import Recipe
from ckptstore.recipes.vote import Vote, models_of
from ckptstore.tables import cell, html_table, text_table

_SCORES = ("loss", "log_loss", "accuracy", "mse", "mae")


class Gain(NamedTuple):
    """The share of the baseline's error that is gone, and its 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:+.1%} [{self.low:+.1%}, {self.high:+.1%}]"


@dataclass(frozen=True)
class Row:
    """One strategy with one setting of its options."""

    strategy: str
    options: Mapping[str, Any]
    recipe: Recipe
    validation: Mapping[str, float]
    gain: Gain
    test: Mapping[str, float] | None
    test_gain: Gain | None
    cross_fitted: bool
    """Whether it was fitted on the validation data, and so was scored fold by fold."""
    pooled: bool
    """Whether it chose among the checkpoints of all the runs, not just the leading run's."""

    @property
    def cost(self) -> int:
        """How many models a prediction runs."""
        return len(models_of(self.recipe))

    @property
    def checkpoints(self) -> int:
        return len({checkpoint for checkpoint, share in self.recipe.checkpoints if share})

    @property
    def label(self) -> str:
        """The strategy and its options, as `ckpt ensemble` takes them."""
        return self._spelled(self.options)

    @property
    def family(self) -> str:
        """The label without k."""
        return self._spelled({name: value for name, value in self.options.items() if name != "k"})

    def describe(self) -> dict[str, Any]:
        """The row as JSON values."""
        return {
            "strategy": self.strategy,
            "options": dict(self.options),
            "label": self.label,
            "validation": dict(self.validation),
            "gain": self.gain._asdict(),
            "test": self.test and dict(self.test),
            "test_gain": self.test_gain and self.test_gain._asdict(),
            "cost": self.cost,
            "cross_fitted": self.cross_fitted,
            "members": self.recipe.describe()["members"],
        }

    def _spelled(self, options: Mapping[str, Any]) -> str:
        words = [self.strategy]
        for name, value in options.items():
            words += ["-k" if name == "k" else f"--{name}"] + [str(value)] * (value is not True)
        return " ".join(words) + " (all runs)" * self.pooled


@dataclass(frozen=True, repr=False)
class Comparison:
    """Every row that was tried, best first by validation data alone."""

    results: tuple[Row, ...]
    baseline: Row
    """The best single checkpoint."""
    criterion: str
    """The score that ranks the rows."""
    samples: int
    runs: tuple[History, ...]
    notes: tuple[str, ...]
    skipped: Mapping[str, str]
    """Why each strategy that has no row has none."""

    @property
    def winner(self) -> Row:
        return self.results[0]

    @property
    def one_model(self) -> Row:
        """The best that is one set of weights, and so costs no more to run than a checkpoint."""
        return next(row for row in self.results if not isinstance(row.recipe, Vote))

    @property
    def leaders(self) -> list[Row]:
        """Each strategy at its best k."""
        best = {row.family: row for row in reversed(self.results)}
        return [row for row in self.results if row is best[row.family] or row is self.one_model]

    @property
    def verdict(self) -> list[str]:
        """The conclusion in a sentence or two."""
        single = self.baseline.recipe.latest
        if self.winner is self.baseline:
            return [f"Nothing beats the single checkpoint {single} on the validation data."]
        lines = [f"Winner: {self._claim(self.winner)}"]
        if self.one_model is self.baseline:
            lines.append(f"No one-model choice beats the single checkpoint {single}.")
        elif self.one_model is not self.winner:
            lines.append(f"Best one-model choice: {self._claim(self.one_model)}")
        return lines

    @property
    def caption(self) -> str:
        """How to read the table."""
        single = self.baseline.recipe.latest
        caption = (
            f"Gain is the fall in {self.error_name} from {single} on {self.samples:,} validation "
            "samples, with a 95% paired bootstrap interval. Cost is models run for a prediction."
        )
        if len(self.runs) > 1:
            caption += f" Strategies of one run use {single.run}, unless marked."
        return caption + " * Cross-fitted." * any(row.cross_fitted for row in self.results)

    @property
    def error_name(self) -> str:
        return "error rate" if self.criterion == "accuracy" else self.criterion.replace("_", "-")

    def rows(self) -> list[dict[str, Any]]:
        """One flat dict a row, for `pandas.DataFrame`."""
        rows = []
        for row in self.results:
            flat = {"strategy": row.strategy, "label": row.label, "k": row.options.get("k")}
            flat |= {
                "checkpoints": row.checkpoints,
                "cost": row.cost,
                "cross_fitted": row.cross_fitted,
            }
            for data, scores, gain in self._halves(row):
                flat |= {f"{data}_{name}": value for name, value in scores.items()}
                flat |= dict(
                    zip((f"{data}_gain{e}" for e in ("", "_low", "_high")), gain, strict=True)
                )
            rows.append(flat)
        return rows

    def table(self, every: bool = False) -> list[dict[str, Any]]:
        """Rows for reading: each strategy at its best k, or `every` one."""
        table = []
        for row in self.results if every else self.leaders:
            line: dict[str, Any] = {
                "strategy": row.label + " *" * row.cross_fitted,
                "cost": row.cost,
            }
            for data, scores, gain in self._halves(row):
                line |= {f"{data} {name}": scores[name] for name in _SCORES if name in scores}
                line[f"{data} gain"] = "" if row is self.baseline else str(gain)
            table.append(line)
        return table

    def describe(self) -> dict[str, Any]:
        """The comparison as JSON values. The winner's row is the first."""
        return {
            "winner": self.winner.strategy,
            "winner_options": dict(self.winner.options),
            "one_model": self.one_model.strategy,
            "one_model_options": dict(self.one_model.options),
            "beats_single_checkpoint": self.winner is not self.baseline,
            "criterion": self.criterion,
            "runs": [run[0].run for run in self.runs],
            "rows": [row.describe() for row in self.results],
            "notes": list(self.notes),
            "skipped": dict(self.skipped),
        }

    def text(self, every: bool = False) -> str:
        """For a terminal. `every` shows each k, and why strategies were left out."""
        small = textwrap.wrap(self.caption, 100)
        if every:
            small += [f"Left out, {name}: {why}" for name, why in self.skipped.items()]
        elif self.skipped:
            small.append(f"Left out: {some(self.skipped, 40)}. --all says why.")
        paragraphs = ("\n".join(map(cell, lines)) for lines in (small, self.verdict))
        return "\n\n".join([text_table(self.table(every)), *paragraphs])

    def report(self, path: str | PathLike[str]) -> Path:
        """Write one self-contained HTML page."""
        from ckptstore.comparison.report import page
        from ckptstore.formats.atomic import replacing

        with replacing(path) as temporary:
            temporary.write_text(page(self), encoding="utf-8")
        return Path(path)

    def __repr__(self) -> str:
        return "\n".join([self.text(), *(f"Note: {cell(note)}" for note in self.notes)])

    def _repr_html_(self) -> str:
        lines = [*self.verdict, *(f"Note: {note}" for note in self.notes), self.caption]
        return html_table(self.table()) + "".join(f"<p>{html.escape(line)}</p>" for line in lines)

    def _claim(self, row: Row) -> str:
        noise = "" if row.gain.low > 0 else ", which is within the noise"
        models = f"{row.cost} model{'s' * (row.cost > 1)}"
        cut = f"validation {self.error_name} by {row.gain.value:.1%}"
        return f"{row.label}, {models}. It cuts {cut}{noise}."

    @staticmethod
    def _halves(row: Row) -> list[tuple[str, Mapping[str, float], Gain]]:
        tested = [("test", row.test, row.test_gain)] if row.test and row.test_gain else []
        return [("val", row.validation, row.gain), *tested]
