"""The runs of the study in docs/results.md, and the training that they share."""

from collections.abc import Iterator
from dataclasses import dataclass

TUNING_SEED, SEEDS, BUDGET_SEEDS = 100, range(5), range(3)
TUNING = "preset=small tasks=[starpilot,dodgeball,bigfish]"
BUDGETS = ("62.5kB", "1MB")  # On either side of the preset's 250 kB.
BEST_BASELINE = "der"
# Alone, logit matching does best at a higher rate than it does after the FAM loss, which sets the default.
LM = "lm adapt.lr=0.01"
# EWC keeps 4.3 MB a task whatever the budget, so it gets more than the others.
EWC_BUDGET = "memory.budget=14MB"
# Features take 32 times the bytes of a map. With these, feature matching has as many states as FMAL.
FM_WITH_EQUAL_STATES = "fm_lm memory.budget=2030kB"
# Each method, the coefficient to tune, and its three trials.
TRIALS = {
    "lm": ("adapt.lr", (1e-4, 1e-3, 1e-2)),
    "fmal_plus": ("consolidate.teacher_share", (0.2, 0.35, 0.5)),
    "distill": ("distill.alpha", (0.005, 0.02, 0.1)),
    "fmal adapt.lr=0.001": ("fam.alpha", (3e-4, 3e-3, 3e-2)),
    "der": ("der.alpha", (0.005, 0.02, 0.1)),
    "fm_lm adapt.lr=0.001": ("fm.alpha", (1e-4, 1e-3, 1e-2)),
    f"ewc {EWC_BUDGET}": ("ewc.alpha", (10, 100, 1000)),
    "clear": ("clear.policy_cloning", (0.01, 0.1, 1)),
}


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

    def then(self, part: str, method: str, protocol: str = "") -> Run:
        """A run that starts where this one ended: it trains only the tasks that ``protocol`` adds."""
        return Run(part, protocol or self.protocol, self.seed, method, self)


def first_task(protocol: str, game: str, seed: int) -> Run:
    return Run("", f"{protocol} tasks=[{game}]", seed, "finetune")


def small(part: str, method: str, seed: int) -> Run:
    return first_task("preset=small", "bigfish", seed).then(part, method, "preset=small")


def tuning() -> Iterator[Run]:
    first = first_task("preset=small", "starpilot", TUNING_SEED)
    yield first.then("tuning", "specialists", TUNING)
    fine_tuned = first.then("tuning", "lm adapt.lr=0.0001", TUNING)
    yield fine_tuned
    for method, (option, values) in TRIALS.items():
        source = {"lm": fine_tuned, "fmal_plus": fine_tuned, "clear": None}.get(method, first)
        runs = [Run("tuning", TUNING, TUNING_SEED, f"{method} {option}={value:g}", source) for value in values]
        yield from (run for run in runs if run.method != fine_tuned.method)
    yield first.then("tuning", "fmal adapt.lr=0.001 fam.alpha=0.003", TUNING).then("tuning", f"fmal {LM.split()[1]}")


def main() -> Iterator[Run]:
    for seed in SEEDS:
        yield from (small("main", method, seed) for method in (LM, "fmal", "der", "specialists"))
        yield small("main", LM, seed).then("main", "fmal_plus")
        yield from (small("main", method, seed) for method in ("fm_lm", "distill"))


def others() -> Iterator[Run]:
    for seed in SEEDS:
        yield from (small("main", method, seed) for method in ("fmal fresh_outputs=false", f"{LM} fresh_outputs=false"))
        yield from (small("main", f"{method} {EWC_BUDGET}", seed) for method in ("ewc", "online_ewc"))
        yield Run("main", "preset=small", seed, "clear")


def ablations() -> Iterator[Run]:
    for seed in SEEDS:
        yield small("main", "der", seed).then("ablations", "der+fmal_plus consolidate.teacher_share=0")
    for seed in BUDGET_SEEDS:
        for method in (FM_WITH_EQUAL_STATES, "fam+fmal_plus"):
            yield small("ablations", method, seed)
        for option in ("consolidate.teacher_share=0", "memory.selection=even", "memory.frame_bytes=0"):
            yield small("main", LM, seed).then("ablations", f"fmal_plus {option}")


def budgets() -> Iterator[Run]:
    for seed in BUDGET_SEEDS:
        for option in (f"memory.budget={budget}" for budget in BUDGETS):
            yield from (small("budgets", f"{method} {option}", seed) for method in ("fmal", BEST_BASELINE))
            yield small("main", LM, seed).then("budgets", f"{LM} {option}")


def confirmation(part: str, first: Run, protocol: str, lm: str, *more: str) -> Iterator[Run]:
    yield (fine_tuned := first.then(part, lm, protocol))
    yield from (first.then(part, method, protocol) for method in ("fmal", BEST_BASELINE, *more))
    yield fine_tuned.then(part, "fmal_plus")


def levels() -> Iterator[Run]:
    protocol = "preset=small_levels"
    return confirmation("levels", first_task(protocol, "starpilot", 0), protocol, LM, "specialists")


def impala() -> Iterator[Run]:
    protocol = "preset=paper steps_per_task=1e6"
    return confirmation("impala", first_task(protocol, "starpilot", 0), f"{protocol} tasks=[starpilot,fruitbot]", "lm")


PARTS = {part.__name__: part for part in (tuning, main, others, ablations, budgets, levels, impala)}
