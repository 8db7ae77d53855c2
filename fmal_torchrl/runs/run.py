"""One run, from wherever it stands to its end."""

import sys
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from fmal_torchrl.config.schema import MemoryConfig, RunConfig, flatten
from fmal_torchrl.methods.names import short_name
from fmal_torchrl.runs.extension import extend, obstacles_to_continuing
from fmal_torchrl.runs.folder import check_folder, is_complete, locked, store_config
from fmal_torchrl.runs.setups import describe_setup, record_setup, setup_params, stored_setups
from fmal_torchrl.runs.unused_options import has_kept_nothing
from fmal_torchrl.tracking.journal import drop_metrics_after
from fmal_torchrl.tracking.mlflow_run import MlflowRun, open_store, supersede
from fmal_torchrl.tracking.store import TrackingError
from fmal_torchrl.tracking.terminal import Progress, returns_table
from fmal_torchrl.training.checkpoints import Checkpoints
from fmal_torchrl.training.hardware import require_ram
from fmal_torchrl.training.results import Results, Setup
from fmal_torchrl.training.sequence import Experiment
from fmal_torchrl.training.tasks import plan_sequence

_ARTIFACTS = ("config.json", "results.json", "policy.safetensors", "policies", "forgetting.png", "analysis")


def run_name(config: RunConfig) -> str:
    return config.name or f"s{config.seed} {short_name(config.method)} {config.preset}"


def run_description(config: RunConfig) -> str:
    tasks = ", ".join(dict.fromkeys(task.description for _, task in plan_sequence(config)))
    return (
        f"{config.method} with seed {config.seed} and preset {config.preset}, for {config.steps_per_task:,} steps on "
        f"each of: {tasks}. Its files are in {Path(config.out).expanduser().absolute()}."
    )


def carry_out(config: RunConfig) -> None:
    """Start, resume or extend the run in ``config.out``. A finished run is left as it is."""
    out = Path(config.out).expanduser()
    check_folder(out, config)
    trained = (out / "results.json").exists()
    if is_complete(out):
        print(f"{returns_table(Results.load(out))}\n\nThe run in {out} has already finished.")
        return
    source = None
    if config.continue_from and not Checkpoints(out).exist and not trained:
        source = Path(config.continue_from).expanduser()
        if obstacles := obstacles_to_continuing(source, config):
            raise ValueError(f"Cannot continue from {source}: {'; '.join(obstacles)}.")
    setups = stored_setups(source or out, config.experiment)
    experiment = Experiment(config, setups[-1] if setups else None)
    require_ram(config if experiment.method.stores else replace(config, memory=MemoryConfig(budget=0)))
    try:
        store = open_store(out, config.experiment)
    except TrackingError as error:
        if not trained:
            raise
        print(f"The run in {out} has already finished, but its log is not complete.\n{error}")
        return
    with locked(out):
        changes = check_folder(out, config)
        if trained := (out / "results.json").exists():
            print(f"The run in {out} has finished training. Completing its analyses and its log.", file=sys.stderr)
        else:
            resumed = _resume(experiment)
            if changes:
                print(f"These had no effect yet, or are recorded, and change: {', '.join(changes)}.", file=sys.stderr)
            if any(not change.startswith(("engine", "precision")) for change in changes):
                drop_metrics_after(out, experiment.step if resumed else -1)
                supersede(store, out)
            store_config(out, config)
            if source and not resumed:
                extend(source, experiment)
                print(f"Continuing from {source} at step {experiment.step:,}.", file=sys.stderr)
            setups = record_setup(out, setups, describe_setup(experiment), experiment.step)
            print(experiment.hardware.announcement(experiment.engine), file=sys.stderr)
        with MlflowRun(store, out, run_name(config), run_description(config), config.parent_run) as tracker:
            tracker.log_params(flatten(config) | setup_params(setups))
            if not trained:
                _train(experiment, tracker, setups)
            experiment.checkpoints.keep(1)  # The last is what a longer run starts from.
            metrics, failures = analyse_run(out, config)
            log_results(out, metrics, tracker)
    for failure in failures:
        print(f"{failure}\nThe results are complete, and fmal-analyse tries the analyses again.", file=sys.stderr)
    print(f"\n{returns_table(Results.load(out))}\n\nResults are in {out}")
    print(f"To see the run: {store.how_to_open(tracker.run_id)}")


def _resume(experiment: Experiment) -> bool:
    if (state := experiment.checkpoints.load()) is None:
        return False
    if has_kept_nothing(state, experiment.config):  # Its options may have changed.
        state["method"] = experiment.method.state_dict()
    experiment.load_state_dict(state)
    print(f"Resuming the run in {experiment.out} at step {experiment.step:,}.", file=sys.stderr)
    return True


def analyse_run(out: Path, config: RunConfig) -> tuple[dict[int, dict[str, float]], list[str]]:
    """Draw the figures of a run that has finished training. Returns metrics by step, and what failed."""
    print("analysing", file=sys.stderr)
    start = time.perf_counter()
    # Imported here because matplotlib is slow to load, and --help and mistakes should answer quickly.
    from fmal_torchrl.analysis.run_analysis import analyse

    metrics, failures = analyse(out, config)
    metrics[max(metrics)]["analysis_seconds"] = time.perf_counter() - start
    return metrics, failures


def log_results(out: Path, metrics: Mapping[int, Mapping[str, float]], tracker: MlflowRun) -> None:
    for step, values in metrics.items():
        tracker.log_metrics(step, values)
    tracker.log_files(out / name for name in _ARTIFACTS if (out / name).exists())


def _train(experiment: Experiment, tracker: MlflowRun, setups: list[Setup]) -> None:
    total = experiment.results.steps_per_task * len(experiment.results.sequence)
    with closing(Progress(experiment.step, total)) as progress:
        experiment.run([progress, tracker])
    if experiment.method.stores_states:
        experiment.method.memory.save(experiment.out / "memory.safetensors")
    results = experiment.results
    tracker.log_metrics(experiment.step, {"memory_bytes": results.memory_bytes})
    results.setup, results.setups, results.mlflow_run_id = describe_setup(experiment), setups, tracker.run_id
    results.save(experiment.out / "results.json")  # Last, since this file says that training has finished.
