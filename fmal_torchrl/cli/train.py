"""``fmal-train``: one run of the recipe."""

import importlib.metadata
import json
import platform
import secrets
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

import torch

from fmal_torchrl.cli.help import help_text
from fmal_torchrl.cli.overrides import load_config
from fmal_torchrl.config import RunConfig, flatten
from fmal_torchrl.envs.engines import ENGINES
from fmal_torchrl.models.policy_file import save_policy
from fmal_torchrl.tracking.mlflow_run import MlflowRun, TrackingError
from fmal_torchrl.tracking.terminal import Progress, returns_table
from fmal_torchrl.training.hardware import keep_freed_memory
from fmal_torchrl.training.sequence import Experiment


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if {"-h", "--help"} & set(arguments):
        print(help_text())
        return
    try:
        config = load_config(arguments)
        if config.threads:
            torch.set_num_threads(config.threads)
        keep_freed_memory()
        experiment = Experiment(config)
        with _claiming_folder(config) as out:
            tracker = MlflowRun(config.experiment, _run_name(config))
    except (ValueError, ImportError, OSError, TrackingError) as error:
        sys.exit(f"fmal-train: {error}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _run(experiment, out, tracker)
    except KeyboardInterrupt:
        print("fmal-train: stopped before the end. The MLflow run is marked as killed.", file=sys.stderr)
        sys.exit(130)
    except FloatingPointError as error:
        sys.exit(f"fmal-train: {error}")
    print(f"\n{returns_table(experiment.results)}\n\nResults are in {out}\nTo see the run: {tracker.how_to_open()}")


def _run(experiment: Experiment, out: Path, tracker: MlflowRun) -> None:
    config, results = experiment.config, experiment.results
    with tracker:
        # Imported here because matplotlib is slow to load, and --help and mistakes should answer quickly.
        from fmal_torchrl.analysis.forgetting_plot import save_forgetting_plot

        setup = _describe_setup(experiment)
        tracker.log_params(flatten(config) | {f"setup.{name}": value for name, value in setup.items()})
        with closing(Progress(results.steps_per_task * len(results.sequence))) as progress:
            policy = experiment.run([progress, tracker])
        save_policy(policy, config.network, out / "policy.safetensors")
        if experiment.method.memory is not None:
            experiment.method.memory.save(out / "memory.safetensors")
        results.save(out / "results.json", config=asdict(config), setup=setup, mlflow_run_id=tracker.run_id)
        save_forgetting_plot(results, f"{config.method}, seed {config.seed}", out / "forgetting.png")
        tracker.log_metrics(experiment.step, {"memory_bytes": results.memory_bytes})
        for name in ("config.json", "results.json", "forgetting.png", "policy.safetensors"):
            tracker.log_file(out / name)


@contextmanager
def _claiming_folder(config: RunConfig) -> Iterator[Path]:
    """Makes ``out`` this run's own by creating ``config.json``, and gives it up again if the block fails."""
    config.out = config.out or f"runs/{datetime.now():%Y%m%d-%H%M%S}-{_run_name(config)}-{secrets.token_hex(2)}"
    out = Path(config.out).expanduser()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ValueError(f"out={out} already exists, and a run never overwrites. Name a new or empty folder.")
    out.mkdir(parents=True, exist_ok=True)
    with (out / "config.json").open("x", encoding="utf-8") as file:  # Of two racing runs, one fails here.
        json.dump(asdict(config), file, indent=1)
    try:
        yield out
    except BaseException:
        (out / "config.json").unlink()
        raise


def _run_name(config: RunConfig) -> str:
    return f"{config.preset}-{config.method}-seed{config.seed}"


def _describe_setup(experiment: Experiment) -> dict[str, str]:
    device = experiment.hardware.device
    setup = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),  # Unlike the package's metadata, this names the CUDA build.
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "precision": str(experiment.hardware.precision).removeprefix("torch."),
        "threads": str(torch.get_num_threads()),
        "engine": experiment.engine,
    }
    for package in (
        "fmal-torchrl",
        "torchrl",
        "tensordict",
        "numpy",
        "mlflow",
        ENGINES[experiment.engine][1],
    ):
        setup[package] = importlib.metadata.version(package)
    return setup
