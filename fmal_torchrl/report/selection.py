"""Which runs can be compared, and which of them make up each row of the report."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fmal_torchrl.config.schema import METHOD_SECTIONS, RunConfig
from fmal_torchrl.core.options import flatten, is_among
from fmal_torchrl.core.user_code import identity
from fmal_torchrl.envs.tasks import Task
from fmal_torchrl.methods.names import METHODS, is_built_in, short_name, without_folders
from fmal_torchrl.methods.own_options import BUILT_IN, own_defaults
from fmal_torchrl.methods.redefined import outdated
from fmal_torchrl.results.results import Evaluation, Results
from fmal_torchrl.tracking.store import Store

TOLD = " [told the task]"
_BY_METHOD = {key: BUILT_IN[key].default for name in METHODS for key in own_defaults(name)}


@dataclass
class Found:
    """Finished runs by name, and the reason for each run that is left out."""

    runs: dict[str, Results] = field(default_factory=dict)
    folders: list[Path] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)

    def read(self, name: str, path: Path) -> None:
        try:
            self.runs[name] = Results.load(path)
        except (ValueError, OSError) as error:
            self.left_out[name] = str(error)


@dataclass
class Trial:
    """One seed of one method: a run, or the training of a run that went on to adapt."""

    name: str
    results: Results
    method: str
    settings: dict[str, Any]
    memory_bytes: int
    final: Evaluation
    policies: list[Evaluation]  # What it would have ended with after each task. An older run that adapted has none.
    seconds: float

    @property
    def seed(self) -> int:
        return self.results.config["seed"]


@dataclass
class Row:
    label: str
    method: str
    trials: list[Trial]

    @property
    def runs(self) -> set[str]:
        return {trial.name for trial in self.trials}

    @property
    def adapted_as(self) -> list[str]:
        """The methods whose runs gave this row their network from before the last step."""
        return sorted({without_folders(trial.results.method) for trial in self.trials} - {self.method})


def find_in_folders(folders: Iterable[Path], found: Found) -> None:
    visited = set()
    for folder in folders:
        if not folder.is_dir():
            raise ValueError(f"{folder} is not a folder. For an MLflow experiment, use --experiment NAME.")
        for place, subfolders, files in folder.walk(follow_symlinks=True):
            subfolders.sort()
            if place.resolve() in visited or place.name == "mlruns":  # MLflow's artifacts are copies.
                subfolders.clear()
            elif "results.json" in files:
                found.read(str(place), place / "results.json")
                found.folders.append(place)
            elif "config.json" in files:
                found.left_out[str(place)] = "it has not finished"
            visited.add(place.resolve())


def find_in_mlflow(store: Store, found: Found) -> None:
    with store.explaining_errors():
        for run in sorted(store.runs(), key=lambda run: run.info.start_time):
            name = f"{run.info.run_name} ({run.info.run_id})"
            if "preset" not in run.data.params:  # A sweep's parent, or a report.
                continue
            if "results.json" not in [file.path for file in store.client.list_artifacts(run.info.run_id)]:
                found.left_out[name] = f"it has no results.json among its artifacts (status {run.info.status})"
                continue
            with tempfile.TemporaryDirectory() as folder:
                found.read(name, Path(store.client.download_artifacts(run.info.run_id, "results.json", folder)))


def protocol_of(results: Results) -> dict[str, Any]:
    """What must be equal for two runs' returns to be comparable."""
    config = RunConfig.stored(results.config)

    def with_code(text: str, address: str) -> str:
        return f"{text} with code {results.code[identity(address)]}" if identity(address) in results.code else text

    def described(task: Task) -> str:
        scale = f" from {task.score_range[0]:g} to {task.score_range[1]:g}" if task.score_range else ""
        return with_code(task.description, task.code) + scale * (not task.has_levels)

    return {
        "tasks": ", ".join(described(results.task(name)) for name in results.sequence),
        "steps_per_task": results.steps_per_task,
        "network": with_code(identity(config.network), config.network),
        "frames": "x".join(map(str, results.spaces.frame)),
        "actions": results.spaces.actions,
    } | {key: value for key, value in flatten(config).items() if is_among(key, ("eval", "episode_limit"))}


