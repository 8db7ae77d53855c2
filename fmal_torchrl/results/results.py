"""What a run measured."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fmal_torchrl.core.files import DamagedFileError, read_json, write_json
from fmal_torchrl.core.spaces import Spaces
from fmal_torchrl.envs.procgen.engines import SPACES
from fmal_torchrl.envs.tasks import Task, stored_task
from fmal_torchrl.methods.redefined import labelled, marks

if TYPE_CHECKING:
    import pandas

FORMAT_VERSION = 5
LEVEL_NAMES = {"train": "training levels", "unseen": "unseen levels"}
type Setup = dict[str, Any]


@dataclass
class Evaluation:
    """Mean returns, their standard errors and numbers of episodes, one per task, on training and unseen levels.

    None stands for what has not been measured, and for the unseen levels of a task without levels.
    """

    step: int
    kind: str  # "untrained", "periodic" or "after_task" of the learner; "delivered" or "final"
    episodes: int  # The most that any task has.
    train: list[Any]
    train_error: list[Any]
    unseen: list[Any]
    unseen_error: list[Any]
    train_episodes: list[Any] = field(default_factory=list)
    unseen_episodes: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.train_episodes:  # Up to format 3, all tasks had the same number.
            self.train_episodes, self.unseen_episodes = (
                [None if mean is None else self.episodes for mean in means] for means in (self.train, self.unseen)
            )

    @classmethod
    def blank(cls, step: int, kind: str, tasks: int) -> Evaluation:
        return cls(step, kind, 0, *([None] * tasks for _ in range(4)))

    def enter(self, index: int, levels: str, returns: Tensor) -> None:
        self.episodes = max(self.episodes, len(returns))
        getattr(self, f"{levels}_episodes")[index] = len(returns)
        getattr(self, levels)[index] = returns.mean().item()
        getattr(self, f"{levels}_error")[index] = returns.std().item() / math.sqrt(len(returns))

    def take_over(self, other: Evaluation, index: int, levels: str) -> None:
        self.episodes = max(self.episodes, other.episodes)
        for key in (levels, f"{levels}_error", f"{levels}_episodes"):
            getattr(self, key)[index] = getattr(other, key)[index]


@dataclass
class Results:
    """The content of ``results.json``; docs/recipe.md explains each entry."""

    tasks: list[str]
    sequence: list[str]
    definitions: list[Task]
    steps_per_task: int
    evaluations: list[Evaluation] = field(default_factory=list)
    steps_per_second: float = 0.0
    seconds: dict[str, float] = field(default_factory=dict)
    method: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    memory_bytes: int = 0
    unadapted: dict[str, Any] | None = None
    config: dict[str, Any] = field(default_factory=dict)
    setup: Setup = field(default_factory=dict)
    mlflow_run_id: str = ""
    setups: list[Setup] = field(default_factory=list)
    deliveries: list[Evaluation] = field(default_factory=list)
    spaces: Spaces = SPACES
    cut_episodes: dict[str, int] = field(default_factory=dict)
    over_budget: int = 0
    told_task: bool = False
    out = Path()  # The folder that they were loaded from.

    def of_kind(self, kind: str) -> list[Evaluation]:
        return [each for each in (*self.evaluations, *self.deliveries) if each.kind == kind]

    def find(self, kind: str, step: int) -> Evaluation | None:
        return next((each for each in self.of_kind(kind) if each.step == step), None)

    def task(self, name: str) -> Task:
        return self.definitions[self.tasks.index(name)]

    @property
    def has_levels(self) -> bool:
        return any(task.has_levels for task in self.definitions)

    @property
    def scored_levels(self) -> str:
        """The set of levels that reports lead with: the one that got all episodes."""
        is_thinned = self.config.get("eval", {}).get("in_full") == "score"
        return "unseen" if is_thinned and all(task.has_levels for task in self.definitions) else "train"

    @property
    def code(self) -> dict[str, str]:
        """The fingerprint of each piece of the user's code; several, if it was edited along the way."""
        return {
            name: "+".join(dict.fromkeys([*(each.get(f"code.{name}", mark) for each in self.setups), mark]))
            for name, mark in self.config.get("code", {}).items()
        }

    def frame(self, *options: str) -> pandas.DataFrame:
        """A row for each mean return, with a further column for each of these options, such as ``"ppo.lr"``."""
        return frame_of([self], options)

    def save(self, path: Path) -> None:
        (untrained,), (final,) = self.of_kind("untrained"), self.of_kind("final")
        document = {"tasks": self.tasks}
        for suffix, levels in (("", "train"), ("_unseen", "unseen")):
            document[f"untrained{suffix}"] = getattr(untrained, levels)
            document[f"returns{suffix}"] = [getattr(row, levels) for row in self.of_kind("after_task")]
            document[f"delivered{suffix}"] = [getattr(row, levels) for row in self.deliveries]
            document[f"final{suffix}"] = getattr(final, levels)
        write_json(path, FORMAT_VERSION, document | asdict(self))

    @classmethod
    def load(cls, path: Path) -> Results:
        """From the file, or from a finished run's folder."""
        if path.is_dir() and not (path := path / "results.json").exists():
            raise ValueError(f"{path.parent} holds no finished run: it has no results.json.")
        try:
            results = cls.from_dict(read_json(path, FORMAT_VERSION))
        except (KeyError, TypeError) as error:
            raise DamagedFileError(f"{path} is damaged, or is not the results of fmal-train: {error!r}.") from error
        results.out = path.parent.resolve()
        return results

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> Results:
        since_format_2 = {"deliveries": [], "spaces": asdict(SPACES), "cut_episodes": {}, "over_budget": 0}
        document = {"setups": [{"from_step": 0} | document["setup"]], **since_format_2, **document}
        document.setdefault("told_task", document["method"] == "specialists")
        results = cls(**{spec.name: document[spec.name] for spec in fields(cls)})
        results.definitions = [stored_task(task) for task in document["definitions"]]
        results.evaluations = [Evaluation(**evaluation) for evaluation in document["evaluations"]]
        results.deliveries = [Evaluation(**evaluation) for evaluation in document["deliveries"]]
        results.spaces = Spaces(tuple(document["spaces"]["frame"]), document["spaces"]["actions"])
        for described in filter(None, (vars(results), results.unadapted)):
            unmarked = marks(described["method"], {}).items()
            described["settings"] = described["settings"] | {
                k: v for k, v in unmarked if k not in described["settings"]
            }
        return results


