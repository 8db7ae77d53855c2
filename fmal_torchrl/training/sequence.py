"""The loop over a sequence of tasks: section 3 of the paper."""

import copy
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import torch
from tensordict.nn import TensorDictModuleBase

from fmal_torchrl.config.schema import RunConfig
from fmal_torchrl.envs.engines import engine_name
from fmal_torchrl.envs.games import Task
from fmal_torchrl.envs.transforms import ScaleReward
from fmal_torchrl.methods.combination import Combination
from fmal_torchrl.models.networks import Agent
from fmal_torchrl.models.policy_file import load_agent, save_policy, stage_file
from fmal_torchrl.seeding import derive_seed
from fmal_torchrl.training.checkpoints import Checkpoints
from fmal_torchrl.training.games import Games, level_sets
from fmal_torchrl.training.hardware import Hardware
from fmal_torchrl.training.optimizer import AgentOptimizer
from fmal_torchrl.training.ppo import make_ppo_loss, update
from fmal_torchrl.training.results import Evaluation, Results, Setup
from fmal_torchrl.training.rollouts import collect_rollouts
from fmal_torchrl.training.stopping import uninterrupted
from fmal_torchrl.training.tasks import plan_sequence


class Observer(Protocol):
    """After a resume, an observer hears again of earlier evaluations, and perhaps of some updates."""

    def on_activity(self, description: str) -> None: ...

    def on_update(self, step: int, metrics: dict[str, float]) -> None: ...

    def on_evaluation(self, tasks: list[str], evaluation: Evaluation) -> None: ...


