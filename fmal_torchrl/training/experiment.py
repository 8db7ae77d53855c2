"""Putting a run together from its options."""

from dataclasses import dataclass
from pathlib import Path

from fmal_torchrl.config.schema import RunConfig
from fmal_torchrl.config.sequence import plan_sequence
from fmal_torchrl.core.seeding import derive_seed, seed_all
from fmal_torchrl.envs.fitting_in import common_spaces
from fmal_torchrl.envs.games import Games, spaces_of
from fmal_torchrl.envs.procgen.engines import engine_name
from fmal_torchrl.methods.combination import Combination
from fmal_torchrl.models.agent import Agent
from fmal_torchrl.results.results import Results, Setup
from fmal_torchrl.training.checkpoints import Checkpoints
from fmal_torchrl.training.evaluator import Evaluator
from fmal_torchrl.training.hardware import Hardware
from fmal_torchrl.training.state import RunState


@dataclass(frozen=True)
class Experiment:
    config: RunConfig
    hardware: Hardware
    games: Games
    state: RunState
    evaluator: Evaluator


def assemble(config: RunConfig, begun_with: Setup | None = None) -> Experiment:
    """This checks the hardware, games, network and method, and writes nothing.

    ``begun_with`` is the setup of a run that goes on: a precision or engine of ``auto`` stays as it was.
    """
    config.check()
    begun_with, sequence, out = begun_with or {}, plan_sequence(config), Path(config.out).expanduser()
    tasks = dict(sequence)
    precision = begun_with.get("precision", "auto") if config.precision == "auto" else config.precision
    hardware = Hardware.choose(config.device, precision, config.compile)
    has_procgen = any(task.has_levels for task in tasks.values())
    engine = engine_name(config.engine, begun_with.get("engine", "envpool")) if has_procgen else None
    spaces = common_spaces(spaces_of(tasks, engine), config.resize, config.actions)
    seed_all(derive_seed(config.seed, "weights"))
    agent = hardware.placed(Agent(config.network, spaces), config.method)
    steps_per_task = config.rollouts_per_task * config.ppo.rollout_size
    results = Results(list(tasks), [name for name, _ in sequence], list(tasks.values()), steps_per_task, spaces=spaces)
    games = Games(config.seed, engine, hardware.device, spaces, config.episode_limit, results.cut_episodes)
    method, checkpoints = Combination(config, agent, len(tasks)), Checkpoints(out, 60 * config.checkpoint_minutes)
    state = RunState(out, agent, method, results, checkpoints)
    return Experiment(config, hardware, games, state, Evaluator(state, games, config.eval))
