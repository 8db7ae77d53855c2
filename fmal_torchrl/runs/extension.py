"""Starting a run where a finished one ended."""

from dataclasses import asdict, replace
from pathlib import Path

from fmal_torchrl.config.schema import METHOD_SECTIONS, RunConfig
from fmal_torchrl.files import replacing
from fmal_torchrl.methods.combination import concludes, teacher_share
from fmal_torchrl.methods.names import FINISHING, find_parts
from fmal_torchrl.methods.rehearsal import Rehearsal
from fmal_torchrl.models.policy_file import stage_file
from fmal_torchrl.runs.folder import FREE_TO_CHANGE, differences, stored_config
from fmal_torchrl.tracking.journal import copy_training_metrics
from fmal_torchrl.training.checkpoints import Checkpoints
from fmal_torchrl.training.games import level_sets
from fmal_torchrl.training.results import LEVEL_SETS, Evaluation, Results
from fmal_torchrl.training.sequence import Experiment
from fmal_torchrl.training.tasks import plan_sequence

_FREE = {*FREE_TO_CHANGE, "tasks", "adapt", "engine", "precision"}


def extend(source: Path, experiment: Experiment) -> None:
    """Give ``experiment`` the unadapted network, memory and history of ``source``, and checkpoint that."""
    state = Checkpoints(source).load()
    if state is None or state["adapted"] is None:
        raise ValueError(f"Cannot continue from {source}: its last checkpoint is missing.")
    old = Results.from_dict(state["results"])
    seconds = {phase: time for phase, time in old.seconds.items() if phase != "adaptation"}
    if _records_anew(stored_config(source), experiment.config):
        fresh = experiment.method.state_dict()
        # Later tasks must replay what they would have after the same training.
        fresh["memory"]["tensors"]["_generator"] = state["method"]["memory"]["tensors"]["_generator"]
        state |= {"method": fresh, "remembered": 0}
        del seconds["recording"]
    results = replace(_with_history(experiment.results, old), seconds=seconds)
    experiment.load_state_dict(state | {"results": asdict(results), "adapted": None})
    for stage in range(len(old.sequence) + 1):
        with replacing(stage_file(experiment.out, stage)) as scratch:
            stage_file(source, stage).copy(scratch)
    copy_training_metrics(source, experiment.out)
    experiment.checkpoints.offer(experiment.state_dict(), now=True)


def obstacles_to_continuing(folder: Path, config: RunConfig) -> list[str]:
    stored = stored_config(folder)
    old, new = ([task for _, task in plan_sequence(each)] for each in (stored, config))
    shared = _without_effect_on_training(stored, config)
    obstacles = [f"it differs in {option}" for option in differences(stored, config, _FREE | shared)]
    if not obstacles and not shared and _records_anew(stored, config):
        obstacles.append("it no longer has the memory from before its last task, so add a task")
    if new[: len(old)] != old:
        obstacles.append("the new tasks must begin with all of its tasks, on the same levels")
    if not (folder / "results.json").exists():
        obstacles.append("it has not finished")
    return obstacles


def _without_effect_on_training(stored: RunConfig, config: RunConfig) -> set[str]:
    """The options in which ``config`` may differ, if its method would have trained the stored run's networks."""
    if ":" in stored.method:  # A stored config may name a user's file, which is never run for that reason alone.
        return set()
    old, new = ({n: kind for n, kind in find_parts(c.method).items() if n not in FINISHING} for c in (stored, config))
    if len(plan_sequence(stored)) == 1 and all(kind.plain_first_task for kind in (*old.values(), *new.values())):
        return {"method", "fresh_outputs", *METHOD_SECTIONS}
    same_room = len({teacher_share(each, find_parts(each.method).values()) for each in (stored, config)}) == 1
    if old == new and (same_room or not new) and all(issubclass(kind, Rehearsal) for kind in new.values()):
        return {"method", *METHOD_SECTIONS} - {section for kind in new.values() for section in kind.reads}
    return set()


def _records_anew(stored: RunConfig, config: RunConfig) -> bool:
    """Whether the stored memory is another method's, or already holds the task that this run must conclude with."""
    same_end = len(plan_sequence(stored)) == len(plan_sequence(config))
    return bool(differences(stored, config, _FREE)) or (same_end and concludes(find_parts(config.method).values()))


def _with_history(planned: Results, old: Results) -> Results:
    """``planned`` with the evaluations of ``old`` that still hold. The others are left to be measured."""
    # The memory knows old tasks by their old names.
    names = dict(zip(planned.tasks, [*old.tasks, *planned.tasks[len(old.tasks) :]], strict=True))
    evaluations = []
    for measured in old.evaluations[:-1]:
        evaluation = replace(Evaluation.blank(measured.step, measured.kind, len(names)), episodes=measured.episodes)
        for index, task in enumerate(old.definitions):
            before, now = level_sets(task, old.definitions), level_sets(task, planned.definitions)
            for key in (
                levels + end for levels in LEVEL_SETS if before[levels] == now[levels] for end in ("", "_error")
            ):
                getattr(evaluation, key)[index] = getattr(measured, key)[index]
        evaluations.append(evaluation)
    sequence = [names[name] for name in planned.sequence]
    return replace(planned, tasks=list(names.values()), sequence=sequence, evaluations=evaluations)
