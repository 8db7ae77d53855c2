"""The runs of the study on ``preset=small``."""

from collections.abc import Iterator
from pathlib import Path

from study_runs import KEPT_OUTPUTS, TUNING_SEED, Run, Tuning, first_task, sharing

SEEDS, FEW_SEEDS = range(5), range(3)
REORDERED = "preset=small tasks=[starpilot,dodgeball,bigfish]"
BUDGETS = ("62.5kB", "1MB")  # On either side of the preset's 250 kB.
# For the methods that keep weights, whatever the budget. The tables show what each used.
ROOMY = "memory.budget=14MB"
# Features take 32 times the bytes of a map. With these, feature matching has as many states as FMAL.
FM_WITH_EQUAL_STATES = "fm_lm memory.budget=2030kB"
# Each method, the coefficient to tune, and its three trials.
TRIALS = {
    "lm": ("adapt.lr", (1e-4, 1e-3, 1e-2)),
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


def small(part: str, method: str, seed: int) -> Run:
    return sharing(first_task("preset=small", "bigfish", seed), part, "preset=small", method)


def trial(method: str) -> Run:
    return sharing(first_task("preset=small", "starpilot", TUNING_SEED), "tuning", REORDERED, method)


TUNING = Tuning(TRIALS, trial, "train")


def tuning() -> Iterator[Run]:
    yield trial("specialists")
    yield (fine_tuned := trial("lm adapt.lr=0.0001"))
    for method in TRIALS:
        for words in TUNING.variants(method):
            if words != fine_tuned.method:
                yield fine_tuned.then("tuning", words) if method == "lm" else trial(words)
    yield trial("fmal adapt.lr=0.001 fam.alpha=0.003").then("tuning", "fmal adapt.lr=0.01")


def outputs(results: Path) -> Iterator[Run]:
    return (trial(other) for method in NOT_ADAPTING for other in TUNING.under_both_settings(method, results)[1:])


def related(results: Path) -> Iterator[Run]:
    """Each method that does not adapt, under the better setting of those tried. Its tuned value is its default."""
    settings = filter(None, (TUNING.under_both_settings(method, results) for method in NOT_ADAPTING))
    chosen = [(TUNING.winner(both, results) or both[0]).rpartition(" ")[0] for both in settings]
    methods = [method for method in (*chosen, f"fm {KEPT_OUTPUTS}") if method not in IN_MAIN]
    return (small("main", method, seed) for seed in FEW_SEEDS for method in methods)


def main() -> Iterator[Run]:
    for seed in SEEDS:
        yield from (small("main", method, seed) for method in ("lm", "fmal", "specialists"))
        yield from (small("main", method, seed) for method in ("fm_lm", "distill"))


def others() -> Iterator[Run]:
    for seed in SEEDS:
        methods = (f"fmal {KEPT_OUTPUTS}", f"lm {KEPT_OUTPUTS}", f"ewc {ROOMY}", "clear")
        yield from (small("main", method, seed) for method in methods)


def ours() -> Iterator[Run]:
    """These were not tuned here."""
    for seed in FEW_SEEDS:
        yield (experts := small("main", "experts", seed))
        yield experts.then("main", "fmal_plus")


def ablations() -> Iterator[Run]:
    return (small("ablations", FM_WITH_EQUAL_STATES, seed) for seed in FEW_SEEDS)


def budgets() -> Iterator[Run]:
    for seed in FEW_SEEDS:
        for option in (f"memory.budget={budget}" for budget in BUDGETS):
            yield small("budgets", f"fmal {option}", seed)
            yield small("main", "lm", seed).then("budgets", f"lm {option}")


def confirmation(part: str, first: Run, protocol: str, *methods: str) -> Iterator[Run]:
    return (first.then(part, method, protocol) for method in methods)


def levels() -> Iterator[Run]:
    protocol = "preset=small_levels"
    return confirmation("levels", first_task(protocol, "starpilot", 0), protocol, "lm", "fmal", "specialists")


def impala() -> Iterator[Run]:
    protocol = "preset=paper steps_per_task=1e6"
    first = first_task(protocol, "starpilot", 0)
    return confirmation("impala", first, f"{protocol} tasks=[starpilot,fruitbot]", "lm adapt.lr=0.001", "fmal")


def plan(results: Path) -> dict[str, list[Run]]:
    """The runs of each part, as far as the stored trials decide them."""
    parts = {"tuning": tuning(), "outputs": outputs(results), "related": related(results)}
    parts |= {part.__name__: part() for part in (main, others, ours, ablations, budgets, levels, impala)}
    return {name: list(runs) for name, runs in parts.items()}
