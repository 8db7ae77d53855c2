"""One run, from wherever it stands to its end."""

import sys
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from fmal_torchrl.config import RunConfig, flatten
from fmal_torchrl.methods.names import short_name
from fmal_torchrl.runs.extension import extend, find_source
from fmal_torchrl.runs.folder import check_folder, claimed, is_complete
from fmal_torchrl.runs.setups import describe_setup, record_setup, setup_params, stored_setups
from fmal_torchrl.tracking.mlflow_run import MlflowRun, open_store
from fmal_torchrl.tracking.store import TrackingError
from fmal_torchrl.tracking.terminal import Progress, returns_table
from fmal_torchrl.training.checkpoints import Checkpoints
from fmal_torchrl.training.hardware import require_ram
from fmal_torchrl.training.results import Results, Setup
from fmal_torchrl.training.sequence import Experiment

_ARTIFACTS = ("config.json", "results.json", "policy.safetensors", "policies", "forgetting.png", "analysis")


def run_name(config: RunConfig) -> str:
    return f"{config.preset}-{short_name(config.method)}-seed{config.seed}"


def carry_out(config: RunConfig) -> None:
    """Start, resume or extend the run in ``config.out``. A finished run is left as it is."""
    out = Path(config.out).expanduser()
    check_folder(out, config)
    trained = (out / "results.json").exists()
    if is_complete(out):
        print(f"{returns_table(Results.load(out))}\n\nThe run in {out} has already finished.")
        return
    source = find_source(config) if config.continue_from and not Checkpoints(out).exist and not trained else None
    setups = stored_setups(source or out, config.experiment)
    experiment = Experiment(config, setups[-1] if setups else None)
    if experiment.method.stores:
        require_ram(config.memory)
    try:
        store = open_store(out, config.experiment)
    except TrackingError as error:
        if not trained:
            raise
        print(f"The run in {out} has already finished, but its log is not complete.\n{error}")
        return
    with claimed(out, config):
        if trained := (out / "results.json").exists():
            print(f"The run in {out} has finished training. Completing its analyses and its log.", file=sys.stderr)
        elif (state := experiment.checkpoints.load()) is not None:
            experiment.load_state_dict(state)
            print(f"Resuming the run in {out} at step {experiment.step:,}.", file=sys.stderr)
            del state
        elif source:
            extend(source, experiment)
            print(f"Continuing from {source} at step {experiment.step:,}.", file=sys.stderr)
        if not trained:
            setups = record_setup(out, setups, describe_setup(experiment), experiment.step)
        with MlflowRun(store, out, run_name(config), config.parent_run) as tracker:
            tracker.log_params(flatten(config) | setup_params(setups))
            if not trained:
                _train(experiment, tracker, setups)
            experiment.checkpoints.keep(1)  # The last is what a longer run starts from.
            log_results(out, analyse_run(out, config), tracker)
    print(f"\n{returns_table(Results.load(out))}\n\nResults are in {out}")
    print(f"To see the run: {store.how_to_open(tracker.run_id)}")


def analyse_run(out: Path, config: RunConfig) -> dict[int, dict[str, float]]:
    """Draw the figures of a run that has finished training. Returns metrics by step."""
    print("analysing", file=sys.stderr)
    start = time.perf_counter()
    # Imported here because matplotlib is slow to load, and --help and mistakes should answer quickly.
    from fmal_torchrl.analysis.run_analysis import analyse

    metrics = analyse(out, config)
    metrics[max(metrics)]["analysis_seconds"] = time.perf_counter() - start
    return metrics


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
