"""From the ``tasks`` option to a sequence of named tasks."""

from collections import Counter
from collections.abc import Mapping

from fmal_torchrl.checks import choice
from fmal_torchrl.config.schema import RunConfig
from fmal_torchrl.envs.games import Task


def plan_sequence(config: RunConfig) -> list[tuple[str, Task]]:
    """The tasks in training order, cycles included. A task is named after its game where that is unique."""
    if not config.tasks:
        raise ValueError("tasks is empty. Name at least one game, as in 'tasks=[starpilot,coinrun]'.")
    tasks: list[Task] = []
    for entry in config.tasks:
        given = entry if isinstance(entry, Mapping) else {"game": entry}
        given = {choice("task setting", key, Task.__dataclass_fields__): value for key, value in given.items()}
        if "game" not in given:
            raise ValueError(f"The task {entry} names no game. Write it as {{game:starpilot,num_levels:50}}.")
        settings = {"mode": config.mode, "num_levels": config.num_levels, "start_level": config.start_level}
        if config.shift_levels and tasks and "start_level" not in given:
            if not tasks[-1].num_levels:
                raise ValueError("shift_levels=true needs ranges that end: set num_levels to 1 or more.")
            settings["start_level"] = tasks[-1].levels.stop
        if str(given.get("mode", config.mode)).lower() == "exploration":
            settings |= {"num_levels": 0, "start_level": 0}
        tasks.append(Task.checked(**settings | given))
    variants = Counter(task.game for task in set(tasks))
    return [(task.game if variants[task.game] == 1 else task.full_name, task) for task in tasks] * config.cycles