def episodes_in(evaluations: Iterable[Evaluation], *level_sets: str) -> str:
    """As ``128 episodes`` or ``32 to 128 episodes``."""
    counts = {count for each in evaluations for levels in level_sets for count in getattr(each, f"{levels}_episodes")}
    fewest, *others = sorted(filter(None, counts)) or [0]
    return f"{fewest} to {others[-1]} episodes" if others else f"{fewest} episodes"


def frame_of(runs: Sequence[Results], options: Sequence[str]) -> pandas.DataFrame:
    import pandas  # It is slow to load, and no command needs it.

    def rows(run: Results) -> Iterator[dict[str, Any]]:
        method = labelled(run.method, run.settings)
        about = {"run": str(run.out), "method": method, "told_task": run.told_task, "seed": run.config["seed"]}
        about |= {key: _option(run.config, key) for key in options}
        for each in sorted([*run.evaluations[:-1], *run.deliveries, run.evaluations[-1]], key=lambda each: each.step):
            when = {"kind": each.kind, "step": each.step, "tasks_trained": each.step // run.steps_per_task}
            for levels in LEVEL_NAMES:
                columns = (getattr(each, levels + suffix) for suffix in ("", "_error", "_episodes"))
                for task, mean, error, episodes in zip(run.tasks, *columns, strict=True):
                    measured = {"task": task, "levels": levels, "mean": mean, "error": error, "episodes": episodes}
                    yield from [about | when | measured] * (mean is not None)

    if unknown := [key for key in options if all(_option(run.config, key) is None for run in runs)]:
        raise ValueError(f"No run has the option {unknown[0]!r}. See fmal-train --help.")
    return pandas.DataFrame([row for run in runs for row in rows(run)])


def _option(config: Mapping[str, Any], key: str) -> Any:
    section, _, name = key.partition(".")
    return config.get(section, {}).get(name) if name else config.get(key)
