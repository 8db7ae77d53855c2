"""The runs of the study on ``preset=bench``."""

from collections.abc import Iterator
from pathlib import Path

from study_runs import TUNING_SEED, Run, Tuning, first_task, sharing

from fmal_torchrl.methods.names import FINISHING

SEEDS = range(3)
ONE_SEED = 1  # Of the parts after main.
BENCH = "preset=bench"
TUNED_ON = f"{BENCH} tasks=[starpilot,fruitbot]"  # A trial then trains one game, and not three.
BUDGETS = ("250kB", "1MB", "16MB")  # Beside the preset's 8 MB.
EXPERTS = "experts memory.budget=1MB"  # 250 kB a task.
# Each method, the coefficient to tune, and its first two trials.
TRIALS = {
    "lm": ("adapt.lr", (1e-3, 1e-2)),
    "fmal": ("fam.alpha", (3e-3, 3e-2)),
    "fm_lm": ("fm.alpha", (1e-2, 1e-1)),
    "distill": ("distill.alpha", (0.1, 0.5)),
    "der": ("der.alpha", (0.02, 0.2)),
    "clear": ("clear.policy_cloning", (0.1, 1)),
    "gem": ("gem.margin", (0.5, 2)),
    "agem": ("agem.batch_size", (48, 96)),
}
ADAPTING = ("fmal", "fm_lm")
_ATARI = [f"{{game:envpool:{game}-v5,full_action_space:true}}" for game in ("SpaceInvaders", "Krull")]
EIGHT = f"{BENCH} tasks=[starpilot,fruitbot,coinrun,jumper,bigfish,ninja,miner,climber]"
# The leaders' further protocols: the options of each, and its tasks.
FURTHER = {
    "levels": ("preset=bench_levels", ["starpilot"] * 4),
    "impala": (f"{BENCH} network=impala", ["starpilot", "fruitbot"]),
    "atari": ("preset=atari cycles=1 steps_per_task=1e6 memory.budget=8MB memory.frame_bytes=2000", _ATARI),
}


def on_plain_training(fine_tuned: Run, part: str, method: str) -> Run:
    """Methods that train as PPO does share all of ``fine_tuned``'s training, and others its first task."""
    if method.split()[0] in FINISHING:
        return fine_tuned.then(part, method)
    assert fine_tuned.source
    return sharing(fine_tuned.source, part, fine_tuned.protocol, method)


def bench(part: str, method: str, seed: int) -> Run:
    home, protocol = ("tuning", TUNED_ON) if seed == TUNING_SEED else ("main", BENCH)
    return on_plain_training(first_task(BENCH, "starpilot", seed).then(home, "finetune", protocol), part, method)


def trial(method: str) -> Run:
    trained, _, rate = method.rpartition(" ")
    if rate.startswith("adapt.lr") and trained.split()[0] in ADAPTING:
        return trial(trained).then("tuning", method)
    return bench("tuning", method, TUNING_SEED)


def tuning_so_far(results: Path) -> Tuning:
    """Each method has three or four trials."""
    return Tuning(TRIALS, trial, "unseen").widened(results).widened(results)


def finalists(method: str, results: Path) -> list[str]:
    """A method's best trial, and that with another rate of adaptation or the other setting of fresh_outputs."""
    trials = tuning_so_far(results)
    if method not in ("lm", *ADAPTING):
        return trials.under_both_settings(method, results)
    if not (best := trials.tuned(method, results)):
        return []
    return [best, *(f"{best} adapt.lr={rate}" for rate in (0.0001, 0.01) if method in ADAPTING)]


def baselines(results: Path) -> list[str]:
    """The methods whose tuning has ended, each with the options that won."""
    trials, rivals = tuning_so_far(results), filter(None, (finalists(method, results) for method in TRIALS))
    return [best for each in rivals if (best := trials.winner(each, results))]


def leaders(results: Path) -> list[str]:
    """Our merge, FMAL, and the best baseline on the tuning seed."""
    tuned = baselines(results)
    best = tuning_so_far(results).winner(tuned, results) if len(tuned) == len(TRIALS) else None
    return ["fmal_plus", *(method for method in tuned if method == best or method.split()[0] == "fmal")]


def tuning(results: Path) -> Iterator[Run]:
    yield from map(trial, ("finetune", "specialists"))
    for method in (trials := tuning_so_far(results)).trials:
        yield from map(trial, dict.fromkeys([*trials.variants(method), *finalists(method, results)]))


def main(results: Path) -> Iterator[Run]:
    methods = ("finetune", "specialists", "fmal_plus", EXPERTS, *baselines(results))
    return (bench("main", method, seed) for seed in SEEDS for method in methods)


def budgets(results: Path) -> Iterator[Run]:
    yield bench("budgets", "experts", ONE_SEED)
    for method in leaders(results):
        yield from (bench("budgets", f"{method} memory.budget={budget}", ONE_SEED) for budget in BUDGETS)


def eight(results: Path) -> Iterator[Run]:
    """Runs of main go on for four more games."""
    methods = ("finetune", "specialists", *leaders(results))
    yield from (runs := [bench("main", method, ONE_SEED).then("eight", method, EIGHT) for method in methods])
    yield runs[0].then("eight", "experts memory.budget=2MB")


def further(part: str, results: Path) -> Iterator[Run]:
    options, tasks = FURTHER[part]
    first = first_task(options, tasks[0], ONE_SEED)
    fine_tuned = first.then(part, "finetune", f"{options} tasks=[{','.join(tasks)}]")
    for method in ("finetune", "specialists", f"experts memory.budget={250 * len(tasks)}kB", *leaders(results)):
        yield on_plain_training(fine_tuned, part, method)


def plan(results: Path) -> dict[str, list[Run]]:
    """The runs of each part, as far as the stored trials decide them."""
    parts = {part.__name__: part(results) for part in (tuning, main, budgets, eight)}
    return {name: list(runs) for name, runs in (parts | {part: further(part, results) for part in FURTHER}).items()}
