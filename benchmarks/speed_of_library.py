"""The parts of speed.py that call the library in this process."""

import contextlib
import io
import runpy
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDictBase
from timing import Comparison, Setup, milliseconds
from torchrl.objectives import LossModule

from fmal_torchrl import FeatureAttentionLoss, FMALLoss, TaskMemory, adapt_policy
from fmal_torchrl.config.sections import MemoryConfig, PPOConfig
from fmal_torchrl.core.modules import fixed_weights
from fmal_torchrl.envs import ScaleReward, make_procgen
from fmal_torchrl.envs.procgen.engines import SPACES
from fmal_torchrl.envs.procgen.task import ProcgenTask
from fmal_torchrl.models.agent import Agent
from fmal_torchrl.training.hardware import Hardware
from fmal_torchrl.training.optimizer import AgentOptimizer
from fmal_torchrl.training.ppo import make_ppo_loss, optimise
from fmal_torchrl.training.rollouts import collect_rollouts

GAME, REPLAYED = "starpilot", MemoryConfig().batch_size


def rollouts_of(agent: Agent, hardware: Hardware, config: PPOConfig) -> Iterator[TensorDictBase]:
    env = make_procgen(GAME, num_envs=config.num_envs, device=hardware.device)
    return (rollout for rollout, _ in collect_rollouts(agent, env, ScaleReward(), config, 10**6))


