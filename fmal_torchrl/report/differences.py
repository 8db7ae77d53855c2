"""Two methods, seed by seed. The runs of a seed share their first weights and their evaluation's levels."""

from collections.abc import Mapping, Sequence

import numpy as np

from fmal_torchrl.methods.names import short_name
from fmal_torchrl.report.selection import TOLD, Row
from fmal_torchrl.report.tables import Cell, Estimate, Table
from fmal_torchrl.results.metrics import paired_interval

type Pair = tuple[int, int]


def find_pairs(rows: Sequence[Row], asked: Sequence[Sequence[str]]) -> list[Pair]:
    """The indices of the rows with those labels. By default, the first row against each other."""

    def index(label: str) -> int:
        for spelling in (label, short_name(label)):
            typed = spelling.strip().lower()
            if found := [at for at, row in enumerate(rows) if row.label.lower() in (typed, typed + TOLD)]:
                return found[0]
        raise ValueError(f"--compare takes rows of the report, not {label!r}: {'; '.join(row.label for row in rows)}.")

    return [(index(first), index(second)) for first, second in asked] or [(0, at) for at in range(1, len(rows))]


def paired(first: Mapping[int, float], second: Mapping[int, float]) -> tuple[Estimate, dict[int, float]]:
    """The mean difference with Student's 95% interval, and the difference on each seed that both have."""
    gaps = {seed: first[seed] - second[seed] for seed in sorted(first.keys() & second.keys())}
    values = np.array([*gaps.values()] or [np.nan])
    return Estimate(float(values.mean()), *paired_interval(values)), gaps


def differences_table(
    name: str, title: str, rows: Sequence[Row], pairs: Sequence[Pair], columns: Mapping[str, Sequence[Sequence[float]]]
) -> Table:
    """``columns[title][row]`` has a value per seed. What is undefined is left out."""
    cells: list[list[Cell]] = []
    for pair in pairs:
        for measure, values in columns.items():
            first, second = (dict(zip((each.seed for each in rows[at].trials), values[at], strict=True)) for at in pair)
            mean, gaps = paired(first, second)
            if not np.isnan(mean.value):
                ahead = f"{sum(gap > 0 for gap in gaps.values())} of {len(gaps)}"
                listed = ", ".join(f"{seed}: {gap:+.2f}" for seed, gap in gaps.items())
                cells.append([" \u2212 ".join(rows[at].label for at in pair), measure, mean, ahead, listed])
    return Table(name, title, ["Difference", "In", "Mean", "Seeds above zero", "Each seed"], cells)
