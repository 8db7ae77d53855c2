"""One run, from wherever it stands to its end."""

import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from fmal_torchrl.config.code import TypedCode, addresses
from fmal_torchrl.config.schema import RunConfig
from fmal_torchrl.config.sequence import plan_sequence
from fmal_torchrl.core.options import flatten, is_among
from fmal_torchrl.methods.names import can_record_anew, short_name
from fmal_torchrl.models.policy_file import boundary_file
from fmal_torchrl.results.results import Results, Setup
from fmal_torchrl.runs.extension import extend, obstacles_to_continuing, require_same_spaces
from fmal_torchrl.runs.folder import check_folder, is_complete, locked, store_config
from fmal_torchrl.runs.setups import describe_setup, record_setup, setup_params, stored_setups
from fmal_torchrl.runs.unused_options import OF_DELIVERY, has_kept_nothing
from fmal_torchrl.tracking.journal import keep_updates
from fmal_torchrl.tracking.mlflow_run import MlflowRun, open_store, supersede
from fmal_torchrl.tracking.store import TrackingError
from fmal_torchrl.tracking.terminal import Progress, returns_table
from fmal_torchrl.training.callbacks import Callbacks
from fmal_torchrl.training.checkpoints import Checkpoints
from fmal_torchrl.training.experiment import Experiment, assemble
from fmal_torchrl.training.hardware import require_ram
from fmal_torchrl.training.sequence import learn_sequence

_ARTIFACTS = ("config.json", "results.json", "policy.safetensors", "policies", "forgetting.png", "analysis")


def run_name(config: RunConfig) -> str:
    return config.name or f"s{config.seed} {short_name(config.method)} {config.preset}"


def run_description(config: RunConfig) -> str:
    tasks = ", ".join(dict.fromkeys(task.description for _, task in plan_sequence(config)))
    return (
        f"{config.method} with seed {config.seed} and preset {config.preset}, for {config.steps_per_task:,} steps on "
        f"each of: {tasks}. Its files are in {Path(config.out).expanduser().absolute()}."
    )


def carry_out(config: RunConfig, callbacks: Sequence[object] = ()) -> None:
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
    run = assemble(config, setups[-1] if setups else None)
    require_ram(config, run.games.spaces, bool(run.state.method.stores))
    if source:
        require_same_spaces(source, run)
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
            resumed = _resume(run, [change.split()[0] for change in changes])
            if changes:
                print(f"These had no effect on training, and change: {', '.join(changes)}.", file=sys.stderr)
            if any(not change.startswith(("engine", "precision")) for change in changes):
                keep_updates(out, out, run.state.step)
                supersede(store, out)
            store_config(out, config)
            if source and not resumed:
                extend(source, run)
                print(f"Continuing from {source} at step {run.state.step:,}.", file=sys.stderr)
            setups = record_setup(out, setups if run.state.step else [], describe_setup(run), run.state.step)
            print(run.hardware.announcement(run.games.engine), file=sys.stderr)
        with MlflowRun(store, out, run_name(config), run_description(config), config.parent_run) as tracker:
            tracker.log_params(flatten(config) | setup_params(setups))
            if not trained:
                _train(run, tracker, setups, callbacks)
            run.state.checkpoints.keep(1)  # The last is what a longer run starts from.
            metrics, failures = analyse_run(out, config, TypedCode(addresses(config), {}))
            log_results(out, metrics, tracker)
    for failure in failures:
        print(f"{failure}\nThe results are complete, and fmal-analyse tries the analyses again.", file=sys.stderr)
    print(f"\n{returns_table(Results.load(out))}\n\nResults are in {out}")
    print(f"To see the run: {store.how_to_open(tracker.run_id)}")


def _resume(run: Experiment, changed: Sequence[str]) -> bool:
    state, stored = run.state, run.state.checkpoints.load()
    if stored is not None and stored["step"] == 0 and changed:  # Edited code may score otherwise even untrained.
        state.checkpoints.keep(0)
    if stored is None or not state.checkpoints.exist:
        return False
    delivers_anew = any(is_among(key, OF_DELIVERY) for key in changed)
    records_anew = delivers_anew and can_record_anew(run.config.method)
    state.load_state_dict(stored, method=not records_anew and not has_kept_nothing(stored, run.config))
    if records_anew:
        state.forget_recordings(stored)
    elif delivers_anew:
        state.forget_deliveries()
    if delivers_anew:
        shutil.rmtree(boundary_file(state.out, 0).parent, ignore_errors=True)
        state.save(now=True)
    print(f"Resuming the run in {state.out} at step {state.step:,}.", file=sys.stderr)
    return True


def analyse_run(out: Path, config: RunConfig, code: TypedCode) -> tuple[dict[int, dict[str, float]], list[str]]:
    """Draw the figures of a run that has finished training. Returns metrics by step, and what failed."""
    print("analysing", file=sys.stderr)
    start = time.perf_counter()
    # Imported here because matplotlib is slow to load, and --help and mistakes should answer quickly.
    from fmal_torchrl.analysis.run_analysis import analyse

    metrics, failures = analyse(out, config, code)
    metrics[max(metrics)]["analysis_seconds"] = time.perf_counter() - start
    return metrics, failures


def log_results(out: Path, metrics: Mapping[int, Mapping[str, float]], tracker: MlflowRun) -> None:
    for step, values in metrics.items():
        tracker.log_metrics(step, values)
    tracker.log_files(out / name for name in _ARTIFACTS if (out / name).exists())


def _train(run: Experiment, tracker: MlflowRun, setups: list[Setup], callbacks: Sequence[object]) -> None:
    state, results = run.state, run.state.results
    with closing(Progress(state.step, results.steps_per_task * len(results.sequence))) as progress:
        state.callbacks = Callbacks([progress, tracker, *callbacks])
        learn_sequence(run)
    if state.method.stores_states:
        state.method.memory.save(state.out / "memory.safetensors")
    tracker.log_metrics(state.step, {"memory_bytes": results.memory_bytes})
    results.setup, results.setups, results.mlflow_run_id = describe_setup(run), setups, tracker.run_id
    results.save(state.out / "results.json")  # Last, since this file says that training has finished.
