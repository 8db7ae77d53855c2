"""Which run a folder belongs to, and who may write to it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock, Timeout

from fmal_torchrl.config.file import PLACES
from fmal_torchrl.config.schema import METHOD_SECTIONS, RunConfig, flatten, from_dict
from fmal_torchrl.files import DamagedFileError, read_json, write_json
from fmal_torchrl.methods.combination import deciding_settings
from fmal_torchrl.methods.names import find_parts
from fmal_torchrl.runs.unused_options import unused_so_far
from fmal_torchrl.tracking.mlflow_run import is_fully_logged
from fmal_torchrl.training.checkpoints import Checkpoints
from fmal_torchrl.training.tasks import plan_sequence

FORMAT_VERSION = 1
# These say where and how a run is carried out, not what it is.
_SETUP = {"device", "compile", "threads", "checkpoint_minutes"}
FREE_TO_CHANGE = {"preset", "experiment", "analysis", *PLACES, *_SETUP}
_OUR_OWN = (".lock", "config.json.partial", "mlflow.db", "mlruns")  # What may be written before config.json.
_PLANNING = {"tasks", "mode", "num_levels", "start_level", "shift_levels"}


def stored_config(out: Path) -> RunConfig:
    try:
        return from_dict(RunConfig, read_json(out / "config.json", FORMAT_VERSION))
    except TypeError as error:
        raise DamagedFileError(f"{out / 'config.json'} is not the config of a run of this release: {error}") from error


def differences(stored: RunConfig, given: RunConfig, free: Collection[str] = FREE_TO_CHANGE) -> list[str]:
    """The options, outside those and the sections in ``free``, that make these two different runs."""
    free = {*free}
    if "tasks" in free or plan_sequence(stored) == plan_sequence(given):
        free |= {*_PLANNING, "cycles"}
    elif plan_sequence(replace(stored, cycles=1)) == plan_sequence(replace(given, cycles=1)):
        free |= _PLANNING
    old, new = flatten(stored), flatten(given)
    if ":" not in given.method:  # A user's method may read options that it does not declare.
        read = deciding_settings(given, find_parts(given.method).values())
        free |= {key for key in new if key.partition(".")[0] in METHOD_SECTIONS and key not in read}
    return [
        f"{key} ({old.get(key)} there, {new.get(key)} here)"
        for key in old | new
        if old.get(key) != new.get(key) and free.isdisjoint({key, key.partition(".")[0]})
    ]


def check_folder(out: Path, config: RunConfig) -> list[str]:
    """Refuse an ``out`` that is neither new, empty, nor this run's own. Returns the changes that it can still take."""
    if (out / "config.json").is_file():
        stored = stored_config(out)
        refused = changed = differences(stored, config)
        if changed and not (out / "results.json").exists():
            state = Checkpoints(out).load()
            refused = (
                differences(stored, config, FREE_TO_CHANGE | unused_so_far(state, stored, config)) if state else []
            )
        if refused:
            raise ValueError(
                f"out={out} holds a run with other options: {', '.join(refused)}. Leave those out to resume it, "
                "or name a new out."
            )
        return changed
    if out.exists() and (not out.is_dir() or any(not path.name.startswith(_OUR_OWN) for path in out.iterdir())):
        raise ValueError(f"out={out} holds something else, and a run never overwrites. Name a new or empty folder.")
    return []


def is_complete(out: Path) -> bool:
    return (out / "results.json").exists() and is_fully_logged(out)


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """The system releases this lock however its process ends."""
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / ".lock").acquire(timeout=0)
    except Timeout:
        raise ValueError(f"Another process is using {out}. Wait for it, stop it, or name a new out.") from None
    with lock:
        yield


def store_config(out: Path, config: RunConfig) -> None:
    write_json(out / "config.json", FORMAT_VERSION, asdict(config))
