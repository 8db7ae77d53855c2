"""Procgen's games, and a task as a game, a mode and a range of levels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from fmal_torchrl.core.checks import choice, whole_number
from fmal_torchrl.envs.engine import Engine
from fmal_torchrl.envs.procgen.engines import ENGINES, engine_name
from fmal_torchrl.envs.procgen.score_ranges import SCORE_RANGES

LEVEL_LIMIT = 2**31 - 1
_OTHER_GAMES = "write envpool:ID, gym:ID or file.py:function"

GAMES = {
    "bigfish": ("easy", "hard"),
    "bossfight": ("easy", "hard"),
    "caveflyer": ("easy", "hard", "memory", "exploration"),
    "chaser": ("easy", "hard", "extreme"),
    "climber": ("easy", "hard", "exploration"),
    "coinrun": ("easy", "hard", "exploration"),
    "dodgeball": ("easy", "hard", "extreme", "memory"),
    "fruitbot": ("easy", "hard"),
    "heist": ("easy", "hard", "memory", "exploration"),
    "jumper": ("easy", "hard", "memory", "exploration"),
    "leaper": ("easy", "hard", "extreme", "exploration"),
    "maze": ("easy", "hard", "memory", "exploration"),
    "miner": ("easy", "hard", "memory"),
    "ninja": ("easy", "hard", "exploration"),
    "plunder": ("easy", "hard"),
    "starpilot": ("easy", "hard", "extreme"),
}

# Procgen defines exploration mode as one chosen level of hard mode.
_EXPLORATION_LEVELS = {
    "caveflyer": 1259048185,
    "climber": 1561126160,
    "coinrun": 1949448038,
    "heist": 876640971,
    "jumper": 1434825276,
    "leaper": 1318677581,
    "maze": 158988835,
    "ninja": 1123500215,
}


@dataclass(frozen=True)
class ProcgenTask:
    """A game, a mode and a range of levels; ``num_levels=0`` means all from ``start_level`` on."""

    game: str
    mode: str = "easy"
    num_levels: int = 0
    start_level: int = 0
    has_levels: ClassVar[bool] = True
    most_at_once: ClassVar[int] = 128
    code: ClassVar[str] = ""

    @classmethod
    def checked(cls, game: object, mode: object, num_levels: object, start_level: object) -> ProcgenTask:
        """A task from values as people type them."""
        name = choice("game", game, GAMES, listed=f"Choose from: {', '.join(GAMES)}; or {_OTHER_GAMES}.")
        start = whole_number("start_level", start_level, 0, LEVEL_LIMIT - 1)
        count = whole_number("num_levels", num_levels, 0, LEVEL_LIMIT - start)
        task = cls(name, choice(f"mode of {name}", mode, GAMES[name]), count, start)
        if task.mode == "exploration" and (start or count):
            raise ValueError("Exploration mode has one fixed level: set num_levels=0 and start_level=0.")
        return task

    @property
    def engine_mode(self) -> str:
        return "hard" if self.mode == "exploration" else self.mode

    @property
    def levels(self) -> range:
        if self.mode == "exploration":
            return range(_EXPLORATION_LEVELS[self.game], _EXPLORATION_LEVELS[self.game] + 1)
        return range(self.start_level, self.start_level + self.num_levels if self.num_levels else LEVEL_LIMIT)

    @property
    def name(self) -> str:
        return self.game

    @property
    def full_name(self) -> str:
        return f"{self.game}_{self.mode}_{self.levels.start}-{self.levels[-1]}"

    @property
    def description(self) -> str:
        last = " on" if self.levels.stop == LEVEL_LIMIT else f"-{self.levels[-1]}"
        return f"{self.game} ({self.mode}, levels {self.levels.start}{last})"

    @property
    def score_range(self) -> tuple[float, float] | None:
        return SCORE_RANGES[self.game].get(self.mode)

    def open(self, seeds: Sequence[int], engine: str | None, training: bool) -> Engine:
        return ENGINES[engine_name(engine)](self.game, self.engine_mode, self.levels, seeds, torch.get_num_threads())

    def unseen(self, trained: Iterable[object]) -> ProcgenTask:
        """This game on the widest range of levels that none of ``trained`` is confined to.

        An unlimited range does not count: fresh draws from two billion levels are all but surely new.
        """
        same = [task for task in (self, *trained) if isinstance(task, ProcgenTask) and task.game == self.game]
        confined = [task.levels for task in same if len(task.levels) < LEVEL_LIMIT // 2]
        gaps, start = [], 0
        for levels in sorted(confined, key=lambda levels: levels.start):
            gaps.append(range(start, levels.start))
            start = max(start, levels.stop)
        widest = max([*gaps, range(start, LEVEL_LIMIT)], key=len)
        return ProcgenTask(self.game, self.engine_mode, len(widest), widest.start)
