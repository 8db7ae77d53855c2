"""Every option of a run. The defaults are those of ``preset=paper``."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, make_dataclass
from typing import Any

from fmal_torchrl.config.sections import AnalysisConfig, EvalConfig, MemoryConfig, PPOConfig
from fmal_torchrl.core.options import check_options, from_dict, option
from fmal_torchrl.memory.compression import checked_frame_bytes
from fmal_torchrl.methods.own_options import BUILT_IN
from fmal_torchrl.methods.redefined import merge_options
from fmal_torchrl.models.cnns import NETWORKS

LONGEST_SEQUENCE = 10_000
ONE_OFF = ("out", "continue_from", "parent_run", "name", "edited_code")  # These do not carry over to another run.


@dataclass
class _Common:
    preset: str = option("paper", "The settings to start from.")
    method: str = option("fmal", "One of the methods below, several joined by +, or your own as file.py:Class.")
    seed: int = option(0, "Decides the weights, levels and actions.", high=2**32 - 1)
    tasks: list[Any] = option(
        ["starpilot", "bossfight", "coinrun", "bigfish", "plunder"],
        "The sequence. Each is a Procgen game, envpool:ID, gym:ID or file.py:function. The long form is "
        "{game:G,mode:M,num_levels:N,start_level:S} for Procgen, and else {game:G,score_range:[LOW,HIGH],ARGUMENT:A}.",
    )
    mode: str = option(
        "easy", "Mode of Procgen tasks that set none.", choices=("easy", "hard", "extreme", "memory", "exploration")
    )
    num_levels: int = option(200, "Levels of Procgen tasks that set none; 0 for all.")
    start_level: int = option(0, "First level of Procgen tasks that set none.")
    shift_levels: bool = option(False, "Start each task that sets no start_level where the one before ended.")
    cycles: int = option(1, "Times to go through the sequence.", low=1, high=LONGEST_SEQUENCE)
    steps_per_task: int = option(25_000_000, "Environment steps per task, rounded up to whole rollouts.", low=1)
    fresh_outputs: bool = option(True, "Redraw the policy and value layers when the game changes; not in the paper.")
    network: str = option("impala", f"The CNN: {', '.join(NETWORKS)}, or your own as file.py:name.")
    resize: str = option("", "One size for all tasks' frames: 64, HxW or CxHxW.")
    actions: int = option(0, "The least number of actions, to leave room for tasks that are added later.", high=4096)
    episode_limit: int = option(30_000, "Steps at which evaluation and recording cut an episode.", low=1, high=99_999)
    out: str = option("", "The run's folder; by default a new one under runs/. A run that is there resumes.")
    continue_from: str = option("", "A finished run whose tasks begin this one's, or a folder of runs with one.")
    edited_code: str = option(
        "refuse", "Whether a run goes on after your method, network or game was edited.", choices=("refuse", "accept")
    )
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


def _sections_of_methods() -> Any:
    """A dataclass with a section such as ``fam`` for each prefix of the options that built-in methods declare."""
    sections = defaultdict(list)
    for key, spec in BUILT_IN.items():
        section, name = key.split(".")
        sections[section].append((name, type(spec.default), copy.copy(spec)))
    kinds = {section: make_dataclass(section, specs) for section, specs in sections.items()}
    return make_dataclass("Methods", [(name, kind, field(default_factory=kind)) for name, kind in kinds.items()])


_OfMethods: Any = _sections_of_methods()
# The options that tell variants of a method apart, where the others make up the protocol or the setup.
METHOD_SECTIONS = ("memory", *_OfMethods.__dataclass_fields__, "custom")


@dataclass
class RunConfig(_OfMethods, _Common):
    eval: EvalConfig = field(default_factory=EvalConfig)
    analysis: AnalysisConfig = field(default_factory=AnalysisConfig)
    custom: dict[str, Any] = field(default_factory=dict)  # The options of a user's own methods.
    code: dict[str, str] = field(default_factory=dict)  # The fingerprints of a user's methods, network and games.

    @classmethod
    def stored(cls, values: Mapping[str, Any]) -> RunConfig:
        """From the ``asdict`` of this release or an earlier one."""
        return from_dict(cls, {**values, "consolidate": merge_options(values.get("consolidate", {}))})

    def check(self) -> None:
        """Refuse impossible values, and bring words to lower case."""
        check_options(self)
        checked_frame_bytes("memory.frame_bytes", self.memory.frame_bytes)
        if self.cycles * len(self.tasks) > LONGEST_SEQUENCE:
            raise ValueError(f"cycles x tasks must be at most {LONGEST_SEQUENCE}, not {self.cycles * len(self.tasks)}.")
        if 0 < self.ppo.anneal_steps < self.steps_per_task:
            raise ValueError("ppo.anneal_steps must be at least steps_per_task, or a task would end at a rate of zero.")
        if 2 * self.ppo.minibatches > self.ppo.rollout_size:
            raise ValueError(
                f"ppo.minibatches must be at most {self.ppo.rollout_size // 2}, half of ppo.num_envs x "
                "ppo.rollout_steps: normalising advantages takes two samples."
            )

    @property
    def rollouts_per_task(self) -> int:
        return -(-self.steps_per_task // self.ppo.rollout_size)
