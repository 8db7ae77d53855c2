"""Starting a run where a finished one ended."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fmal_torchrl.config.schema import METHOD_SECTIONS, RunConfig
from fmal_torchrl.config.sequence import plan_sequence
from fmal_torchrl.core.files import copy_file
from fmal_torchrl.methods.budget import holds_policy
from fmal_torchrl.methods.combination import overrides
from fmal_torchrl.methods.names import FINISHING, can_record_anew, find_parts, is_built_in
from fmal_torchrl.methods.own_options import deciding_settings
from fmal_torchrl.methods.redefined import had_smaller_memory, has_old_merges
from fmal_torchrl.models.policy_file import boundary_file, stage_file
from fmal_torchrl.results.results import Results
from fmal_torchrl.runs.folder import FREE_TO_CHANGE, differences, stored_config
from fmal_torchrl.tracking.journal import keep_updates
from fmal_torchrl.training.checkpoints import Checkpoints
from fmal_torchrl.training.experiment import Experiment

_FREE = {*FREE_TO_CHANGE, "tasks", "engine", "precision", "actions", "resize"}


def require_same_spaces(source: Path, run: Experiment) -> None:
    if (old := Results.load(source).spaces) != (new := run.state.results.spaces):
        raise ValueError(
            f"Cannot continue from {source}: its network has frames {old.frame} and {old.actions} actions, and these "
            f"tasks need {new.frame} and {new.actions}. resize= fits frames; actions= leaves room in a first run."
        )


def extend(source: Path, run: Experiment) -> None:
    """Give ``run`` the unadapted network, memory and history of ``source``, and checkpoint that."""
    stored, old, state = Checkpoints(source).load(), stored_config(source), run.state
    if stored is None or not Results.from_dict(stored["results"]).of_kind("final"):
        raise ValueError(f"Cannot continue from {source}: its last checkpoint is missing.")
    delivers_anew = bool(differences(old, replace(run.config, edited_code="refuse"), _FREE))
    # Format 1 of the results has no deliveries, and what a method concluded with is in no checkpoint.
    lacks_last = not Results.load(source).deliveries and _must_conclude(old, run.config)
    is_stale = delivers_anew or lacks_last or has_old_merges(_final_settings(source))
    records_anew = is_stale and bool(_without_effect_on_training(source, run.config))
    state.load_state_dict(stored, method=not records_anew)
    state.reopen()
    if records_anew:
        state.forget_recordings(stored)
    elif delivers_anew:
        state.forget_deliveries()
    for count in range(len(plan_sequence(old)) + 1):
        copy_file(stage_file(source, count), stage_file(state.out, count))
        if state.results.deliveries and boundary_file(source, count).exists():
            copy_file(boundary_file(source, count), boundary_file(state.out, count))
    keep_updates(source, state.out, state.step)
    state.save(now=True)


def obstacles_to_continuing(folder: Path, config: RunConfig) -> list[str]:
    stored = stored_config(folder)
    old, new = ([task.description for _, task in plan_sequence(each)] for each in (stored, config))
    shared = _without_effect_on_training(folder, config)
    obstacles = [f"it differs in {option}" for option in differences(stored, config, {*_FREE, *shared, "adapt"})]
    if not obstacles and not shared and _must_conclude(stored, config):
        obstacles.append("it no longer has the memory from before its last task, so add a task")
    if new[: len(old)] != old:
        obstacles.append("the new tasks must begin with all of its tasks, on the same levels")
    if not (folder / "results.json").exists():
        obstacles.append("it has not finished")
    return obstacles


def _without_effect_on_training(folder: Path, config: RunConfig) -> set[str]:
    """The options in which ``config`` may differ, if its method would have trained the stored run's networks."""
    stored = stored_config(folder)
    if not is_built_in(stored.method):  # A stored config may name a user's file, which is never run for that.
        return set()
    old, new = ({n: kind for n, kind in find_parts(c.method).items() if n not in FINISHING} for c in (stored, config))
    if len(plan_sequence(stored)) == 1 and all(kind.plain_first_task for kind in (*old.values(), *new.values())):
        return {"method", "fresh_outputs", *METHOD_SECTIONS}
    held = {
        each.consolidate.held_share if holds_policy(find_parts(each.method).values()) else None
        for each in (stored, config)
    }
    same_room = len(held) == 1 and not had_smaller_memory(_final_settings(folder))
    if old == new and (same_room or not new) and can_record_anew(config.method):
        return {"method", *METHOD_SECTIONS} - {key.partition(".")[0] for key in deciding_settings(config, new)}
    return set()


def _final_settings(folder: Path) -> dict[str, Any]:
    return Results.load(folder).settings if (folder / "results.json").exists() else {}


def _must_conclude(stored: RunConfig, config: RunConfig) -> bool:
    """Whether the run ends with a task that the stored memory already holds, and needs the memory from before it."""
    same_end = len(plan_sequence(stored)) == len(plan_sequence(config))
    return same_end and overrides(find_parts(config.method).values(), "conclude")
