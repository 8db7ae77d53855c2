"""The loop over a sequence of tasks: section 3 of the paper."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch
from tensordict.nn import TensorDictModuleBase

from fmal_torchrl.config import RunConfig
from fmal_torchrl.envs.engines import DEFAULT_ENGINE
from fmal_torchrl.envs.games import Task
from fmal_torchrl.envs.procgen import ProcgenEnv
from fmal_torchrl.methods import METHODS
from fmal_torchrl.models.networks import Agent
from fmal_torchrl.seeding import derive_seed
from fmal_torchrl.training.evaluation import episode_returns
from fmal_torchrl.training.hardware import Hardware
from fmal_torchrl.training.ppo import make_ppo_loss, update
from fmal_torchrl.training.results import Evaluation, Results
from fmal_torchrl.training.rollouts import collect_rollouts
from fmal_torchrl.training.tasks import plan_sequence

_MOST_GAMES_AT_ONCE = 128


class Observer(Protocol):
    def on_activity(self, description: str) -> None: ...

    def on_update(self, step: int, metrics: dict[str, float]) -> None: ...

    def on_evaluation(self, tasks: list[str], evaluation: Evaluation) -> None: ...


class Experiment:
    """One agent, one method and one sequence. Building it checks the tasks and the hardware."""

    def __init__(self, config: RunConfig) -> None:
        config.check()
        self.config = config
        self.sequence = plan_sequence(config)
        self.tasks = dict(self.sequence)
        if 0 < config.memory.total < len(self.tasks):
            raise ValueError(f"memory.total must be 0, or at least the number of tasks ({len(self.tasks)}).")
        self.hardware = Hardware.choose(config.device, config.precision)
        self.engine = DEFAULT_ENGINE if config.engine == "auto" else config.engine
        self._make_env(self.sequence[0][1], 0, 1).close()  # A missing engine or library fails here.
        self.method = METHODS[config.method](config)
        torch.manual_seed(derive_seed(config.seed, "weights"))
        self.agent = Agent(config.network, self.hardware.precision).to(self.hardware.device)
        steps_per_task = config.rollouts_per_task * config.ppo.rollout_size
        self.results = Results(list(self.tasks), [name for name, _ in self.sequence], steps_per_task)
        self.step = 0
        self._observers: Sequence[Observer] = ()

    def run(self, observers: Sequence[Observer] = ()) -> TensorDictModuleBase:
        """Train on every task in turn, fill in ``results``, and return the delivered policy."""
        self._observers = observers
        config, actor = self.config, self.agent.actor()
        self._evaluate(actor, "untrained")
        for stage, (name, task) in enumerate(self.sequence):
            torch.manual_seed(derive_seed(config.seed, "train", stage))
            if config.fresh_outputs and stage > 0 and task.game != self.sequence[stage - 1][1].game:
                self.agent.reset_outputs()
            self._train(stage, name, task)
            with self._doing("recording", f"recording {name}"):
                seed = derive_seed(config.seed, "record", stage)
                self.method.remember(actor, name, partial(self._make_env_for_episodes, task, seed))
            self._evaluate(actor, "after_task")
        with self._doing("adaptation", "adapting"):
            policy = self.method.deliver(actor)
        if policy is actor:
            self._report(replace(self.results.evaluations[-1], kind="final"))
        else:
            self._evaluate(policy, "final")
        self.results.steps_per_second = self.step / self.results.seconds["training"]
        self.results.memory_bytes = 0 if self.method.memory is None else self.method.memory.nbytes
        return policy

    def _train(self, stage: int, name: str, task: Task) -> None:
        config = self.config
        ppo = make_ppo_loss(self.agent, config.ppo)
        loss = self.method.loss(ppo, name)
        optimizer = torch.optim.Adam(self.agent.parameters(), lr=config.ppo.lr, eps=1e-5, fused=True)
        env = self._make_env(task, derive_seed(config.seed, "levels", stage), config.ppo.num_envs)
        chunk_size, size, every = (
            self.hardware.chunk_size(config.network),
            config.ppo.rollout_size,
            config.eval.every,
        )
        with closing(collect_rollouts(self.agent, env, config.ppo, config.rollouts_per_task)) as rollouts:
            for done in range(1, config.rollouts_per_task + 1):
                with self._doing("training", f"task {stage + 1}/{len(self.sequence)} {name}"):
                    rollout, returns = next(rollouts)
                    terms = update(ppo, loss, optimizer, rollout, config.ppo, chunk_size)
                self.step += size
                metrics = {f"train/{term}": value for term, value in terms.items()}
                metrics |= {
                    "train/task": stage,
                    "steps_per_second": self.step / self.results.seconds["training"],
                }
                if len(returns):
                    metrics["train/episode_return"] = returns.mean().item()
                for observer in self._observers:
                    observer.on_update(self.step, metrics)
                if every and done < config.rollouts_per_task and done * size % every < size:
                    self._evaluate(ppo.actor_network, "periodic")

    def _evaluate(self, policy: TensorDictModuleBase, kind: str) -> None:
        settings = self.config.eval
        episodes = settings.periodic_episodes if kind == "periodic" else settings.episodes
        evaluation = Evaluation(self.step, kind, episodes, [], [], [], [])
        with self._doing("evaluation", "evaluating"):
            for task in self.tasks.values():
                for levels, played in (("train", task), ("unseen", task.unseen(self.tasks.values()))):
                    # Every evaluation meets the same levels, so that differences are the policy's.
                    seed = derive_seed(self.config.seed, "evaluate", task.game, levels)
                    with closing(self._make_env_for_episodes(played, seed, episodes)) as env:
                        returns = episode_returns(policy, env, episodes, seed=seed, greedy=settings.greedy)
                    evaluation.episodes = len(returns)
                    getattr(evaluation, levels).append(returns.mean().item())
                    getattr(evaluation, f"{levels}_error").append(returns.std().item() / math.sqrt(len(returns)))
        self._report(evaluation)

    def _report(self, evaluation: Evaluation) -> None:
        self.results.evaluations.append(evaluation)
        for observer in self._observers:
            observer.on_evaluation(self.results.tasks, evaluation)

    def _make_env(self, task: Task, seed: int, num_envs: int) -> ProcgenEnv:
        return ProcgenEnv(task, num_envs, seed, self.engine, self.hardware.device)

    def _make_env_for_episodes(self, task: Task, seed: int, episodes: int) -> ProcgenEnv:
        rounds = math.ceil(episodes / _MOST_GAMES_AT_ONCE)
        return self._make_env(task, seed, math.ceil(episodes / rounds))

    @contextmanager
    def _doing(self, phase: str, description: str) -> Iterator[None]:
        for observer in self._observers:
            observer.on_activity(description)
        start = time.perf_counter()
        yield
        self.results.seconds[phase] = self.results.seconds.get(phase, 0) + time.perf_counter() - start
