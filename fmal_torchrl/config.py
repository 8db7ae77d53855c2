"""Every option of a run. The defaults are those of ``preset=paper``."""

import math
from collections.abc import Iterator
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Any

from fmal_torchrl.checks import choice, real_number, whole_number
from fmal_torchrl.memory.task_memory import DEFAULT_PER_TASK
from fmal_torchrl.objectives.feature_attention import DEFAULT_ALPHA


def option(default: Any, meaning: str, *, low: float = 0, high: float = math.inf, choices: Any = ()) -> Any:
    """A field with its line of help, and the bounds of a number or the choices of a word."""
    metadata = {"meaning": meaning, "low": low, "high": high, "choices": choices}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class PPOConfig:
    num_envs: int = option(64, "Games played side by side.", low=1, high=4096)
    rollout_steps: int = option(256, "Steps of each game between updates.", low=1)
    epochs: int = option(3, "Passes over each rollout.", low=1)
    minibatches: int = option(8, "Optimiser steps per pass.", low=1)
    lr: float = option(5e-4, "Adam's learning rate.", high=1)
    gamma: float = option(0.999, "Discount.", high=1)
    gae_lambda: float = option(0.95, "GAE's lambda.", high=1)
    clip: float = option(0.2, "Clipping range of the policy and the value.", low=1e-6, high=0.999)
    entropy_coeff: float = option(0.01, "Weight of the entropy bonus.")
    value_coeff: float = option(0.5, "Weight of half the squared value error.", low=1e-6)
    max_grad_norm: float = option(0.5, "The gradient is clipped to this norm.", low=1e-6)

    @property
    def rollout_size(self) -> int:
        return self.num_envs * self.rollout_steps


@dataclass
class FAMConfig:
    alpha: float = option(DEFAULT_ALPHA, "Weight of the FAM loss; 0 leaves logit matching alone.")
    p: float = option(1.0, "Norm of the distance between maps.", low=1)
    batch_size: int = option(64, "Stored states replayed per optimiser step.", low=1)


@dataclass
class MemoryConfig:
    per_task: int = option(DEFAULT_PER_TASK, "States kept of each task, at 12.6 kB each.", low=1)
    total: int = option(0, "If not 0, states that all tasks share, in place of per_task.")
    episodes: int = option(512, "Least number of episodes that a task's states are drawn from.", low=1)


@dataclass
class AdaptConfig:
    steps: int = option(2000, "Adam steps of logit matching.", low=1)
    batch_size: int = option(256, "Stored states per step.", low=1)
    lr: float = option(1e-3, "First learning rate, which falls to zero along a cosine.", high=1)


@dataclass
class EvalConfig:
    episodes: int = option(128, "Episodes per task and set of levels, before training and after a task.", low=2)
    every: int = option(1_000_000, "Steps between evaluations within a task; 0 for none.")
    periodic_episodes: int = option(32, "Episodes per task and set of levels in those evaluations.", low=2)
    greedy: bool = option(False, "Take the likeliest action instead of sampling one.")


@dataclass
class RunConfig:
    preset: str = option("paper", "The settings to start from.")
    method: str = option("fmal", "The continual-learning method.", choices=("fmal", "finetune"))
    seed: int = option(0, "Decides the weights, levels and actions.", high=2**32 - 1)
    tasks: list[Any] = option(
        ["starpilot", "bossfight", "coinrun", "bigfish", "plunder"],
        "The sequence. Each is a game, or {game:G,mode:M,num_levels:N,start_level:S} with any of the last three.",
    )
    mode: str = option(
        "easy", "Mode of tasks that set none.", choices=("easy", "hard", "extreme", "memory", "exploration")
    )
    num_levels: int = option(200, "Levels of tasks that set none; 0 for all.")
    start_level: int = option(0, "First level of tasks that set none.")
    shift_levels: bool = option(False, "Start each task that sets no start_level where the one before ended.")
    cycles: int = option(1, "Times to go through the sequence.", low=1, high=10_000)
    steps_per_task: int = option(25_000_000, "Environment steps per task, rounded up to whole rollouts.", low=1)
    fresh_outputs: bool = option(True, "Redraw the policy and value layers when the game changes; not in the paper.")
    network: str = option("impala", "The CNN.", choices=("impala", "small"))
    out: str = option("", "A new or empty folder for the results; by default a new one under runs/.")
    experiment: str = option("fmal", "The MLflow experiment.")
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")
    precision: str = option(
        "auto",
        "Of the CNN and hidden layer; auto is bf16 where it is fast.",
        choices=("auto", "float32", "bf16"),
    )
    threads: int = option(0, "CPU threads; 0 leaves torch's choice.", high=1024)
    engine: str = option("auto", "The build of Procgen.", choices=("auto", "envpool", "openai"))
    ppo: PPOConfig = field(default_factory=PPOConfig)
    fam: FAMConfig = field(default_factory=FAMConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    adapt: AdaptConfig = field(default_factory=AdaptConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)

    def check(self) -> None:
        """Refuse impossible values, and bring words to lower case."""
        for key, spec, owner in options(self):
            value, bounds = getattr(owner, spec.name), (spec.metadata["low"], spec.metadata["high"])
            if spec.metadata["choices"]:
                setattr(owner, spec.name, choice(key, value, spec.metadata["choices"]))
            elif spec.type is int:
                setattr(owner, spec.name, whole_number(key, value, *bounds))
            elif spec.type is float:
                real_number(key, value, *bounds)
        if 2 * self.ppo.minibatches > self.ppo.rollout_size:
            raise ValueError(
                f"ppo.minibatches must be at most {self.ppo.rollout_size // 2}, half of ppo.num_envs x "
                "ppo.rollout_steps: normalising advantages takes two samples."
            )

    @property
    def rollouts_per_task(self) -> int:
        return -(-self.steps_per_task // self.ppo.rollout_size)


def options(config: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any], Any]]:
    """Each option's dotted name, its field, and the dataclass that holds its value."""
    for spec in fields(config):
        if is_dataclass(value := getattr(config, spec.name)):
            yield from options(value, f"{prefix}{spec.name}.")
        else:
            yield prefix + spec.name, spec, config


def flatten(config: RunConfig) -> dict[str, Any]:
    """The values of all options by dotted name."""
    return {key: getattr(owner, spec.name) for key, spec, owner in options(config)}