def make_rows(found: Found) -> list[Row]:
    """The runs of the commonest protocol, by method and settings. The others join ``found.left_out``."""
    protocols = {name: protocol_of(results) for name, results in found.runs.items()}
    groups = defaultdict(list)
    for name, protocol in protocols.items():
        groups[repr(protocol)].append(name)
    chosen = max(groups.values(), key=len)
    for name in sorted(protocols.keys() - set(chosen)):
        ours, theirs = protocols[chosen[0]], protocols[name]
        changes = (f"{key} is {theirs[key]}, not {ours[key]}" for key in ours if theirs[key] != ours[key])
        found.left_out[name] = f"its protocol differs: {'; '.join(changes)}"
    variants: dict[tuple[str, str], dict[int, Trial]] = defaultdict(dict)
    # A method's own run comes before the same training in a run that adapted.
    for adapted in (True, False):
        for name in chosen:
            if trial := _trial(name, found.runs[name], adapted):
                first = variants[trial.method, repr(trial.settings)].setdefault(trial.seed, trial)
                if first is not trial and adapted:
                    found.left_out[name] = f"it repeats the method, settings and seed of {first.name}"
    rows = [
        Row(_label(seeds, variants.values()), method, [seeds[seed] for seed in sorted(seeds)])
        for (method, _), seeds in variants.items()
    ]
    return sorted(rows, key=lambda row: ((*METHODS, row.method).index(row.method), row.label))


def _trial(name: str, results: Results, adapted: bool) -> Trial | None:
    seconds = sum(results.seconds.values())
    if adapted:
        described, final = vars(results), results.of_kind("final")[0]
        policies = results.deliveries or ([] if results.unadapted else results.of_kind("after_task"))
    elif results.unadapted is None:
        return None
    else:
        described, policies = results.unadapted, results.of_kind("after_task")
        final = policies[-1]
        skipped = ["adaptation"] if described["memory_bytes"] else ["adaptation", "recording"]
        seconds -= sum(results.seconds.get(phase, 0) for phase in skipped)
    settings = _complete(described["settings"], results, described["method"])
    method = without_folders(described["method"])
    return Trial(name, results, method, settings, described["memory_bytes"], final, policies, seconds)


def _complete(settings: dict[str, Any], results: Results, method: str) -> dict[str, Any]:
    """With PPO's options, and those that release 0.1 did not list, so that its runs share rows with newer ones."""
    listed = {*settings, "ppo", *(("memory.frame_bytes", "memory.selection") if "memory.budget" in settings else ())}
    listed |= set() if is_built_in(method) else {*METHOD_SECTIONS}  # A user's method may read any of these.
    settings = settings | {f"code.{name}": marks for name, marks in results.code.items() if f"code.{name}" in settings}
    options = flatten(RunConfig.stored(results.config))
    return {key: value for key, value in options.items() if is_among(key, listed)} | settings


def defaults_by_method(trial: Trial) -> dict[str, Any]:
    """The options whose default depends on the method, as they are under this trial's."""
    own = own_defaults(trial.results.method) if is_built_in(trial.results.method) else {}
    return _BY_METHOD | own


def _label(seeds: Mapping[int, Trial], variants: Iterable[Mapping[int, Trial]]) -> str:
    """The method, with each setting in which it differs from another row."""
    trial, *others = (next(iter(each.values())) for each in (seeds, *variants))
    namesakes = {other.method for other in others if short_name(other.method) == short_name(trial.method)}
    name = short_name(trial.method) if len(namesakes) == 1 else trial.method

    def differs(key: str, value: Any) -> bool:
        is_tuned = (key, value) in defaults_by_method(trial).items()
        rivals = [other for other in others if other.method == trial.method or not is_tuned]
        return any(
            other.settings.get(key, None if other.method == trial.method else value) != value for other in rivals
        )

    differing = [
        f"{key}={str(value).lower() if isinstance(value, bool) else value}"
        for key, value in trial.settings.items()
        if key in outdated(trial.settings) or (differs(key, value) and (key, value) != ("fresh_outputs", True))
    ]
    told = TOLD if trial.results.told_task and trial.method != "specialists" else ""
    return (f"{name} ({', '.join(differing)})" if differing else name) + told