def optimiser_steps(hardware: Hardware, network: str, samples: int) -> dict[str, Callable[[], object]]:
    """One step of the recipe on a minibatch of real frames, with PPO and with FMAL."""
    config = PPOConfig(rollout_steps=samples // 64, epochs=1, minibatches=1, lr=1e-5)
    agent, memory = hardware.fastest(Agent(network, SPACES, hardware.precision)), TaskMemory(samples)
    minibatch = next(rollouts_of(agent, hardware, config))
    memory.add_task(Agent(network, SPACES).actor(), minibatch, "old")
    ppo = make_ppo_loss(agent, config)
    ppo, fmal = hardware.compiled(ppo, FMALLoss(ppo, FeatureAttentionLoss(agent.actor()), memory, batch_size=REPLAYED))
    rest = (AgentOptimizer(agent, config), minibatch, config, hardware.chunk_size(network))
    return {"PPO": partial(optimise, ppo, ppo, *rest), "FMAL": partial(optimise, ppo, fmal, *rest)}


def overhead(name: str, times: dict[str, list[float]], samples: int) -> Iterator[Comparison]:
    """A replayed state's cost is the difference of two neighbouring steps, so its range is wide."""
    ppo, fmal = np.array(times["PPO"]), np.array(times["FMAL"])
    yield Comparison(f"FMAL step, {name}, {samples:,} samples", times["FMAL"], "PPO step", times["PPO"], "ms")
    if samples < 2048:  # In a small step, the optimiser's fixed cost would pass for the samples'.
        return
    replayed, sample = ((1000 * each).round(1).tolist() for each in ((fmal - ppo) / REPLAYED, ppo / samples))
    yield Comparison("A replayed state in it", replayed, "A PPO sample", sample, "µs")


def update(setup: Setup) -> Iterator[Comparison]:
    for network, samples in (("impala", 2048), ("impala", 256), ("small", 256)):
        steps = optimiser_steps(Hardware.choose(setup.device), network, samples)
        yield from overhead(f"`{network}`", milliseconds(steps, 3 * setup.repeats * (1 + 1024 // samples)), samples)


def compiled(setup: Setup) -> Iterator[Comparison]:
    eager = Hardware.choose(setup.device)
    for mode in ("default", "reduce-overhead") if setup.device == "cuda" else ("default",):
        ours, peers = (optimiser_steps(each, "impala", 2048) for each in (replace(eager, compile=mode), eager))
        for name in ours:
            for _ in range(2):  # CUDA graphs are recorded on the second call.
                ours[name]()
            times = milliseconds({"ours": ours[name], "peer": peers[name]}, 3 * setup.repeats)
            yield Comparison(f"{name} step, `compile={mode}`", times["ours"], "`compile=none`", times["peer"], "ms")


def composed(setup: Setup) -> Iterator[Comparison]:
    """The networks, loss and samples of recipes/compose_loss.py, which runs on the CPU, in its own inner loop."""
    if setup.device != "cpu":
        return
    sys.argv[1:] = ["--games", GAME, "--steps-per-task", "1", "--adapt-steps", "1"]
    with contextlib.redirect_stdout(io.StringIO()):
        script = runpy.run_path(str(Path(__file__).parents[1] / "recipes/compose_loss.py"))
    fmal, samples, optimizer = script["loss"], script["samples"], script["optimizer"]
    fmal.current_task = "next"

    def step(loss: LossModule, size: int) -> None:
        terms = loss(samples[torch.randperm(len(samples))[:size]])
        optimizer.zero_grad()
        sum(value for name, value in terms.items() if name.startswith("loss")).backward()
        torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
        optimizer.step()

    for size in (2048, 256):
        steps = {"PPO": partial(step, fmal.rl_loss, size), "FMAL": partial(step, fmal, size)}
        yield from overhead("`compose_loss.py`", milliseconds(steps, 15 * setup.repeats), size)


def collection(setup: Setup) -> Iterator[Comparison]:
    hardware = Hardware.choose(setup.device)
    for network in ("impala", "small"):
        agent = hardware.fastest(Agent(network, SPACES, hardware.precision))
        for games in (64, 256):
            config = PPOConfig(num_envs=games, rollout_steps=64)
            loops = {"ours": rollouts_of(agent, hardware, config), "bare": bare_rollouts(agent, hardware, config)}
            times = milliseconds({name: partial(next, loop) for name, loop in loops.items()}, 2 * setup.repeats)
            work = f"Collecting 64 steps of {games} games, `{network}`"
            yield Comparison(work, times["ours"], "A bare loop", times["bare"], "ms")


def bare_rollouts(agent: Agent, hardware: Hardware, config: PPOConfig) -> Iterator[None]:
    """The engine and the network, with sampled actions and resets. It stores nothing."""
    games = np.arange(config.num_envs)
    engine = ProcgenTask(GAME).open(games.tolist(), None, True)
    frames, _ = engine.reset(games)
    while True:
        with fixed_weights(hardware.device):
            for _ in range(config.rollout_steps):
                hidden = agent.hidden(agent.cnn(torch.from_numpy(frames).to(hardware.device)))
                agent.value_output(hidden)
                actions = agent.policy_output(hidden).softmax(1).multinomial(1)[:, 0]
                frames, _, ended, *_ = engine.step(games, actions.cpu().numpy())
                if ended.any():
                    frames[ended], _ = engine.reset(games[ended])
        yield


def memory(setup: Setup) -> Iterator[Comparison]:
    """One task of the default size and of ten times that, from ten times the episodes."""
    hardware = Hardware.choose(setup.device)
    actor = Agent("small", SPACES, hardware.precision).to(hardware.device).actor()
    env = make_procgen(GAME, num_envs=64, device=hardware.device)
    memories = {"large": TaskMemory(10 * TaskMemory().per_task), "default": TaskMemory()}
    with tempfile.TemporaryDirectory() as folder:
        works: dict[str, Callable[[TaskMemory], object]] = {
            "Recording": lambda each: each.record(actor, env, GAME, episodes=each.per_task // 32),
            "Sampling 100 batches": lambda each: [each.sample(REPLAYED).shape for _ in range(100)],
            "Saving": lambda each: each.save(f"{folder}/{len(each)}.safetensors"),
            "Loading": lambda each: TaskMemory().load(f"{folder}/{len(each)}.safetensors"),
            "Adapting for 200 steps": lambda each: adapt_policy(actor, each, steps=200),
        }
        for name, work in works.items():
            times = milliseconds({size: partial(work, each) for size, each in memories.items()}, setup.repeats)
            yield Comparison(f"{name}, 20,480 states", times["large"], "2,048 states", times["default"], "ms")
