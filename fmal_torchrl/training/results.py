"""What a run measured."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from fmal_torchrl.files import replacing

FORMAT_VERSION = 1


@dataclass
class Evaluation:
    """Mean returns and their standard errors, one per task, on training levels and on unseen ones."""

    step: int
    kind: str  # "untrained", "periodic", "after_task" or "final"
    episodes: int
    train: list[float]
    train_error: list[float]
    unseen: list[float]
    unseen_error: list[float]


@dataclass
class Results:
    tasks: list[str]
    sequence: list[str]
    steps_per_task: int
    evaluations: list[Evaluation] = field(default_factory=list)
    steps_per_second: float = 0.0
    memory_bytes: int = 0
    seconds: dict[str, float] = field(default_factory=dict)

    def of_kind(self, kind: str) -> list[Evaluation]:
        return [evaluation for evaluation in self.evaluations if evaluation.kind == kind]

    def save(self, path: Path, **context: object) -> None:
        (untrained,), (final,) = self.of_kind("untrained"), self.of_kind("final")
        document = {"format_version": FORMAT_VERSION, "tasks": self.tasks}
        for suffix, levels in (("", "train"), ("_unseen", "unseen")):
            document[f"untrained{suffix}"] = getattr(untrained, levels)
            document[f"returns{suffix}"] = [getattr(row, levels) for row in self.of_kind("after_task")]
            document[f"final{suffix}"] = getattr(final, levels)
        with replacing(path) as scratch:
            scratch.write_text(json.dumps(document | asdict(self) | context, indent=1) + "\n", encoding="utf-8")
