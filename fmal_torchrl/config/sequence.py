"""From the ``tasks`` option to a sequence of named tasks."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from fmal_torchrl.config.schema import RunConfig
from fmal_torchrl.core.checks import choice
from fmal_torchrl.core.user_code import is_address
from fmal_torchrl.envs.procgen.task import ProcgenTask
from fmal_torchrl.envs.tasks import OtherTask, Task


def plan_sequence(config: RunConfig) -> list[tuple[str, Task]]:
    """The tasks in training order, cycles included. A task is named after its game where that is unique."""
    if not config.tasks:
        raise ValueError("tasks is empty. Name at least one game, as in 'tasks=[starpilot,coinrun]'.")
    tasks: list[Task] = []
    for entry in config.tasks:
        given = dict(entry) if isinstance(entry, Mapping) else {"game": entry}
        given = {key.lower() if key.lower() in ("game", "score_range") else key: item for key, item in given.items()}
        if "game" not in given:
            raise ValueError(f"The task {entry} names no game. Write it as {{game:starpilot,num_levels:50}}.")
        is_other = isinstance(given["game"], str) and is_address(given["game"])
        tasks.append(OtherTask.checked(**given) if is_other else _procgen_task(given, config, tasks))
    variants = Counter(task.name for task in set(tasks))
    names = {task: task.name if variants[task.name] == 1 else task.full_name for task in tasks}
    for number, task in enumerate(names, 1):
        if [name.lower() for name in names.values()].count(names[task].lower()) > 1:
            names[task] += f"_{number}"
    return [(names[task], task) for task in tasks] * config.cycles


def _procgen_task(given: Mapping[str, Any], config: RunConfig, earlier: list[Task]) -> ProcgenTask:
    settings = {"mode": config.mode, "num_levels": config.num_levels, "start_level": config.start_level}
    given = {choice("task setting", key, ["game", *settings]): value for key, value in given.items()}
    before = next((task for task in reversed(earlier) if isinstance(task, ProcgenTask)), None)
    if config.shift_levels and before and "start_level" not in given:
        if not before.num_levels:
            raise ValueError("shift_levels=true needs ranges that end: set num_levels to 1 or more.")
        settings["start_level"] = before.levels.stop
    if str(given.get("mode", config.mode)).lower() == "exploration":
        settings |= {"num_levels": 0, "start_level": 0}
    return ProcgenTask.checked(**settings | given)
