"""Saving and loading the recipe's networks."""

import os
from pathlib import Path

import torch
from torch import nn
from torchrl.modules import ProbabilisticActor

from fmal_torchrl.files import read_tensors, write_tensors
from fmal_torchrl.models.networks import Agent, Cnn
from fmal_torchrl.seeding import private_random_stream

FORMAT_VERSION = 1


def save_policy(module: nn.Module, network: str, path: Path) -> None:
    """Write an :class:`Agent`, its actor, or an adapted copy of that."""
    write_tensors(path, "policy", FORMAT_VERSION, _stable_names(module).state_dict(), network=network)


def stage_file(out: Path, tasks_trained: int) -> Path:
    """Where a run keeps its unadapted network from after that many tasks."""
    return out / f"stages/{tasks_trained}.safetensors"


def delivered_file(out: Path, task: str) -> Path:
    """The task's own policy if the run delivered one for it, and otherwise ``out``."""
    own = out / f"policies/{task}.safetensors"
    return own if own.exists() else out


def load_agent(path: Path, precision: torch.dtype = torch.float32) -> Agent:
    """The network in a policy file. Its value layer is untrained unless a whole agent was saved."""
    if (path / "policies").is_dir():
        files = ", ".join(str(file) for file in sorted((path / "policies").glob("*.safetensors")))
        raise ValueError(f"The run in {path} delivered one policy per task. Name one of: {files}.")
    tensors, details = read_tensors(path, "policy", FORMAT_VERSION)
    with private_random_stream(0):
        agent = Agent(details["network"], precision)
    agent.load_state_dict(agent.value_output.state_dict(prefix="value_output.") | tensors)
    return agent


def load_policy(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> ProbabilisticActor:
    """The actor that a run delivered, from the run's folder, or the one in any policy file.

    It reads uint8 ``pixels`` and writes ``logits`` and a sampled ``action``, in float32.
    """
    return load_agent(Path(path)).actor().to(device).eval()


def _stable_names(module: nn.Module) -> nn.Module:
    """The layers under the names that an agent gives them, however TorchRL nests its modules."""
    (cnn,) = (part for part in module.modules() if isinstance(part, Cnn))
    dense = [part for part in module.modules() if isinstance(part, nn.Linear)]
    return nn.ModuleDict({"cnn": cnn} | dict(zip(("hidden", "policy_output", "value_output"), dense, strict=False)))
