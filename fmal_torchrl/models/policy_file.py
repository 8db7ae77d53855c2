"""Saving and loading the recipe's actor."""

import os
from pathlib import Path

import torch
from torch import nn
from torchrl.modules import ProbabilisticActor

from fmal_torchrl.files import read_tensors, write_tensors
from fmal_torchrl.models.networks import Agent, Cnn
from fmal_torchrl.seeding import private_random_stream

FORMAT_VERSION = 1


def save_policy(actor: nn.Module, network: str, path: Path) -> None:
    """Write an :meth:`Agent.actor`, or an adapted copy of one."""
    tensors = _stable_names(actor).state_dict()
    write_tensors(path, "policy", FORMAT_VERSION, tensors, network=network)


def load_policy(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> ProbabilisticActor:
    """The actor that a run delivered, from the run's folder or its ``policy.safetensors``.

    It reads uint8 ``pixels`` and writes ``logits`` and a sampled ``action``, in float32.
    """
    tensors, details = read_tensors(Path(path), "policy", FORMAT_VERSION)
    with private_random_stream(0):
        actor = Agent(details["network"]).actor()
    _stable_names(actor).load_state_dict(tensors)
    return actor.to(device)


def _stable_names(actor: nn.Module) -> nn.Module:
    """The actor's layers under names that do not depend on how TorchRL nests its modules."""
    (cnn,) = (module for module in actor.modules() if isinstance(module, Cnn))
    hidden, policy_output = (module for module in actor.modules() if isinstance(module, nn.Linear))
    return nn.ModuleDict({"cnn": cnn, "hidden": hidden, "policy_output": policy_output})
