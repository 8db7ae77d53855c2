"""Every option of a run. The defaults are those of ``preset=paper``."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Any

from fmal_torchrl.checks import choice, real_number, whole_number
from fmal_torchrl.memory.compression import checked_frame_bytes
from fmal_torchrl.memory.task_memory import SELECTIONS
from fmal_torchrl.objectives import ewc, feature_attention, feature_matching
from fmal_torchrl.objectives.clear import DEFAULT_POLICY_CLONING

EXACT_FRAME_BYTES = 3 * 64 * 64
MOST_EPISODES, LARGEST_BATCH, LONGEST_SEQUENCE = 100_000, 65_536, 10_000


def option(default: Any, meaning: str, *, low: float = 0, high: float = math.inf, choices: Any = ()) -> Any:
    """A field with its line of help, and the bounds of a number or the choices of a word."""
    metadata = {"meaning": meaning, "low": low, "high": high, "choices": choices}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class PPOConfig:
    num_envs: int = option(64, "Games played side by side.", low=1, high=4096)
    rollout_steps: int = option(256, "Steps of each game between updates.", low=1, high=LARGEST_BATCH)
    epochs: int = option(3, "Passes over each rollout.", low=1)
    minibatches: int = option(8, "Optimiser steps per pass.", low=1)
    lr: float = option(5e-4, "Adam's learning rate.", high=1)
    muon_lr: float = option(0.0, "If not 0, Muon steps the CNN's and hidden layer's weights at this rate.", high=1)
    gamma: float = option(0.999, "Discount.", high=1)
    reward_gamma: float = option(0.99, "Discount of the return whose deviation scales the rewards.", high=1)
    gae_lambda: float = option(0.95, "GAE's lambda.", high=1)
    clip: float = option(0.2, "Clipping range of the policy and the value.", low=1e-6, high=0.999)
    entropy_coeff: float = option(0.01, "Weight of the entropy bonus.")
    value_coeff: float = option(0.5, "Weight of half the squared value error.", low=1e-6)
    max_grad_norm: float = option(0.5, "The gradient is clipped to this norm.", low=1e-6)

    @property
    def rollout_size(self) -> int:
        return self.num_envs * self.rollout_steps


@dataclass
class MemoryConfig:
    budget: int = option(128_000_000, "Bytes that a method may keep of all tasks together, as in 50MB.", low=1)
    episodes: int = option(
        512, "Least number of episodes that a task's states are drawn from.", low=1, high=MOST_EPISODES
    )
    batch_size: int = option(64, "Stored states replayed per optimiser step and term.", low=1, high=LARGEST_BATCH)
    frame_bytes: int = option(0, "Keep each frame as a lossy WebP of this size; 0 keeps it exact.", high=8192)
    selection: str = option("even", "Which states to keep; coverage thins a larger even draw.", choices=SELECTIONS)

    @property
    def bytes_per_frame(self) -> int:
        return self.frame_bytes or EXACT_FRAME_BYTES


@dataclass
class FAMConfig:
    alpha: float = option(feature_attention.DEFAULT_ALPHA, "Weight of the FAM loss.")
    p: float = option(1.0, "Norm of the distance between maps.", low=1)


@dataclass
class FMConfig:
    alpha: float = option(feature_matching.DEFAULT_ALPHA, "Weight of the feature-matching loss.")
    p: float = option(1.0, "Norm of the distance between features.", low=1)


@dataclass
class DistillConfig:
    alpha: float = option(0.1, "Weight of the KL divergence from the stored policy.")


@dataclass
class DERConfig:
    alpha: float = option(0.1, "Weight of the mean squared error to the stored logits.")


@dataclass
class CLEARConfig:
    unroll: int = option(20, "Transitions of a stored unroll.", low=1, high=LARGEST_BATCH)
    replay_ratio: float = option(1.0, "Replayed transitions per new one in an optimiser step.", low=1e-6, high=16)
    policy_cloning: float = option(DEFAULT_POLICY_CLONING, "Weight of the KL divergence from the stored policy.")
    value_cloning: float = option(0.005, "Weight of the squared difference to the stored value.")


@dataclass
class EWCConfig:
    alpha: float = option(ewc.DEFAULT_ALPHA, "Weight of half the Fisher-weighted squared change in the weights.")
    samples: int = option(1024, "States that a task's Fisher is averaged over.", low=1, high=100_000)
    decay: float = option(0.99, "For online_ewc, the factor on older Fishers at each task.", high=1)


@dataclass
class AdaptConfig:
    steps: int = option(2000, "Adam steps of logit matching.", low=1)
    batch_size: int = option(256, "Stored states per step.", low=1, high=LARGEST_BATCH)
    lr: float = option(1e-3, "First learning rate, which falls to zero along a cosine.", high=1)


@dataclass
class ConsolidateConfig:
    teacher_share: float = option(0.5, "Most of the budget that compressed old networks may take.", high=0.9)
    states: int = option(8192, "States of the last task, played for this step and not kept.", low=1, high=65_536)
    steps: int = option(2500, "AdamW steps.", low=1)
    batch_size: int = option(
        24, "States of each task per step; a teacher adds twice as many collages.", low=1, high=LARGEST_BATCH
    )
    lr: float = option(3e-3, "First learning rate, which falls to zero along a cosine.", high=1)
    weight_decay: float = option(0.1, "AdamW's weight decay.")


@dataclass
class EvalConfig:
    episodes: int = option(
        128, "Episodes per task and set of levels, before training and after a task.", low=2, high=MOST_EPISODES
    )
    every: int = option(1_000_000, "Steps between evaluations within a task; 0 for none.")
    periodic_episodes: int = option(
        32, "Episodes per task and set of levels in those evaluations.", low=2, high=MOST_EPISODES
    )
    greedy: bool = option(False, "Take the likeliest action instead of sampling one.")


@dataclass
class AnalysisConfig:
    states: int = option(64, "States per task and set of levels to analyse; 0 for no analysis.", high=1024)
    clip_steps: int = option(150, "Length of each task's clip; 0 for none.", high=5000)


@dataclass
class RunConfig:
    preset: str = option("paper", "The settings to start from.")
    method: str = option("fmal", "One of the methods below, several joined by +, or your own as file.py:Class.")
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
    cycles: int = option(1, "Times to go through the sequence.", low=1, high=LONGEST_SEQUENCE)
    steps_per_task: int = option(25_000_000, "Environment steps per task, rounded up to whole rollouts.", low=1)
    fresh_outputs: bool = option(True, "Redraw the policy and value layers when the game changes; not in the paper.")
    network: str = option("impala", "The CNN.", choices=("impala", "small"))
    out: str = option("", "The run's folder; by default a new one under runs/. A run that is there resumes.")
    continue_from: str = option("", "A finished run whose tasks begin this one's, or a folder of runs with one.")
    checkpoint_minutes: float = option(3.0, "The longest time between checkpoints.")
    experiment: str = option("fmal", "The MLflow experiment.")
    name: str = option("", "The run's name in MLflow; by default its seed, method and preset.")
    parent_run: str = option("", "The ID of an MLflow run to nest this one under; a sweep sets it.")
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")
    precision: str = option(
        "auto",
        "Of the CNN and hidden layer; auto is bf16 where it is fast.",
        choices=("auto", "float32", "bf16"),
    )
    compile: str = option(
        "none",
        "torch.compile's mode for the loss; reduce-overhead adds CUDA graphs.",
        choices=("none", "default", "reduce-overhead"),
    )
    threads: int = option(0, "CPU threads; 0 leaves torch's choice.", high=1024)
    engine: str = option("auto", "The build of Procgen.", choices=("auto", "envpool", "openai"))
    ppo: PPOConfig = field(default_factory=PPOConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    fam: FAMConfig = field(default_factory=FAMConfig)
    fm: FMConfig = field(default_factory=FMConfig)
    distill: DistillConfig = field(default_factory=DistillConfig)
    der: DERConfig = field(default_factory=DERConfig)
    clear: CLEARConfig = field(default_factory=CLEARConfig)
    ewc: EWCConfig = field(default_factory=EWCConfig)
    adapt: AdaptConfig = field(default_factory=AdaptConfig)
    consolidate: ConsolidateConfig = field(default_factory=ConsolidateConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    analysis: AnalysisConfig = field(default_factory=AnalysisConfig)
    custom: dict[str, Any] = field(default_factory=dict)  # The options of a user's own method.

    def check(self) -> None:
        """Refuse impossible values, and bring words to lower case."""
        check_options(self)
        checked_frame_bytes("memory.frame_bytes", self.memory.frame_bytes)
        if self.cycles * len(self.tasks) > LONGEST_SEQUENCE:
            raise ValueError(f"cycles x tasks must be at most {LONGEST_SEQUENCE}, not {self.cycles * len(self.tasks)}.")
        if 2 * self.ppo.minibatches > self.ppo.rollout_size:
            raise ValueError(
                f"ppo.minibatches must be at most {self.ppo.rollout_size // 2}, half of ppo.num_envs x "
                "ppo.rollout_steps: normalising advantages takes two samples."
            )

    @property
    def rollouts_per_task(self) -> int:
        return -(-self.steps_per_task // self.ppo.rollout_size)


# The options that tell variants of a method apart, where the others make up the protocol or the setup.
METHOD_SECTIONS = ("memory", "fam", "fm", "distill", "der", "clear", "ewc", "adapt", "consolidate", "custom")


@dataclass
class SlurmConfig:
    partition: str = option("", "The partition; by default the cluster's own.")
    minutes: int = option(1440, "The time limit, after which a run is requeued and resumes.", low=3)
    cpus: int = option(4, "CPUs per run.", low=1)
    gpus: int = option(0, "GPUs per run.", high=1)
    memory_gb: int = option(16, "RAM per run.", low=1)
    flags: str = option("", "More flags for sbatch, as in '-A lab --qos=long'.")


@dataclass
class LaunchConfig:
    launcher: str = option("local", "Where a sweep's runs go.", choices=("local", "slurm"))
    jobs: int = option(0, "Runs at a time; 0 is one per GPU, or as many as cores and RAM allow, or all on Slurm.")
    slurm: SlurmConfig = field(default_factory=SlurmConfig)


def options(config: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any], Any]]:
    """Each option's dotted name, its field, and the dataclass that holds its value."""
    for spec in fields(config):
        if is_dataclass(value := getattr(config, spec.name)):
            yield from options(value, f"{prefix}{spec.name}.")
        elif spec.metadata:
            yield prefix + spec.name, spec, config


def check_options(config: Any) -> None:
    for key, spec, owner in options(config):
        value, bounds = getattr(owner, spec.name), (spec.metadata["low"], spec.metadata["high"])
        if spec.metadata["choices"]:
            setattr(owner, spec.name, choice(key, value, spec.metadata["choices"]))
        elif spec.type is int:
            setattr(owner, spec.name, whole_number(key, value, *bounds))
        elif spec.type is float:
            real_number(key, value, *bounds)


def flatten(config: RunConfig) -> dict[str, Any]:
    """The values of all options by dotted name."""
    values = {key: getattr(owner, spec.name) for key, spec, owner in options(config)}
    return values | {f"custom.{name}": value for name, value in config.custom.items()}


def from_dict(kind: Any, values: Mapping[str, Any]) -> Any:
    """Undo ``asdict``. Options that ``values`` lacks take their defaults."""
    sections = {spec.name: spec.type for spec in fields(kind) if is_dataclass(spec.type)}
    return kind(**{key: from_dict(sections[key], item) if key in sections else item for key, item in values.items()})
