"""The parts of speed.py that train beside other libraries, on the same network and PPO settings.

Each run has a new process, so that both sides pay for loading their kernels.
"""

import shlex
from collections.abc import Iterator
from pathlib import Path

import torch
from timing import Comparison, Setup, milliseconds, ours, rates, training_runs
from torch.utils.flop_counter import FlopCounterMode

from fmal_torchrl.config.sections import PPOConfig
from fmal_torchrl.envs.procgen.engines import SPACES
from fmal_torchrl.models.agent import Agent
from fmal_torchrl.training.hardware import Hardware

_SCRIPTS = Path(__file__).resolve().parent / "peers"
_TUNED = f"env MALLOC_MMAP_THRESHOLD_={1 << 32} MALLOC_TRIM_THRESHOLD_={1 << 33}"
_AVX2 = "env ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2 MKL_ENABLE_INSTRUCTIONS=AVX2"
_PEERS = {
    "PufferLib": "puffer",
    "rl_games": "rl_games",
    "Sample Factory": "sample_factory",
    "Stable-Baselines3": "sb3",
}
# A quarter of OpenAI's rollout, with the same minibatches and so the same work per step.
_STEPS = 4096
_PAPER = f"preset=paper tasks=[starpilot] num_levels=0 ppo.rollout_steps=64 ppo.minibatches=2 steps_per_task={_STEPS}"
_CLEANRL = f"--env-id starpilot --num-steps 64 --num-minibatches 2 --total-timesteps {_STEPS}"


def procgen(setup: Setup) -> Iterator[Comparison]:
    hardware = Hardware.choose("cpu")
    precisions = ("bf16", "float32") if hardware.precision == torch.bfloat16 else ("float32",)
    works = {name: ours(f"{_PAPER} device=cpu precision={name}") for name in precisions} | _on_procgen(setup)
    if "bf16" in precisions:
        works["PufferLib, bf16 network"] = f"{works['PufferLib']} --bf16"
    runs = training_runs(works, setup.repeats)
    speeds, peaks = ({name: [each[index] for each in runs[name]] for name in runs} for index in (0, 1))
    for name in precisions:
        peers = (peer for peer in works if peer not in precisions and (name == "bf16" or "bf16" not in peer))
        yield from (Comparison(f"`paper`, {name}", speeds[name], peer, speeds[peer], "steps/s") for peer in peers)
    best = precisions[0]
    yield Comparison(f"`paper`, {best}", speeds[best], "Matrix-multiply limit", _step_limits(hardware), "steps/s")
    yield Comparison("Peak RAM of that training", peaks[best], "CleanRL", peaks["CleanRL"], "GB")


def avx2(setup: Setup) -> Iterator[Comparison]:
    peers = {name: words for name, words in _on_procgen(setup).items() if name.startswith(("CleanRL", "PufferLib"))}
    works = {"ours": ours(f"{_PAPER} device=cpu")} | peers
    speeds = rates({name: f"{_AVX2} {words}" for name, words in works.items()}, setup.repeats)
    return (Comparison("`paper`, held to AVX2", speeds["ours"], name, speeds[name], "steps/s") for name in peers)


def other_games(setup: Setup) -> Iterator[Comparison]:
    atari = f"{_TUNED} {_cleanrl(setup, 'ppo_atari_envpool')} --env-id Breakout-v5 --total-timesteps 4096"
    pairs = {
        "Atari": ("preset=atari tasks=[envpool:Breakout-v5] cycles=1 steps_per_task=4096", "CleanRL, tuned", atari),
        "MiniGrid": (
            "preset=minigrid tasks=[envpool:MiniGrid-DoorKey-5x5-v0] steps_per_task=24576",
            "Stable-Baselines3",
            f"{_peer(setup, 'sb3')} --work minigrid --total-timesteps 24576",
        ),
        "A game in Python": (
            f"preset=demo {_own('tasks=[{}:Rain]')} steps_per_task=16384",
            "Stable-Baselines3",
            f"{_peer(setup, 'sb3')} --work gym --total-timesteps 16384",
        ),
    }
    for name, (words, peer, command) in pairs.items():
        speeds = rates({"ours": ours(f"{words} device=cpu"), "peer": command}, setup.repeats)
        yield Comparison(f"{name}, {precision()}", speeds["ours"], peer, speeds["peer"], "steps/s")


def own_code(setup: Setup) -> Iterator[Comparison]:
    method = shlex.quote(f"method={_SCRIPTS.parents[1]}/recipes/custom_method.py:AnchorCnn")
    words = f"{_PAPER} device={setup.device}"
    speeds = rates(
        {"own": ours(f"{words} {_own('network={}:impala')} {method}"), "built in": ours(words)}, setup.repeats
    )
    yield Comparison(
        "A user's IMPALA CNN and method", speeds["own"], "The built-in ones", speeds["built in"], "steps/s"
    )


def presets(setup: Setup) -> Iterator[Comparison]:
    """Runs that are long enough for a GPU."""
    steps = 12 * PPOConfig().rollout_size
    works = {
        name: ours(f"preset={name} tasks=[starpilot] num_levels=0 steps_per_task={steps} device={setup.device}")
        for name in ("paper", "fast")
    }
    if setup.cleanrl:
        works["CleanRL"] = f"{setup.cleanrl} --env-id starpilot --total-timesteps {steps}"
    speeds = rates(works, setup.repeats)
    for name, peer in (("paper", "CleanRL"), ("fast", "paper")):
        if peer in speeds:
            yield Comparison(f"`{name}`", speeds[name], peer, speeds[peer], "steps/s")


def precision() -> str:
    """Our default on this processor. The peers' is float32."""
    return "bf16" if Hardware.choose("cpu").precision == torch.bfloat16 else "float32"


def cleanrl_on_procgen(setup: Setup) -> str:
    return f"{_cleanrl(setup, 'ppo_procgen')} {_CLEANRL}"


def _on_procgen(setup: Setup) -> dict[str, str]:
    works = {"CleanRL": cleanrl_on_procgen(setup), "CleanRL, tuned": f"{_TUNED} {cleanrl_on_procgen(setup)}"}
    return works | {name: f"{_peer(setup, key)} --total-timesteps {_STEPS}" for name, key in _PEERS.items()}


def _cleanrl(setup: Setup, script: str) -> str:
    return shlex.join([str(setup.peers / "cleanrl/bin/python"), "-m", f"cleanrl.{script}", "--cuda", "False"])


def _peer(setup: Setup, key: str) -> str:
    return f"{_TUNED} {shlex.join([str(setup.peers / key / 'bin/python'), str(_SCRIPTS / f'{key}_ppo.py')])}"


def _own(word: str) -> str:
    return shlex.quote(word.format(_SCRIPTS / "work.py"))


def _step_limits(hardware: Hardware) -> list[float]:
    """Steps per second if a step's arithmetic ran at the rate of a large matrix product."""
    agent, frame = Agent("impala", SPACES), torch.zeros(1, 3, 64, 64, dtype=torch.uint8)
    with FlopCounterMode(display=False) as counter:
        agent.value(frame)
        for _ in range(PPOConfig().epochs):
            agent.value(frame).sum().backward()
    matrix = torch.randn(2048, 2048, dtype=hardware.precision)
    times = milliseconds({"product": lambda: matrix @ matrix}, 9)["product"]
    return [round(2 * len(matrix) ** 3 / (time / 1000) / counter.get_total_flops()) for time in times]
