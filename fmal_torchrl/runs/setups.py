"""The versions and hardware that each stretch of a run had."""

import importlib.metadata
import itertools
import platform
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from fmal_torchrl.core.files import read_json, write_json
from fmal_torchrl.core.version import VERSION
from fmal_torchrl.envs.procgen.engines import ENGINES
from fmal_torchrl.results.results import Results, Setup
from fmal_torchrl.tracking.mlflow_run import logged_params, open_store
from fmal_torchrl.training.checkpoints import Checkpoints
from fmal_torchrl.training.experiment import Experiment

FORMAT_VERSION = 1
_PACKAGES = ("torchrl", "tensordict", "numpy", "mlflow")


def describe_setup(experiment: Experiment) -> Setup:
    device, engine, tasks = experiment.hardware.device, experiment.games.engine, experiment.state.results.definitions
    others = {"envpool" if task.game.startswith("envpool:") else "gymnasium" for task in tasks if not task.has_levels}
    packages = (*_PACKAGES, *([ENGINES[engine].package] if engine else []), *sorted(others))
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),  # Unlike the package's metadata, this names the CUDA build.
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "precision": str(experiment.hardware.precision).removeprefix("torch."),
        "threads": str(torch.get_num_threads()),
        **({"engine": engine} if engine else {}),
        "fmal-torchrl": VERSION,
        **{package: importlib.metadata.version(package) for package in packages},
        **{f"code.{name}": mark for name, mark in experiment.config.code.items()},
    }


def stored_setups(out: Path, experiment: str) -> list[Setup]:
    """Those of the run in ``out`` so far, each with its ``from_step``."""
    if (out / "results.json").exists():
        return Results.load(out).setups
    if not Checkpoints(out).exist:
        return []
    if (out / "setups.json").exists():
        return read_json(out / "setups.json", FORMAT_VERSION)["setups"]
    # Up to release 0.4.0, only MLflow knew the setup of an unfinished run.
    params = logged_params(open_store(out, experiment), out)
    logged = {key.removeprefix("setup."): value for key, value in params.items() if key.startswith("setup.")}
    return [{"from_step": 0} | (logged or {"fmal-torchrl": "0.4.0 or earlier"})]


def record_setup(out: Path, earlier: Sequence[Setup], setup: Setup, step: int) -> list[Setup]:
    """Add ``setup`` to the run's record, and say so, unless the run already has it."""
    setups = list(earlier)
    if not setups or _changes(setups[-1], setup):
        setups.append({"from_step": step} | setup)
    if earlier and (changes := _changes(earlier[-1], setup)):
        listed = ", ".join(f"{key} {earlier[-1].get(key, 'unrecorded')} -> {value}" for key, value in changes.items())
        print(f"The run goes on under another setup, and records both: {listed}.", file=sys.stderr)
        if "engine" in setup and changes.keys() & {"engine", "envpool"}:
            print(
                "Sprites may now be drawn a pixel away. engine=openai has the published frames, as did EnvPool 1.2.5.",
                file=sys.stderr,
            )
    write_json(out / "setups.json", FORMAT_VERSION, {"setups": setups})
    return setups


def setup_params(setups: Sequence[Setup]) -> dict[str, object]:
    """The first setup as ``setup.*``, and what each later one changed as ``setup.2.*`` and so on."""
    params = {f"setup.{key}": value for key, value in setups[0].items() if key != "from_step"}
    for number, (before, after) in enumerate(itertools.pairwise(setups), 2):
        params |= {f"setup.{number}.{key}": value for key, value in _changes(before, after).items()}
    return params


def _changes(before: Setup, after: Setup) -> Setup:
    return {key: value for key, value in after.items() if before.get(key) != value}
