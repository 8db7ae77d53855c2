"""Which run a folder belongs to, and who may write to it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock, Timeout

from fmal_torchrl.config import METHOD_SECTIONS, RunConfig, flatten, from_dict
from fmal_torchrl.files import DamagedFileError, read_json, write_json
from fmal_torchrl.methods.combination import deciding_settings
from fmal_torchrl.methods.names import find_parts
from fmal_torchrl.tracking.mlflow_run import is_fully_logged
from fmal_torchrl.training.tasks import plan_sequence

FORMAT_VERSION = 1
# These say where and how a run is carried out, not what it is.
_SETUP = {"device", "compile", "threads", "checkpoint_minutes"}
FREE_TO_CHANGE = {"preset", "out", "continue_from", "parent_run", "analysis", *_SETUP}
_OUR_OWN = (".lock", "config.json.partial", "mlflow.db")  # What may be written before config.json.
_PLANNING = {"tasks", "mode", "num_levels", "start_level", "shift_levels", "cycles"}


def stored_config(out: Path) -> RunConfig:
    try:
        return from_dict(RunConfig, read_json(out / "config.json", FORMAT_VERSION))
    except TypeError as error:
        raise DamagedFileError(f"{out / 'config.json'} is not the config of a run of this release: {error}") from error


def differences(stored: RunConfig, given: RunConfig, free: Collection[str] = FREE_TO_CHANGE) -> list[str]:
    """The options, outside those and the sections in ``free``, that make these two different runs."""
    free = {*free, *(_PLANNING if plan_sequence(stored) == plan_sequence(given) or "tasks" in free else ())}
    old, new = flatten(stored), flatten(given)
    if ":" not in given.method:  # A user's method may read options that it does not declare.
        read = deciding_settings(given, find_parts(given.method).values())
        free |= {key for key in new if key.partition(".")[0] in METHOD_SECTIONS and key not in read}
    return [
        f"{key} ({old.get(key)} there, {new.get(key)} here)"
        for key in old | new
        if old.get(key) != new.get(key) and free.isdisjoint({key, key.partition(".")[0]})
    ]


def check_folder(out: Path, config: RunConfig) -> None:
    """Refuse an ``out`` that is neither new, empty, nor this run's own."""
    if (out / "config.json").is_file():
        free = {*FREE_TO_CHANGE, *(() if (out / "results.json").exists() else ("engine",))}
        if changed := differences(stored_config(out), config, free):
            raise ValueError(
                f"out={out} holds a run with other options: {', '.join(changed)}. Repeat its options to resume it, "
                "or name a new out."
            )
    elif out.exists() and (not out.is_dir() or any(not path.name.startswith(_OUR_OWN) for path in out.iterdir())):
        raise ValueError(f"out={out} holds something else, and a run never overwrites. Name a new or empty folder.")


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


@contextmanager
def claimed(out: Path, config: RunConfig) -> Iterator[None]:
    with locked(out):
        check_folder(out, config)
        if not (out / "config.json").exists():
            write_json(out / "config.json", FORMAT_VERSION, asdict(config))
        yield
