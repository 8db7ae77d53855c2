"""Which run a folder belongs to, and who may write to it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock, Timeout

from fmal_torchrl.config.custom import stored_value
from fmal_torchrl.config.schema import METHOD_SECTIONS, ONE_OFF, RunConfig
from fmal_torchrl.config.sequence import plan_sequence
from fmal_torchrl.core.files import DamagedFileError, read_json, write_json
from fmal_torchrl.core.options import flatten, is_among
from fmal_torchrl.core.user_code import identity
from fmal_torchrl.methods.names import find_parts, is_built_in, without_folders
from fmal_torchrl.methods.own_options import deciding_settings
from fmal_torchrl.runs.unused_options import unused_so_far
from fmal_torchrl.tracking.mlflow_run import is_fully_logged
from fmal_torchrl.training.checkpoints import Checkpoints

FORMAT_VERSION = 5
# These say where and how a run is carried out, not what it is.
_SETUP = {"device", "compile", "threads", "checkpoint_minutes"}
FREE_TO_CHANGE = {"preset", "experiment", "analysis", *ONE_OFF, *_SETUP}
_OUR_OWN = (".lock", "config.json.partial", "mlflow.db", "mlruns")  # What may be written before config.json.
_PLANNING = {"tasks", "mode", "num_levels", "start_level", "shift_levels"}


def stored_config(out: Path) -> RunConfig:
    try:
        return RunConfig.stored(read_json(out / "config.json", FORMAT_VERSION))
    except TypeError as error:
        raise DamagedFileError(f"{out / 'config.json'} is not the config of a run of this release: {error}") from error


def differences(stored: RunConfig, given: RunConfig, free: Collection[str] = FREE_TO_CHANGE) -> list[str]:
    """The options, outside those and the sections in ``free``, that make these two different runs."""
    free = {*free, *["code"] * (given.edited_code == "accept")}
    if "tasks" in free or _played(stored) == _played(given):
        free |= {*_PLANNING, "cycles"}
    elif _played(replace(stored, cycles=1)) == _played(replace(given, cycles=1)):
        free |= _PLANNING
    old, new = (
        flatten(each) | {"method": without_folders(each.method), "network": identity(each.network)}
        for each in (stored, given)
    )
    old |= {f"custom.{name}": stored_value(stored.custom, name, value) for name, value in given.custom.items()}
    if is_built_in(given.method):  # A user's method may read options that it does not declare.
        read = deciding_settings(given, find_parts(given.method))
        free |= {key for key in new if is_among(key, METHOD_SECTIONS) and key not in read}
    return [
        f"the code of {key[5:]} (it was edited; edited_code=accept overlooks that)"
        if key.startswith("code.")
        else f"{key} ({old[key]} there, {value} here)"
        for key, value in new.items()
        if old.get(key, value) != value and not is_among(key, free)
    ]


def _played(config: RunConfig) -> list[object]:
    return [(task.description, task.score_range) for _, task in plan_sequence(config)]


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
