"""A run of a study, the training that it shares with others, and the choice among trials."""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fmal_torchrl.methods.names import find_parts
from fmal_torchrl.results.metrics import specialist_scores
from fmal_torchrl.results.results import Results

TUNING_SEED = 100
KEPT_OUTPUTS = "fresh_outputs=false"


@dataclass(frozen=True)
class Run:
    part: str  # Empty for a training that only others continue.
    protocol: str
    seed: int
    method: str  # With any options of its own.
    source: Run | None = None

    @property
    def name(self) -> str:
        return f"{self.method.replace(' ', '-')}-seed{self.seed}"

    def stored(self, results: Path) -> Path:
        return results / self.part / self.name / "results.json"

    def then(self, part: str, method: str, protocol: str = "") -> Run:
        """A run that starts where this one ended: it trains only the tasks that ``protocol`` adds."""
        return Run(part, protocol or self.protocol, self.seed, method, self)


def first_task(protocol: str, task: str, seed: int) -> Run:
    return Run("", f"{protocol} tasks=[{task}]", seed, "finetune")


def sharing(first: Run, part: str, protocol: str, method: str) -> Run:
    """A run that continues ``first`` if its method would have trained the same network."""
    is_plain = all(kind.plain_first_task for kind in find_parts(method.split()[0]).values())
    return Run(part, protocol, first.seed, method, first if is_plain else None)


@dataclass(frozen=True)
class Tuning:
    """``trials`` has each method with the option to tune and its values. ``trial`` makes a run on the tuning seed."""

    trials: Mapping[str, tuple[str, tuple[float, ...]]]
    trial: Callable[[str], Run]
    levels: str

    def variants(self, method: str) -> list[str]:
        option, values = self.trials[method]
        return [f"{method} {option}={value:g}" for value in values]

    def winner(self, variants: Iterable[str], results: Path) -> str | None:
        """The one with the best specialist score, once all have run."""
        paths = {method: self.trial(method).stored(results) for method in ("specialists", *variants)}
        if not all(path.exists() for path in paths.values()):
            return None
        evaluations = {method: Results.load(path).evaluations for method, path in paths.items()}
        ends = {name: np.array([getattr(e[at], self.levels) for at in (-1, 0)]) for name, e in evaluations.items()}
        gain = np.subtract(*ends.pop("specialists"))
        error = np.hypot(*(getattr(evaluations["specialists"][at], f"{self.levels}_error") for at in (-1, 0)))
        if np.isnan(specialist_scores(gain, 0 * gain, gain, error)).any():
            sys.exit(f"No trial can be scored: {paths['specialists']} has a task without a clear gain.")
        return max(ends, key=lambda method: specialist_scores(*ends[method], gain, error).mean())

    def tuned(self, method: str, results: Path) -> str | None:
        return self.winner(self.variants(method), results)

    def widened(self, results: Path) -> Tuning:
        """Where a method's best trial lies at an end of its range, one more lies beyond it, by the same factor."""
        trials = dict(self.trials)
        for method, (option, values) in self.trials.items():
            best, variants = self.tuned(method, results), self.variants(method)
            for end, neighbour in ((0, 1), (-1, -2)):
                if best == variants[end]:
                    trials[method] = option, tuple(sorted((*values, values[end] ** 2 / values[neighbour])))
        return replace(self, trials=trials)

    def under_both_settings(self, method: str, results: Path) -> list[str]:
        """Its best trial, and then the same with the other setting of fresh_outputs, where that applies."""
        best = self.tuned(method, results)
        if not best or any(kind.starts_fresh for kind in find_parts(best.split()[0]).values()):
            return [best] if best else []
        *words, value = best.split()
        other = [word for word in words if word != KEPT_OUTPUTS] if KEPT_OUTPUTS in words else [*words, KEPT_OUTPUTS]
        return [best, " ".join([*other, value])]
