"""The groups of options that belong to no one method."""

from dataclasses import dataclass, field

from fmal_torchrl.core.options import LARGEST_BATCH, MOST_EPISODES, option
from fmal_torchrl.memory.task_memory import SELECTIONS

# Every task is played after every task, so evaluation grows with the square of their number.
MANY_TASKS = 8


@dataclass
class PPOConfig:
    num_envs: int = option(64, "Games played side by side.", low=1, high=4096)
    rollout_steps: int = option(256, "Steps of each game between updates.", low=1, high=LARGEST_BATCH)
    epochs: int = option(3, "Passes over each rollout.", low=1)
    minibatches: int = option(8, "Optimiser steps per pass.", low=1)
    lr: float = option(5e-4, "Adam's learning rate.", high=1)
    anneal_steps: int = option(0, "If not 0, the rates fall linearly to zero over this many steps of each task.")
    muon_lr: float = option(0.0, "If not 0, Muon steps the CNN's and hidden layer's weights at this rate.", high=1)
    gamma: float = option(0.999, "Discount.", high=1)
    scale_rewards: bool = option(True, "Divide rewards by the running deviation of the discounted return.")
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
    frame_bytes: int = option(0, "Keep each frame as a lossy image of this size; 0 keeps it exact.", high=8192)
    selection: str = option("even", "Which states to keep; coverage thins a larger even draw.", choices=SELECTIONS)


@dataclass
class EvalConfig:
    episodes: int = option(
        128, "Episodes per task and set of levels, before training and after a task.", low=2, high=MOST_EPISODES
    )
    every: int = option(1_000_000, "Steps between evaluations within a task; 0 for none.")
    periodic_episodes: int = option(
        32,
        "Episodes in those evaluations, and wherever eval.in_full spares them.",
        low=2,
        high=MOST_EPISODES,
    )
    in_full: str = option(
        "auto",
        f"The returns that get eval.episodes. auto is all, or with over {MANY_TASKS} tasks those that a metric reads. "
        "score is those that the specialist score and the shares of peaks read, on unseen levels if a task has any.",
        choices=("auto", "score"),
    )
    greedy: bool = option(False, "Take the likeliest action instead of sampling one.")


@dataclass
class AnalysisConfig:
    states: int = option(64, "States per task and set of levels to analyse; 0 for no analysis.", high=1024)
    clip_steps: int = option(150, "Length of each task's clip; 0 for none.", high=5000)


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
