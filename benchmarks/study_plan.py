"""The runs of the study in docs/results.md, and the training that they share."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fmal_torchrl.methods.names import find_parts
from fmal_torchrl.results.metrics import specialist_scores
from fmal_torchrl.results.results import Results

TUNING_SEED, SEEDS, FEW_SEEDS = 100, range(5), range(3)
TUNING = "preset=small tasks=[starpilot,dodgeball,bigfish]"
BUDGETS = ("62.5kB", "1MB")  # On either side of the preset's 250 kB.
# For the methods that keep weights, whatever the budget. The tables show what each used.
ROOMY = "memory.budget=14MB"
KEPT_OUTPUTS = "fresh_outputs=false"
# Features take 32 times the bytes of a map. With these, feature matching has as many states as FMAL.
FM_WITH_EQUAL_STATES = "fm_lm memory.budget=2030kB"
# Each method, the coefficient to tune, and its three trials.
TRIALS = {
    "lm": ("adapt.lr", (1e-4, 1e-3, 1e-2)),
    "fmal_plus": ("consolidate.teacher_share", (0.2, 0.35, 0.5)),
    "distill": ("distill.alpha", (0.005, 0.02, 0.1)),
    "fmal adapt.lr=0.001": ("fam.alpha", (3e-4, 3e-3, 3e-2)),
    "fm_lm adapt.lr=0.001": ("fm.alpha", (1e-4, 1e-3, 1e-2)),
    f"ewc {ROOMY}": ("ewc.alpha", (10, 100, 1000)),
    "clear": ("clear.policy_cloning", (0.01, 0.1, 1)),
    f"l2 {ROOMY} {KEPT_OUTPUTS}": ("l2.alpha", (0.0001, 0.001, 0.01)),
    f"mas {ROOMY} {KEPT_OUTPUTS}": ("mas.alpha", (0.001, 0.01, 0.1)),
    f"online_ewc {ROOMY} {KEPT_OUTPUTS}": ("ewc.alpha", (30, 100, 300)),
    f"lwf {ROOMY} {KEPT_OUTPUTS}": ("lwf.alpha", (0.003, 0.03, 0.3)),
    f"der {KEPT_OUTPUTS}": ("der.alpha", (0.002, 0.02, 0.2)),
    f"si {ROOMY} {KEPT_OUTPUTS}": ("si.alpha", (0.1, 0.3, 1)),
    f"pnc {ROOMY}": ("ewc.alpha", (10, 100, 1000)),
    f"gem {KEPT_OUTPUTS}": ("gem.margin", (0.1, 0.5, 2)),
    f"agem {KEPT_OUTPUTS}": ("agem.batch_size", (16, 48, 128)),
    f"packnet {ROOMY} {KEPT_OUTPUTS}": ("packnet.retrain_share", (0.1, 0.2, 0.4)),
    f"progressive {ROOMY}": ("progressive.scale", (0.01, 0.1, 1)),
}

ADAPTING, IN_MAIN = ("lm", "fmal_plus", "fmal", "fm_lm"), ("distill", f"ewc {ROOMY}", "clear")
NOT_ADAPTING = [method for method in TRIALS if method.split()[0] not in ADAPTING]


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


def first_task(protocol: str, game: str, seed: int) -> Run:
    return Run("", f"{protocol} tasks=[{game}]", seed, "finetune")


def sharing_first_task(part: str, protocol: str, game: str, seed: int, method: str) -> Run:
    is_plain = all(kind.plain_first_task for kind in find_parts(method.split()[0]).values())
    return Run(part, protocol, seed, method, first_task("preset=small", game, seed) if is_plain else None)


def small(part: str, method: str, seed: int) -> Run:
    return sharing_first_task(part, "preset=small", "bigfish", seed, method)


def trial(method: str) -> Run:
    return sharing_first_task("tuning", TUNING, "starpilot", TUNING_SEED, method)


def tuning() -> Iterator[Run]:
    yield trial("specialists")
    yield (fine_tuned := trial("lm adapt.lr=0.0001"))
    for method, (option, values) in TRIALS.items():
        for words in (f"{method} {option}={value:g}" for value in values):
            if words != fine_tuned.method:
                yield fine_tuned.then("tuning", words) if method in ("lm", "fmal_plus") else trial(words)
    yield trial("fmal adapt.lr=0.001 fam.alpha=0.003").then("tuning", "fmal adapt.lr=0.01")


def winner(trials: Iterable[str], results: Path) -> str | None:
    """The trial with the best specialist score, once all have run."""
    paths = {method: trial(method).stored(results) for method in ("specialists", *trials)}
    if not all(path.exists() for path in paths.values()):
        return None
    evaluations = {method: Results.load(path).evaluations for method, path in paths.items()}
    ends = {method: np.array([each[-1].train, each[0].train]) for method, each in evaluations.items()}
    gain = np.subtract(*ends.pop("specialists"))
    return max(ends, key=lambda method: specialist_scores(*ends[method], gain, 0 * gain).mean())


def tuned(method: str, results: Path) -> str | None:
    option, values = TRIALS[method]
    return winner((f"{method} {option}={value:g}" for value in values), results)


def under_both_settings(method: str, results: Path) -> list[str]:
    """Its best trial, and then the same with the other setting of fresh_outputs, where that applies."""
    if not (best := tuned(method, results)) or any(kind.starts_fresh for kind in find_parts(best.split()[0]).values()):
        return [best] if best else []
    *words, value = best.split()
    return [
        best,
        best.replace(f" {KEPT_OUTPUTS}", "") if KEPT_OUTPUTS in words else " ".join([*words, KEPT_OUTPUTS, value]),
    ]


def outputs(results: Path) -> Iterator[Run]:
    return (trial(other) for method in NOT_ADAPTING for other in under_both_settings(method, results)[1:])


def related(results: Path) -> Iterator[Run]:
    """Each method that does not adapt, under the better setting of those tried. Its tuned value is its default."""
    settings = filter(None, (under_both_settings(method, results) for method in NOT_ADAPTING))
    chosen = [(winner(both, results) or both[0]).rpartition(" ")[0] for both in settings]
    methods = [method for method in (*chosen, f"fm {KEPT_OUTPUTS}") if method not in IN_MAIN]
    return (small("main", method, seed) for seed in FEW_SEEDS for method in methods)


def main() -> Iterator[Run]:
    for seed in SEEDS:
        yield from (small("main", method, seed) for method in ("lm", "fmal", "specialists"))
        yield small("main", "lm", seed).then("main", "fmal_plus")
        yield from (small("main", method, seed) for method in ("fm_lm", "distill"))


def others() -> Iterator[Run]:
    for seed in SEEDS:
        methods = (f"fmal {KEPT_OUTPUTS}", f"lm {KEPT_OUTPUTS}", f"ewc {ROOMY}", "clear")
        yield from (small("main", method, seed) for method in methods)


def experts() -> Iterator[Run]:
    """It has no option to tune."""
    return (small("main", "experts", seed) for seed in FEW_SEEDS)


def ablations() -> Iterator[Run]:
    for seed in FEW_SEEDS:
        for method in (FM_WITH_EQUAL_STATES, "fam+fmal_plus"):
            yield small("ablations", method, seed)
        for option in ("consolidate.teacher_share=0", "memory.selection=even", "memory.frame_bytes=0"):
            yield small("main", "lm", seed).then("ablations", f"fmal_plus {option}")


def budgets() -> Iterator[Run]:
    for seed in FEW_SEEDS:
        for option in (f"memory.budget={budget}" for budget in BUDGETS):
            yield small("budgets", f"fmal {option}", seed)
            yield small("main", "lm", seed).then("budgets", f"lm {option}")


def confirmation(part: str, first: Run, protocol: str, lm: str, *more: str) -> Iterator[Run]:
    yield (fine_tuned := first.then(part, lm, protocol))
    yield from (first.then(part, method, protocol) for method in ("fmal", *more))
    yield fine_tuned.then(part, "fmal_plus")


def levels() -> Iterator[Run]:
    protocol = "preset=small_levels"
    return confirmation("levels", first_task(protocol, "starpilot", 0), protocol, "lm", "specialists")


def impala() -> Iterator[Run]:
    protocol = "preset=paper steps_per_task=1e6"
    return confirmation(
        "impala", first_task(protocol, "starpilot", 0), f"{protocol} tasks=[starpilot,fruitbot]", "lm adapt.lr=0.001"
    )


def plan(results: Path) -> dict[str, list[Run]]:
    """The runs of each part, as far as the stored trials decide them."""
    parts = {"tuning": tuning(), "outputs": outputs(results), "related": related(results)}
    parts |= {part.__name__: part() for part in (main, others, experts, ablations, budgets, levels, impala)}
    return {name: list(runs) for name, runs in parts.items()}
