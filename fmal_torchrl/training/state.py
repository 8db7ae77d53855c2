"""Where a run stands: all that a checkpoint holds."""

import copy
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from fmal_torchrl.core.modules import copy_of, flags_of, set_flags
from fmal_torchrl.envs.tasks import level_sets
from fmal_torchrl.methods.combination import Combination
from fmal_torchrl.models.agent import Agent
from fmal_torchrl.models.policy_file import read_weights, stage_file
from fmal_torchrl.results.results import Evaluation, Results
from fmal_torchrl.training.callbacks import Callbacks
from fmal_torchrl.training.checkpoints import Checkpoints


@dataclass
class RunState:
    out: Path
    agent: Agent
    method: Combination
    results: Results
    checkpoints: Checkpoints
    callbacks: Callbacks = field(default_factory=Callbacks)
    step: int = 0
    within_task: dict[str, Any] = field(default_factory=dict)  # The learner's state.
    remembered: int = 0  # The number of tasks in the sequence that the method has recorded.
    altered: bool = False  # Whether the last recording changed the agent.
    adapted: bool = False  # Whether the last delivered policy is another than the one that was trained.

    def state_dict(self) -> dict[str, Any]:
        held = {"agent": copy.deepcopy(dict(self.agent.state_dict())), "method": self.method.state_dict()}
        held["flags"] = flags_of(self.agent)
        return held | {"results": asdict(self.results)} | {name: getattr(self, name) for name in _PROGRESS}

    def load_state_dict(self, state: Mapping[str, Any], *, method: bool = True) -> None:
        """Also of a run whose tasks only begin this one's."""
        self.agent.load_state_dict(state["agent"])
        set_flags(self.agent, state.get("flags") or flags_of(self.agent))
        if method:
            self.method.load_state_dict(state["method"], state["step"])
        _take_history(self.results, Results.from_dict(state["results"]))
        vars(self).update({name: state[name] for name in _PROGRESS if state.get(name) is not None})

    def save(self, *, now: bool) -> None:
        parameters = {*self.agent.parameters(), *self.method.evaluated().parameters()}
        if not torch.stack([parameter.isfinite().all() for parameter in parameters]).all():
            raise FloatingPointError("Training diverged: the weights are not finite.")
        with self.doing("checkpoints"):
            self.checkpoints.offer(self.state_dict(), now=now)

    def report(self, terms: Mapping[str, float]) -> None:
        """Tell the callbacks of an update's terms, and of what the method has logged."""
        logged = {f"method/{name}": value for name, value in self.method.take_logged().items()}
        metrics = {f"train/{name}": value for name, value in {**terms, **logged}.items()}
        metrics |= {"steps_per_second": self.step / self.results.seconds["training"]} if terms else {}
        if metrics:
            self.callbacks.tell("on_update", self.step, metrics)

    def check_budget(self, budget: int) -> None:
        if (kept := self.method.nbytes) > budget:
            if not self.results.over_budget:
                print(
                    f"\nWarning: the method keeps {kept:,} bytes, and memory.budget is {budget:,}. The results and "
                    "any report will say so. Put what need not be kept in run.scratch.",
                    file=sys.stderr,
                )
            self.results.over_budget = max(self.results.over_budget, kept - budget)

    def reopen(self) -> None:
        """Let a finished run go on."""
        self.results.evaluations = [each for each in self.results.evaluations if each.kind != "final"]

    def forget_deliveries(self) -> None:
        self.reopen()
        self.results.deliveries = []
        self.results.seconds.pop("adaptation", None)

    def forget_recordings(self, stored: Mapping[str, Any]) -> None:
        """Have a method that holds nothing record each task that the ``stored`` state has finished."""
        fresh = self.method.state_dict()
        # Later tasks must replay what they would have after the same training.
        fresh["memory"]["tensors"]["_generator"] = stored["method"]["memory"]["tensors"]["_generator"]
        self.method.load_state_dict(fresh | {"avif": stored["method"].get("avif", False)})
        self.forget_deliveries()
        self.remembered = 0
        self.results.seconds.pop("recording", None)

    def agent_after(self, tasks_trained: int) -> Agent:
        """A copy of the network that was evaluated then."""
        if recalled := self.method.recall(tasks_trained):
            return recalled
        agent = copy_of(self.agent)
        agent.load_state_dict(read_weights(stage_file(self.out, tasks_trained)))
        return agent

    @contextmanager
    def doing(self, phase: str, description: str = "") -> Iterator[None]:
        """Times the block as part of ``phase``."""
        if description:
            self.callbacks.tell("on_activity", description)
        start = time.perf_counter()
        yield
        self.results.seconds[phase] = self.results.seconds.get(phase, 0) + time.perf_counter() - start


_PROGRESS = ("step", "within_task", "remembered", "altered", "adapted")


def _take_history(planned: Results, old: Results) -> None:
    """Give ``planned`` the measurements of ``old`` that still hold. The others are left to be measured."""
    # The memory knows old tasks by their old names. The definitions stay the typed ones, since they may name code.
    names = dict(zip(planned.tasks, [*old.tasks, *planned.tasks[len(old.tasks) :]], strict=True))
    planned.tasks, planned.sequence = list(names.values()), [names[name] for name in planned.sequence]
    same = [
        (index, levels)
        for index, task in enumerate(old.definitions)
        for levels, played in level_sets(task, old.definitions).items()
        if levels == "train" or played == task.unseen(planned.definitions)
    ]

    def widened(measured: Evaluation) -> Evaluation:
        evaluation = replace(Evaluation.blank(measured.step, measured.kind, len(names)), episodes=measured.episodes)
        for index, levels in same:
            evaluation.take_over(measured, index, levels)
        return evaluation

    planned.evaluations, planned.deliveries = ([*map(widened, each)] for each in (old.evaluations, old.deliveries))
    planned.seconds, planned.over_budget = old.seconds, old.over_budget
    planned.cut_episodes.update(old.cut_episodes)
