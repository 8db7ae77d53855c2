"""Every analysis of one finished run, from the files in its folder."""

import math
import textwrap
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from fmal_torchrl.analysis.forgetting_plot import save_forgetting_plot
from fmal_torchrl.analysis.overlays import save_attention_figure, save_clip
from fmal_torchrl.analysis.stage_plots import save_embeddings, save_measures, save_return_matrix
from fmal_torchrl.config.code import TypedCode
from fmal_torchrl.config.schema import RunConfig
from fmal_torchrl.core.files import write_json
from fmal_torchrl.core.seeding import derive_seed, private_random_stream
from fmal_torchrl.envs.games import Games
from fmal_torchrl.envs.tasks import level_sets
from fmal_torchrl.memory.experts import RoutedActor
from fmal_torchrl.memory.recording import annotate, draw_states
from fmal_torchrl.memory.task_memory import TaskMemory
from fmal_torchrl.methods.base import last_training
from fmal_torchrl.methods.names import short_name
from fmal_torchrl.models.agent import Agent, Cnn
from fmal_torchrl.models.policy_file import delivered_file, load_actor, stage_file
from fmal_torchrl.objectives.attention import attention_distance
from fmal_torchrl.results.metrics import Array, linear_cka, map_entropy
from fmal_torchrl.results.results import LEVEL_NAMES, Results
from fmal_torchrl.training.hardware import Hardware

FORMAT_VERSION = 1
_STATES_PER_EPISODE = 4
_STATES_SHOWN = 4
_MOST_PANELS = 8
_MOST_POINTS = 2000


def analyse(out: Path, config: RunConfig, code: TypedCode) -> tuple[dict[int, dict[str, float]], list[str]]:
    """Write ``forgetting.png`` and the folder ``analysis``. Returns the measures by step, and what failed."""
    results, folder, attempts = Results.load(out), out / "analysis", _Attempts()
    results.definitions, network = [*map(code.task, results.definitions)], code.network(config.network)
    metrics: dict[int, dict[str, float]] = {each.step: {} for each in results.evaluations if each.kind != "periodic"}
    stages = ["untrained", *(f"after {task}" for task in results.sequence), *["adapted"] * bool(results.unadapted)]
    with attempts.at("the forgetting picture"):
        save_forgetting_plot(results, f"{short_name(config.method)}, seed {config.seed}", out / "forgetting")
    for name, task in zip(results.tasks, results.definitions, strict=True) if config.analysis.clip_steps else ():
        with attempts.at(f"the clip of {name}"):
            run = _FinishedRun(out, config, results, network)
            policy, path = run.actor(delivered_file(out, name)), folder / f"clips/{name}.gif"
            save_clip(policy, run.games, task, config.analysis.clip_steps, config.eval.greedy, path)
    if not config.analysis.states:
        return metrics, attempts.failures
    with attempts.at("the return matrix"):
        rows = [evaluation.train for evaluation in results.evaluations if evaluation.kind != "periodic"]
        save_return_matrix(stages, results.tasks, np.array(rows[: len(stages)]), folder / "returns")
    with attempts.at("the measures of states"):
        measures = _follow_states(_FinishedRun(out, config, results, network), stages, folder, attempts)
        write_json(folder / "measures.json", FORMAT_VERSION, {"stages": stages, "tasks": _plain(measures)})
        for stage in range(len(stages)):
            # MLflow sorts its charts by name, and these belong after the returns.
            prefix = "states/final_" if stage > len(results.sequence) else "states/"
            metrics[min(stage, len(results.sequence)) * results.steps_per_task] |= {
                f"{prefix}{name}{'_unseen' * (levels == 'unseen')}/{task}": float(values[stage])
                for task, by_levels in measures.items()
                for levels, by_name in by_levels.items()
                for name, values in by_name.items()
            }
    return metrics, attempts.failures