class Experiment:
    """One agent, one method and one sequence. Building it checks them and the hardware, and writes nothing.

    Each step of :meth:`run` skips what the loaded state says is done, which is all that resuming takes.
    ``begun_with`` is the setup that such a state had: a precision or engine of ``auto`` stays as it was.
    """

    def __init__(self, config: RunConfig, begun_with: Setup | None = None) -> None:
        config.check()
        begun_with = begun_with or {}
        self.config, self.out = config, Path(config.out).expanduser()
        sequence = plan_sequence(config)
        tasks = dict(sequence)
        steps_per_task = config.rollouts_per_task * config.ppo.rollout_size
        self.results = Results(list(tasks), [name for name, _ in sequence], list(tasks.values()), steps_per_task)
        precision = begun_with.get("precision", "auto") if config.precision == "auto" else config.precision
        self.hardware = Hardware.choose(config.device, precision, config.compile)
        self.engine = engine_name(config.engine, begun_with.get("engine", "envpool"))
        self.games = Games(config.seed, self.engine, self.hardware.device)
        self.games.make(sequence[0][1], ("check",), 1).close()  # A missing engine or library fails here.
        torch.manual_seed(derive_seed(config.seed, "weights"))
        self.agent = Agent(config.network, self.hardware.precision).to(self.hardware.device)
        if ":" not in config.method:  # A user's method may look inside the CNN.
            self.hardware.fastest(self.agent)
        self._actor = self.agent.actor()
        self.method = Combination(config, self.agent, len(tasks))
        self.checkpoints = Checkpoints(self.out, 60 * config.checkpoint_minutes)
        self.step = 0
        self._remembered = 0  # The number of tasks in the sequence that the method has recorded.
        self._adapted: bool | None = None  # None until the policy is delivered.
        self._within_task: dict[str, Any] = {}
        self._observers: Sequence[Observer] = ()
        self._reported = 0

    def run(self, observers: Sequence[Observer] = ()) -> None:
        """Train on every task in turn, write the delivered policy to ``out``, and fill in ``results``."""
        self._observers = observers
        results = self.results
        try:
            if self.step == 0:
                save_policy(self.agent, self.config.network, stage_file(self.out, 0))
            self._evaluate("untrained", 0)
            for stage, name in enumerate(results.sequence):
                end = (stage + 1) * results.steps_per_task
                if self.step < end:
                    self._train(stage, name)
                if self._remembered <= stage:
                    self._remember(stage, name)
                self._evaluate("after_task", end)
            if self._adapted is None:  # The last task was remembered by the run that this one continues.
                self._deliver(self._actor)
            if not self._adapted and not results.of_kind("final"):
                with uninterrupted():
                    results.evaluations.append(replace(results.evaluations[-1], kind="final"))
                    self._checkpoint(now=True)
            self._evaluate("final", self.step)
        except KeyboardInterrupt:
            self.checkpoints.flush()
            raise
        self._sum_up()

    def state_dict(self) -> dict[str, Any]:
        return {
            "agent": copy.deepcopy(dict(self.agent.state_dict())),
            "method": self.method.state_dict(),
            "results": asdict(self.results),
            "step": self.step,
            "remembered": self._remembered,
            "adapted": self._adapted,
            "within_task": self._within_task,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.agent.load_state_dict(state["agent"])
        self.method.load_state_dict(state["method"])
        # A resume may change the length of what is still to come. An extended run keeps its tasks' old names.
        planned, loaded = self.results, Results.from_dict(state["results"])
        sequence = [loaded.tasks[planned.tasks.index(name)] for name in planned.sequence]
        self.results = replace(loaded, sequence=sequence, steps_per_task=planned.steps_per_task)
        self.step, self._remembered, self._adapted = state["step"], state["remembered"], state["adapted"]
        self._within_task = state["within_task"]

    def _train(self, stage: int, name: str) -> None:
        config, results, size = self.config, self.results, self.config.ppo.rollout_size
        first = self.step % results.steps_per_task // size
        # Within a task, the games start new episodes on streams that the run has not used.
        position = (stage, first) if first else (stage,)
        torch.manual_seed(derive_seed(config.seed, "train", *position))
        optimizer = AgentOptimizer(self.agent, config.ppo)
        scale = ScaleReward(config.ppo.reward_gamma)
        if first:
            optimizer.load_state_dict(self._within_task["optimizer"])
            scale.moments.copy_(self._within_task["reward_moments"])
        else:
            self._inherit_network(stage, name)
        ppo = make_ppo_loss(self.agent, config.ppo)
        ppo, loss = self.hardware.compiled(ppo, self.method.loss(ppo, name))
        env = self.games.make(self._task(name), ("levels", *position), config.ppo.num_envs)
        chunk_size = self.hardware.chunk_size(config.network)
        with closing(
            collect_rollouts(self.agent, env, scale, config.ppo, config.rollouts_per_task - first)
        ) as rollouts:
            for done in range(first, config.rollouts_per_task):
                if done and config.eval.every and done * size % config.eval.every < size:
                    self._evaluate("periodic", self.step)
                with self._doing("training", f"task {stage + 1}/{len(results.sequence)} {name}"):
                    rollout, returns = next(rollouts)
                    terms = update(ppo, loss, optimizer, rollout, config.ppo, chunk_size)
                with uninterrupted():
                    with self._doing("training"):
                        self.method.observe(rollout)
                    self.step += size
                    self._report_update(stage, terms, returns)
                    last = done + 1 == config.rollouts_per_task
                    within_task = {"optimizer": optimizer.state_dict(), "reward_moments": scale.moments}
                    self._within_task = {} if last else copy.deepcopy(within_task)
                    self._checkpoint(now=last)

    def _inherit_network(self, stage: int, name: str) -> None:
        source = self.method.network_for(name, self.results.sequence[:stage])
        if source != stage:
            self.agent.load_state_dict(load_agent(stage_file(self.out, source)).state_dict())
        last_played = self.results.sequence[source - 1] if source else name
        if self.config.fresh_outputs and self._task(last_played).game != self._task(name).game:
            self.agent.reset_outputs()

    def _remember(self, stage: int, name: str) -> None:
        """After the last task this also delivers, since no checkpoint holds what the method concluded with."""
        last, policy, task = stage + 1 == len(self.results.sequence), self._actor, self._task(name)
        with self._network_after(stage):
            if last:
                with self._doing("adaptation", "adapting"):
                    torch.manual_seed(derive_seed(self.config.seed, "conclude"))
                    policy = self.method.conclude(
                        policy, name, partial(self.games.make_for_episodes, task, ("conclude",))
                    )
            with self._doing("recording", f"recording {name}"):
                torch.manual_seed(derive_seed(self.config.seed, "remember", stage))
                self.method.remember(name, partial(self.games.make_for_episodes, task, ("record", stage)))
        self._remembered += 1
        if last:
            self._deliver(policy)
        else:
            with uninterrupted():
                self._checkpoint(now=True)

    @contextmanager
    def _network_after(self, stage: int) -> Iterator[None]:
        """A run that continues another method's goes back to each old task's network to remember that task."""
        path = stage_file(self.out, stage + 1)
        if self.step == (stage + 1) * self.results.steps_per_task:
            save_policy(self.agent, self.config.network, path)
            yield
            return
        newest = copy.deepcopy(self.agent.state_dict())
        self.agent.load_state_dict(load_agent(path).state_dict())
        yield
        self.agent.load_state_dict(newest)

    def _deliver(self, concluded: TensorDictModuleBase) -> None:
        with self._doing("adaptation", "adapting"):
            torch.manual_seed(derive_seed(self.config.seed, "deliver"))
            policy = self.method.deliver(concluded)
        sources = {name: self.method.network_for(name, self.results.sequence) for name in self.results.tasks}
        if set(sources.values()) == {len(self.results.sequence)}:
            save_policy(policy, self.config.network, self.out / "policy.safetensors")
        else:
            for name, source in sources.items():
                specialist = load_agent(stage_file(self.out, source)).actor()
                save_policy(specialist, self.config.network, self.out / f"policies/{name}.safetensors")
        self._adapted = policy is not self._actor
        with uninterrupted():
            self._checkpoint(now=True)

    def _evaluate(self, kind: str, step: int) -> None:
        """Measure whatever this evaluation still lacks."""
        results, settings = self.results, self.config.eval
        evaluation = next((each for each in results.of_kind(kind) if each.step == step), None)
        if evaluation is None:
            results.evaluations.append(evaluation := Evaluation.blank(step, kind, len(results.tasks)))
        player = self._players(kind, step)
        episodes = settings.periodic_episodes if kind == "periodic" else settings.episodes
        missing = [
            (index, levels, played)
            for index, task in enumerate(results.definitions)
            for levels, played in level_sets(task, results.definitions).items()
            if getattr(evaluation, levels)[index] is None
        ]
        for index, levels, played in missing:
            with self._doing("evaluation", "evaluating"):
                returns = self.games.returns(player(results.tasks[index]), played, levels, episodes, settings.greedy)
            with uninterrupted():
                evaluation.enter(index, levels, returns)
                # Saved before it is reported, so that no logged return can differ from the final results.
                self._checkpoint(now=(index, levels, played) == missing[-1])
        for unreported in results.evaluations[self._reported : results.evaluations.index(evaluation) + 1]:
            for observer in self._observers:
                observer.on_evaluation(results.tasks, unreported)
            self._reported += 1

    def _players(self, kind: str, step: int) -> Callable[[str], TensorDictModuleBase]:
        """The actor that plays each task in one evaluation."""
        begun = self.results.sequence[: -(-step // self.results.steps_per_task)]

        @cache
        def actor(source: int) -> TensorDictModuleBase:
            if kind == "periodic" and source == len(begun):
                return self.agent.actor()
            path = self.out if kind == "final" else stage_file(self.out, source)
            return self.hardware.fastest(load_agent(path, self.hardware.precision)).actor()

        return lambda name: actor(self.method.network_for(name, begun))

    def _report_update(self, stage: int, terms: dict[str, float], returns: torch.Tensor) -> None:
        metrics = {f"train/{term}": value for term, value in terms.items()}
        metrics |= {"train/task": stage, "steps_per_second": self.step / self.results.seconds["training"]}
        if len(returns):
            metrics["train/episode_return"] = returns.mean().item()
        for observer in self._observers:
            observer.on_update(self.step, metrics)

    def _checkpoint(self, now: bool) -> None:
        if not torch.stack([parameter.isfinite().all() for parameter in self.agent.parameters()]).all():
            raise FloatingPointError("Training diverged: the weights are not finite.")
        with self._doing("checkpoints"):
            self.checkpoints.offer(self.state_dict(), now=now)

    def _sum_up(self) -> None:
        self.results = replace(
            self.results,
            **self.method.describe(),
            unadapted=self.method.describe(adapted=False) if self._adapted else None,
            steps_per_second=self.step / self.results.seconds["training"],
            config=asdict(self.config),
        )

    def _task(self, name: str) -> Task:
        return self.results.definitions[self.results.tasks.index(name)]

    @contextmanager
    def _doing(self, phase: str, description: str = "") -> Iterator[None]:
        for observer in self._observers if description else ():
            observer.on_activity(description)
        start = time.perf_counter()
        yield
        self.results.seconds[phase] = self.results.seconds.get(phase, 0) + time.perf_counter() - start
