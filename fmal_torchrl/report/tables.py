"""The report's tables, and their formats."""

import csv
import io
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fmal_torchrl.core.text import in_markdown
from fmal_torchrl.report.selection import Row
from fmal_torchrl.results.metrics import Array, bootstrap_interval

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "*": "{*}"}
_LATEX |= {"\u2212": "$-$", "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"} | {
    each: "\\" + each for each in "&%$#_{}"
}


@dataclass(frozen=True)
class Estimate:
    """A statistic over seeds with its 95% interval. NaN is undefined, or no interval."""

    value: float
    low: float
    high: float

    @classmethod
    def over_seeds(cls, values: Sequence[float], statistic: Callable[..., Array] = np.mean) -> Estimate:
        array = np.array(values, float)
        if np.isnan(array).any():  # Dropping such a seed would bias the rest.
            return cls(math.nan, math.nan, math.nan)
        low, high = bootstrap_interval(array, statistic)
        return cls(float(statistic(array, axis=0)), float(low), float(high))

    @property
    def centre(self) -> str:
        return "undefined" if math.isnan(self.value) else _rounded(self.value)

    @property
    def interval(self) -> str:
        return "" if math.isnan(self.low) else f"[{_rounded(self.low)}, {_rounded(self.high)}]"

    def __str__(self) -> str:
        return f"{self.centre} {self.interval}".strip()


Cell = str | int | float | Estimate


@dataclass
class Table:
    name: str
    title: str
    header: list[str]
    rows: list[list[Cell]]

    @classmethod
    def over_seeds(
        cls,
        name: str,
        title: str,
        rows: Sequence[Row],
        columns: Mapping[str, Sequence[Sequence[float]]],
        statistic: Callable[..., Array] = np.mean,
    ) -> Table:
        """``columns[title][row]`` has a value per seed."""
        cells: list[list[Cell]] = [
            [row.label, len(row.trials), *(Estimate.over_seeds(each[index], statistic) for each in columns.values())]
            for index, row in enumerate(rows)
        ]
        return cls(name, title, ["Method", "Seeds", *columns], cells)

    def text(self) -> list[list[str]]:
        """The header and the rows."""
        return [self.header, *([_shown(cell) for cell in row] for row in self.rows)]

    def csv(self) -> str:
        """With every digit, and an interval's ends in columns of their own."""
        wide = [isinstance(cell, Estimate) for cell in self.rows[0]] if self.rows else [False] * len(self.header)
        ends = {True: ("", " low", " high"), False: ("",)}
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(
            _inert(name + end) for name, split in zip(self.header, wide, strict=True) for end in ends[split]
        )
        writer.writerows([part for cell in row for part in _csv_parts(cell)] for row in self.rows)
        return text.getvalue()

    def markdown(self) -> str:
        header, *rows = (list(map(in_markdown, row)) for row in self.text())
        return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])

    def latex(self) -> str:
        """Needs the booktabs package."""
        header, *rows = (" & ".join(_latex(cell) for cell in row) + r" \\" for row in self.text())
        opening = rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}"
        return "\n".join([opening, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])


def _rounded(value: float) -> str:
    return f"{round(value, 2) + 0:.2f}"  # Adding zero turns -0.00 into 0.00.


def _shown(cell: Cell) -> str:
    return " ".join(str(Estimate(cell, math.nan, math.nan) if isinstance(cell, float) else cell).split())


def _latex(text: str) -> str:
    return re.sub(r"(?<![\w=])-(?=\d)", "$-$", "".join(_LATEX.get(character, character) for character in text))


def _csv_parts(cell: Cell) -> list[str | float]:
    if isinstance(cell, Estimate):
        return [*_csv_parts(cell.value), *("" if math.isnan(end) else end for end in (cell.low, cell.high))]
    return [_inert(cell) if isinstance(cell, str) else "undefined" if math.isnan(cell) else cell]


def _inert(text: str) -> str:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{text}" if text.lstrip()[:1] in ("=", "+", "-", "@") else text
