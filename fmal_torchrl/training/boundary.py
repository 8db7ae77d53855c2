"""The end of a task: the method remembers it, and delivers a policy for all tasks so far."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from fmal_torchrl.core.files import copy_file
from fmal_torchrl.core.modules import copy_of, flags_of, set_flags
from fmal_torchrl.core.seeding import derive_seed, seed_all
from fmal_torchrl.methods.names import is_built_in
from fmal_torchrl.models.agent import Agent
from fmal_torchrl.models.policy_file import (
    behaviour,
    boundary_file,
    is_whole,
    load_actor,
    read_weights,
    save_policy,
    stage_file,
)
from fmal_torchrl.results.results import Evaluation
from fmal_torchrl.training.experiment import Experiment
from fmal_torchrl.training.state import RunState
from fmal_torchrl.training.stopping import uninterrupted

type Actor = TensorDictModuleBase


class Boundary:
    def __init__(self, run: Experiment, stage: int) -> None:
        self._run, self._state, self._results, self._stage = run, run.state, run.state.results, stage
        self._trained, self._file = self._results.sequence[: stage + 1], boundary_file(run.state.out, stage + 1)
        self.step = (stage + 1) * self._results.steps_per_task

    def keep_learner(self) -> None:
        if (state := self._state).step == self.step and state.remembered <= self._stage:
            save_policy(state.method.evaluated(), state.agent, stage_file(state.out, self._stage + 1))

    def remember_and_deliver(self) -> None:
        """These are one step with the evaluation, since no file holds all that a delivered policy may do."""
        state, results = self._state, self._results
        if (evaluation := results.find("delivered", self.step)) is None:
            results.deliveries.append(evaluation := Evaluation.blank(self.step, "delivered", len(results.tasks)))
        if state.remembered <= self._stage:
            with self._agent_as_it_was():
                self._deliver(self._remember(), evaluation)
        elif not self._run.evaluator.missing(evaluation, self._trained) or not self._make_up(evaluation):
            state.callbacks.tell("on_evaluation", results.tasks, evaluation)
            return
        state.check_budget(self._run.config.memory.budget)
        with uninterrupted():
            state.save(now=True)
        state.report({})
        state.callbacks.tell("on_evaluation", results.tasks, evaluation)

    def _remember(self) -> Actor | None:
        """Returns what the method concluded with."""
        state, seed, name, concluded = self._state, self._run.config.seed, self._trained[-1], None
        make_env = partial(self._run.games.make_for_episodes, self._results.task(name))
        if state.method.concludes:
            with state.doing("adaptation", "adapting"):
                seed_all(derive_seed(seed, "conclude"))
                conclude = partial(state.method.conclude, task=name, make_env=partial(make_env, ("conclude",)))
                concluded = _leaving_unchanged(state.agent, conclude, copy_of(state.method.evaluated()).actor())
        with state.doing("recording", f"recording {name}"):
            before = _imprint(state.method.evaluated())
            seed_all(derive_seed(seed, "remember", self._stage))
            state.method.remember(name, partial(make_env, ("record", self._stage)))
            state.altered = not _imprint(state.method.evaluated()).equal(before)
        state.remembered += 1
        return concluded

    def _deliver(self, concluded: Actor | None, evaluation: Evaluation) -> None:
        state, plain = self._state, copy_of(self._state.method.evaluated())
        with state.doing("adaptation", "adapting"):
            seed_all(derive_seed(self._run.config.seed, "deliver"))
            given = plain.actor() if concluded is None else concluded
            policy = _leaving_unchanged(state.agent, state.method.deliver, given).eval()
        is_plain = concluded is None and policy is given and _imprint(plain).equal(_imprint(state.method.evaluated()))
        state.adapted = state.altered or not is_plain
        save_policy(policy, state.agent, self._file)
        self._evaluate(evaluation, None if not state.adapted and is_built_in(self._run.config.method) else policy)
        state.callbacks.tell("on_delivery", self.step, policy)

    def _make_up(self, evaluation: Evaluation) -> bool:
        """For a task that was remembered earlier, as in a run that this one continues. Returns whether it could."""
        state, is_newest = self._state, self._state.remembered == self._stage + 1 and self._state.step == self.step
        if is_newest and not state.method.concludes:
            self._deliver(None, evaluation)
            return True
        if len(self._trained) == len(self._results.sequence) and not self._file.exists():
            copy_file(state.out / "policy.safetensors", self._file)  # Up to format 2, only this one was delivered.
        if found := self._file.exists() and is_whole(self._file):
            placed = partial(self._run.hardware.placed, method=self._run.config.method)
            # The run has already compared the user's code with its own.
            self._evaluate(evaluation, load_actor(self._file, placed, state.agent.network, edited=True))
        return found

    def _evaluate(self, evaluation: Evaluation, policy: Actor | None) -> None:
        """Where there is no ``policy``, or an older network plays a task, its returns are the learner's."""
        learner, evaluator = self._results.of_kind("after_task")[self._stage], self._run.evaluator
        for index, levels, played in evaluator.missing(evaluation, self._trained):
            source = self._state.method.network_for(self._results.tasks[index], self._trained)
            if policy is None or source < len(self._trained):
                evaluation.take_over(learner, index, levels)
            else:
                evaluator.measure(evaluation, (index, levels, played), policy)

    @contextmanager
    def _agent_as_it_was(self) -> Iterator[None]:
        """A run that continues another method's goes back to each old task's network to remember that task."""
        state = self._state
        if state.step == self.step:
            yield
            return
        newest = copy.deepcopy(state.agent.state_dict())
        state.agent.load_state_dict(read_weights(stage_file(state.out, self._stage + 1)))
        yield
        state.agent.load_state_dict(newest)


def publish(state: RunState) -> None:
    """Make the last delivery the run's result."""
    results, count = state.results, len(state.results.sequence)
    sources = {name: state.method.network_for(name, results.sequence) for name in results.tasks}
    for name, source in sources.items() if set(sources.values()) != {count} else [("", count)]:
        path = state.out / (f"policies/{name}.safetensors" if name else "policy.safetensors")
        if source == count:
            copy_file(boundary_file(state.out, count), path)
        else:
            save_policy(state.agent_after(source).actor(), state.agent, path)
        if not is_whole(path):
            print(f"\nThe method changed more than weights, and {path} holds only those.", file=sys.stderr)
    with uninterrupted():
        state.reopen()
        results.evaluations.append(replace(results.deliveries[-1], kind="final"))
        state.save(now=True)
    state.callbacks.tell("on_evaluation", results.tasks, results.evaluations[-1])


def _leaving_unchanged(agent: Agent, step: Callable[[Actor], Actor], actor: Actor) -> Actor:
    """``step(actor)``, also if that changes and returns the agent's own actor."""
    weights, flags, policy = copy.deepcopy(agent.state_dict()), flags_of(agent), step(actor)
    if not set(policy.parameters()).isdisjoint(agent.parameters()):
        policy = copy_of(policy)
    set_flags(agent, flags).load_state_dict(weights)
    return policy


def _imprint(agent: Agent) -> Tensor:
    weights = [values.flatten().float().cpu() for values in agent.state_dict().values()]
    return torch.cat([*weights, behaviour(agent.actor(), agent.spaces).flatten()])
