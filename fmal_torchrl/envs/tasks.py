"""A task: a Procgen game on some levels, or any other game with its arguments."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePath
from typing import Any, ClassVar

import gymnasium

from fmal_torchrl.core.user_code import identity, load, normalised
from fmal_torchrl.envs.engine import Engine
from fmal_torchrl.envs.envpool_engine import EnvPoolGames, find_id
from fmal_torchrl.envs.gym_engine import GymGames
from fmal_torchrl.envs.procgen.task import ProcgenTask

type Task = ProcgenTask | OtherTask


@dataclass(frozen=True)
class OtherTask:
    """``envpool:ID``, ``gym:ID``, or the address of a function that makes a Gymnasium environment."""

    game: str
    arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)
    score_range: tuple[float, float] | None = field(default=None, compare=False)
    has_levels: ClassVar[bool] = False

    @classmethod
    def checked(cls, game: str, score_range: Any = None, **arguments: Any) -> OtherTask:
        """A task from values as people type them."""
        kind, _, rest = game.partition(":")
        game = {"envpool": f"envpool:{rest.strip()}", "gym": f"gym:{rest.strip()}"}.get(kind.lower()) or normalised(
            game
        )
        if game.startswith("envpool:"):
            game = f"envpool:{find_id(rest.strip())}"
        match score_range:
            case [int() | float() as low, int() | float() as high] if low < high:
                score_range = float(low), float(high)
            case _ if score_range is not None:
                raise ValueError(f"The score_range of {game} must be [low,high], not {score_range!r}.")
        return cls(game, dict(sorted(arguments.items())), score_range)

    @property
    def code(self) -> str:
        """The address that playing it imports, if any. Gymnasium imports the module of ``gym:module:ID``."""
        kind, _, rest = self.game.partition(":")
        return "" if kind == "envpool" or (kind == "gym" and ":" not in rest) else self.game

    @property
    def most_at_once(self) -> int:
        return 128 if self.game.startswith("envpool:") else 32  # A Python game is built anew for each evaluation.

    @property
    def name(self) -> str:
        return _plain(self.game.rpartition(":")[2])

    @property
    def full_name(self) -> str:
        """For where several tasks have one name."""
        source = PurePath(self.game.rpartition(":")[0]).stem
        return _plain("_".join([self.name, *([f"{key}_{value}" for key, value in self.arguments.items()] or [source])]))

    @property
    def description(self) -> str:
        arguments = ", ".join(f"{key}={value}" for key, value in self.arguments.items())
        return identity(self.game) + (f" ({arguments})" if arguments else "")

    def open(self, seeds: Sequence[int], engine: str | None, training: bool) -> Engine:
        kind, _, rest = self.game.partition(":")
        if kind == "envpool":
            return EnvPoolGames(rest, self.arguments, seeds, training)
        make = partial(gymnasium.make, rest) if kind == "gym" else load(self.game, "game")
        return GymGames(self.game, partial(make, **self.arguments), seeds)

    def unseen(self, trained: Iterable[object]) -> None:
        return None


def stored_task(entries: Mapping[str, Any]) -> Task:
    """Undo ``asdict``."""
    if "arguments" not in entries:
        return ProcgenTask(**entries)
    return OtherTask(entries["game"], entries["arguments"], entries["score_range"] and tuple(entries["score_range"]))


def level_sets(task: Task, trained: Collection[Task]) -> dict[str, Task]:
    """The task as it is trained, and on unseen levels if it has any."""
    return {"train": task} | ({"unseen": unseen} if (unseen := task.unseen(trained)) else {})


def _plain(text: str) -> str:
    """Names go into file names and MLflow's metrics."""
    return re.sub(r"[^\w-]+", "_", text)[:100]
