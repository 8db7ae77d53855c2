"""What a run measured."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from torch import Tensor

from fmal_torchrl.envs.games import Task
from fmal_torchrl.files import DamagedFileError, read_json, write_json

FORMAT_VERSION = 1
LEVEL_SETS = ("train", "unseen")
type Setup = dict[str, Any]


@dataclass
class Evaluation:
    """Mean returns and their standard errors, one per task, on training levels and on unseen ones.

    None stands for a task that has not been measured.
    """

    step: int
    kind: str  # "untrained", "periodic", "after_task" or "final"
    episodes: int
    train: list[Any]
    train_error: list[Any]
    unseen: list[Any]
    unseen_error: list[Any]

    @classmethod
    def blank(cls, step: int, kind: str, tasks: int) -> Evaluation:
        return cls(step, kind, 0, *([None] * tasks for _ in range(4)))

    def enter(self, index: int, levels: str, returns: Tensor) -> None:
        self.episodes = len(returns)
        getattr(self, levels)[index] = returns.mean().item()
        getattr(self, f"{levels}_error")[index] = returns.std().item() / math.sqrt(len(returns))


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

    def of_kind(self, kind: str) -> list[Evaluation]:
        return [evaluation for evaluation in self.evaluations if evaluation.kind == kind]

    def save(self, path: Path) -> None:
        (untrained,), (final,) = self.of_kind("untrained"), self.of_kind("final")
        document = {"tasks": self.tasks}
        for suffix, levels in (("", "train"), ("_unseen", "unseen")):
            document[f"untrained{suffix}"] = getattr(untrained, levels)
            document[f"returns{suffix}"] = [getattr(row, levels) for row in self.of_kind("after_task")]
            document[f"final{suffix}"] = getattr(final, levels)
        write_json(path, FORMAT_VERSION, document | asdict(self))

    @classmethod
    def load(cls, path: Path) -> Results:
        """From the file, or from a finished run's folder."""
        if path.is_dir() and not (path := path / "results.json").exists():
            raise ValueError(f"{path.parent} holds no finished run: it has no results.json.")
        try:
            return cls.from_dict(read_json(path, FORMAT_VERSION))
        except (KeyError, TypeError) as error:
            raise DamagedFileError(f"{path} is damaged, or is not the results of fmal-train: {error!r}.") from error

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> Results:
        document = {"setups": [{"from_step": 0} | document["setup"]], **document}  # Absent up to release 0.4.0.
        results = cls(**{spec.name: document[spec.name] for spec in fields(cls)})
        results.definitions = [Task(**task) for task in document["definitions"]]
        results.evaluations = [Evaluation(**evaluation) for evaluation in document["evaluations"]]
        return results