class _Attempts:
    """No figure is worth a run's results, or the other figures."""

    def __init__(self) -> None:
        self.failures: list[str] = []

    @contextmanager
    def at(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures.append(f"Could not make {what}: {type(error).__name__}: {error}")


class _FinishedRun:
    def __init__(self, out: Path, config: RunConfig, results: Results, network: str) -> None:
        self.out, self.config, self.results, self._network = out, config, results, network
        # In the run's own precision, a network that has not changed gives the stored maps exactly.
        self.hardware = Hardware.choose(config.device, results.setup["precision"])
        self.games = Games(
            config.seed, results.setup.get("engine"), self.hardware.device, results.spaces, config.episode_limit
        )
        self.actor = cache(self._load_actor)

    @cached_property
    def memory(self) -> TaskMemory | None:
        return TaskMemory().load(self.out) if (self.out / "memory.safetensors").exists() else None

    def file_playing(self, name: str, stage: int) -> Path:
        """The network that plays a task at a stage. The stage after the last task's is the delivered policy."""
        sequence = self.results.sequence
        if stage > len(sequence):
            return delivered_file(self.out, name)
        if delivered_file(self.out, name) != self.out:  # Each task has a network of its own.
            stage = last_training(name, sequence[:stage]) or (0 if self.config.method == "specialists" else stage)
        return stage_file(self.out, stage)

    def playing(self, name: str, stage: int) -> Any:
        """The one network that plays a task at a stage: behind a router, that task's expert."""
        actor = self.actor(self.file_playing(name, stage))
        return actor.experts[actor.tasks.index(name)] if isinstance(actor, RoutedActor) else actor

    def _load_actor(self, path: Path) -> Any:
        def placed(agent: Agent) -> Agent:
            agent.compute_in(self.hardware.precision)
            return agent.to(self.hardware.device)

        return load_actor(path, placed, self._network)

    def states(self, name: str, levels: str, learned: Any) -> TensorDictBase:
        """Rows of the memory where there are any; otherwise rows that the task's own network plays now."""
        count, results = self.config.analysis.states, self.results
        if levels == "train" and self.memory is not None:
            rows = self.memory[:]
            rows = rows[(rows["task"] == self.memory.tasks.index(name)).nonzero()[:count, 0]]
            return rows if self.memory.maps else annotate(learned, rows, None)
        task = level_sets(results.task(name), results.definitions)[levels]
        purpose, episodes = ("analyse", name, levels), math.ceil(count / _STATES_PER_EPISODE)
        env = self.games.make_for_episodes(task, purpose, episodes)
        with closing(env), private_random_stream(derive_seed(self.config.seed, *purpose)):
            return annotate(learned, draw_states(learned, env, count, episodes), None)


def _follow_states(
    run: _FinishedRun, stages: list[str], folder: Path, attempts: _Attempts
) -> dict[str, dict[str, dict[str, Array]]]:
    """Put the same states of each task through every stage's network. Draws the figures and returns the measures."""
    results = run.results
    # An adaptation that leaves the CNN as it is gets no panel among the embeddings.
    last = [run.playing(results.sequence[-1], stage) for stage in range(len(results.sequence), len(stages))]
    cnns = [next(part for part in actor.modules() if isinstance(part, Cnn)).parameters() for actor in last]
    same_cnn = len(cnns) == 2 and all(map(torch.equal, *cnns, strict=True))
    shown, embedded = _spread(len(stages)), _spread(len(stages) - same_cnn)
    points_per_task = max(2, _MOST_POINTS // (len(embedded) * len(results.tasks)))
    measures: dict[str, dict[str, dict[str, Array]]] = {name: {} for name in results.tasks}
    embeddings = {}
    for name in results.tasks:
        end = len(results.sequence) - results.sequence[::-1].index(name)
        actors = [run.playing(name, stage) for stage in range(len(stages))]
        for levels in level_sets(results.task(name), results.definitions):
            stored = run.states(name, levels, actors[end])
            seen = [annotate(actor, stored.select("pixels", "action"), None, features=True) for actor in actors]
            maps = torch.stack([rows["attention_map"] for rows in seen])
            features = torch.stack([rows["features"] for rows in seen]).flatten(2).float().numpy()
            measures[name][levels] = {
                "drift": np.array([attention_distance(each, stored["attention_map"]).mean() for each in maps]),
                "entropy": np.array([np.ma.masked_invalid(map_entropy(each.numpy())).mean() for each in maps], float),
                "cka": np.array([linear_cka(each, features[end]) for each in features]),
            }
            columns = {"stored map": stored["attention_map"]}
            columns |= {textwrap.fill(f"{stage}: {stages[stage]}", 18): maps[stage] for stage in shown[1:]}
            with attempts.at(f"the attention picture of {name}"):
                save_attention_figure(
                    f"{name}, {LEVEL_NAMES[levels]}" if results.task(name).has_levels else name,
                    stored["pixels"][:_STATES_SHOWN].numpy(),
                    {title: each[:_STATES_SHOWN].numpy() for title, each in columns.items()},
                    folder / f"attention/{name}{'_unseen' * (levels == 'unseen')}",
                )
            if levels == "train":
                embeddings[name] = features[embedded, :points_per_task]
    with attempts.at("the drift picture"):
        save_measures(stages, measures, folder / "drift")
    with attempts.at("the embeddings"):
        save_embeddings([stages[stage] for stage in embedded], embeddings, folder / "embeddings")
    return measures


def _spread(count: int) -> list[int]:
    """At most a figure's worth of stages, with the first and the last two."""
    return [*np.linspace(0, count - 2, min(count, _MOST_PANELS) - 1).round().astype(int).tolist(), count - 1]


def _plain(measures: Any) -> Any:
    if isinstance(measures, dict):
        return {key: _plain(value) for key, value in measures.items()}
    return [None if math.isnan(value) else value for value in measures.tolist()]
