"""Measuring a run's policies."""

from collections.abc import Collection, Sequence
from contextlib import closing
from functools import cache

from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from fmal_torchrl.config.sections import MANY_TASKS, EvalConfig
from fmal_torchrl.core.seeding import derive_seed, private_random_stream
from fmal_torchrl.envs.games import Games
from fmal_torchrl.envs.tasks import Task, level_sets
from fmal_torchrl.fitting.evaluation import episode_returns
from fmal_torchrl.results.metrics import first_pass
from fmal_torchrl.results.results import Evaluation
from fmal_torchrl.training.state import RunState
from fmal_torchrl.training.stopping import uninterrupted


def play(games: Games, policy: TensorDictModuleBase, task: Task, levels: str, episodes: int, greedy: bool) -> Tensor:
    """Every evaluation of a game meets the same levels, so that differences are the policy's."""
    purpose = ("evaluate", task.name, levels)
    seed = derive_seed(games.seed, *purpose)
    with private_random_stream(seed), closing(games.make_for_episodes(task, purpose, episodes)) as env:
        return episode_returns(policy, env, episodes, seed=seed, greedy=greedy)


def plays_in_full(sequence: Sequence[str], trained: int, task: str) -> bool:
    """Whether ``task`` gets all episodes after that many trainings: with many tasks, only where a metric reads it."""
    is_end = trained in (0, first_pass(sequence), len(sequence))
    return is_end or task in sequence[trained - 1 : trained + 1] or len(set(sequence)) <= MANY_TASKS


def is_scored(sequence: Sequence[str], trained: int, task: str) -> bool:
    """Whether the return after that many trainings is the task's untrained one, a peak, or its final one."""
    return trained in (0, len(sequence)) or task == sequence[trained - 1]


class Evaluator:
    """Measures whatever an evaluation still lacks, so that a resumed or extended run repeats nothing."""

    def __init__(self, state: RunState, games: Games, config: EvalConfig) -> None:
        self._state, self._games, self._config = state, games, config
        self._reported = 0

    def learner(self, kind: str, step: int) -> None:
        """The network in training, as it was at ``step``, on every task."""
        state, results = self._state, self._state.results
        if (evaluation := results.find(kind, step)) is None:
            results.evaluations.append(evaluation := Evaluation.blank(step, kind, len(results.tasks)))
        begun = results.sequence[: -(-step // results.steps_per_task)]
        in_hand = step == state.step and (kind != "after_task" or state.remembered < len(begun))

        @cache
        def actor(source: int) -> TensorDictModuleBase:
            return (state.method.evaluated() if in_hand and source == len(begun) else state.agent_after(source)).actor()

        missing = self.missing(evaluation, results.tasks)
        for entry in missing:
            self.measure(evaluation, entry, actor(state.method.network_for(results.tasks[entry[0]], begun)))
            with uninterrupted():
                state.save(now=entry is missing[-1])
        # They are saved before they are reported, so that no logged return can differ from the final results.
        for unreported in results.evaluations[self._reported : results.evaluations.index(evaluation) + 1]:
            state.callbacks.tell("on_evaluation", results.tasks, unreported)
            self._reported += 1

    def missing(self, evaluation: Evaluation, names: Collection[str]) -> list[tuple[int, str, Task]]:
        """Of these tasks: each one's index, set of levels, and what is played for it."""
        results = self._state.results
        return [
            (index, levels, played)
            for index, (name, task) in enumerate(zip(results.tasks, results.definitions, strict=True))
            for levels, played in level_sets(task, results.definitions).items()
            if name in names and getattr(evaluation, levels)[index] is None
        ]

    def measure(self, evaluation: Evaluation, entry: tuple[int, str, Task], policy: TensorDictModuleBase) -> None:
        (index, levels, task), config = entry, self._config
        if evaluation.kind == "periodic":
            episodes = config.periodic_episodes
        elif self._in_full(evaluation.step, index, levels):
            episodes = config.episodes
        else:
            episodes = min(config.periodic_episodes, config.episodes)
        with self._state.doing("evaluation", "evaluating"):
            evaluation.enter(index, levels, play(self._games, policy, task, levels, episodes, config.greedy))

    def _in_full(self, step: int, index: int, levels: str) -> bool:
        results = self._state.results
        moment = results.sequence, step // results.steps_per_task, results.tasks[index]
        if self._config.in_full == "auto":
            return plays_in_full(*moment)
        return is_scored(*moment) and levels == [*level_sets(results.definitions[index], results.definitions)][-1]
