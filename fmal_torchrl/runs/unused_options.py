"""The options of an unfinished run that have had no effect yet, and so may still change."""

from collections.abc import Mapping
from typing import Any

from fmal_torchrl.config.schema import METHOD_SECTIONS, RunConfig
from fmal_torchrl.config.sections import MANY_TASKS
from fmal_torchrl.methods.fmal_plus import Consolidation
from fmal_torchrl.methods.names import can_record_anew, find_parts, is_built_in
from fmal_torchrl.methods.redefined import had_smaller_memory, marks

_OF_LATER_TASKS = (
    "fam",
    "fm",
    "distill",
    "gem",
    "agem",
    "l2",
    "lwf",
    "progressive",
    "ewc.alpha",
    "si.alpha",
    "mas.alpha",
    "memory.batch_size",
)
# What these decided so far is delivered again.
OF_DELIVERY = ("adapt", *(key for key in Consolidation.options if key != "consolidate.held_share"))


def unused_so_far(state: Mapping[str, Any], stored: RunConfig, given: RunConfig) -> set[str]:
    """The options and sections under whose ``given`` values the run would have reached this same checkpoint."""
    step, remembered = state["step"], state["remembered"]
    task_steps = min(each.rollouts_per_task * each.ppo.rollout_size for each in (stored, given))
    evaluated_within = any(each["kind"] == "periodic" for each in state["results"]["evaluations"])
    thinned = stored.eval.in_full == "score" or (len(state["results"]["tasks"]) > MANY_TASKS and step >= task_steps)
    built_in = is_built_in(stored.method + given.method)  # A user's method may read any option at any time.
    # Each merge starts from the one before, so all of them must be made again.
    can_merge_anew = remembered < 2 or can_record_anew(given.method)
    # Recording anew would hide that training has replayed the smaller memory of the first fmal_plus.
    definitions = marks(stored.method, state["method"].get("definitions", {}))
    hides_history = step > task_steps and had_smaller_memory(definitions)
    can_deliver_anew = remembered < len(given.tasks) * given.cycles and not hides_history
    rules = [
        (True, ("engine", "precision")),  # The run records these as a new setup.
        (can_deliver_anew, OF_DELIVERY if can_merge_anew else ("adapt",)),
        (step < task_steps * len(given.tasks) * min(stored.cycles, given.cycles), ("cycles",)),
        (step < task_steps, ("steps_per_task",)),
        (step <= task_steps, ("fresh_outputs",)),
        (not evaluated_within and not thinned, ("eval.periodic_episodes",)),
        (not evaluated_within and not 0 < given.eval.every < min(step, task_steps), ("eval.every",)),
        (step == 0, ("ppo", "code")),
        (not state["results"].get("cut_episodes") and given.episode_limit > stored.episode_limit, ("episode_limit",)),
        (built_in and step <= task_steps, _OF_LATER_TASKS),
        (built_in and remembered < 2, ("ewc.decay",)),
        (built_in and has_kept_nothing(state, stored) and has_kept_nothing(state, given), ("method", *METHOD_SECTIONS)),
    ]
    parts = find_parts(stored.method).values() if built_in and step else ()
    in_use = {key for kind in parts if not kind.plain_first_task for key in kind.reads}
    return {key for holds, keys in rules if holds for key in keys} - in_use


def has_kept_nothing(state: Mapping[str, Any], config: RunConfig) -> bool:
    """Whether a new instance of the method is in the state that this checkpoint would give it."""
    if state["remembered"] or not is_built_in(config.method):
        return False
    return state["step"] == 0 or all(kind.plain_first_task for kind in find_parts(config.method).values())
