"""Running and copying a user's network, whatever modes the caller is in."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn


def device_of(module: nn.Module) -> torch.device:
    return next(module.parameters(), torch.empty(0)).device


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode, so that dropout and batch statistics neither blur the result nor change."""
    training = [part for part in module.modules() if part.training]
    for part in training:
        object.__setattr__(part, "training", False)  # Module.__setattr__ is slow, and this runs every update.
    try:
        yield
    finally:
        for part in training:
            object.__setattr__(part, "training", True)


@contextmanager
def plain_modes(device: torch.device) -> Iterator[None]:
    """Sets the caller's autocast and inference mode aside, which would make a result depend on who asks for it."""
    with (
        torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(),
        torch.autocast(device.type, enabled=False),
    ):
        yield


@contextmanager
def fixed_weights(device: torch.device) -> Iterator[None]:
    """A stretch of inference, within which a network that uses autocast casts its weights only once."""
    # Autocast keeps its casts until the outermost block ends, even if that block is disabled.
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def usable_by_autograd(values: Tensor) -> Tensor:
    return values.clone() if not torch.compiler.is_compiling() and values.is_inference() else values


class _OneProcess(nn.Module):
    """Stands in for ``DistributedDataParallel``, under the same names."""

    module: nn.Module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def copy_of[Network: nn.Module](network: Network) -> Network:
    """A deep copy in evaluation mode, which belongs to this process alone."""
    memo: dict[int, Any] = {}
    for part in network.modules():
        # Pruning and the older weight norms keep a computed weight, which they compute again at each call.
        computed = (value for value in vars(part).values() if isinstance(value, Tensor) and not value.is_leaf)
        memo |= {id(value): value.detach().clone() for value in computed}
    for part in network.modules():
        if isinstance(part, nn.parallel.DistributedDataParallel):
            memo[id(part)] = stand_in = _OneProcess()
            stand_in.module = copy.deepcopy(part.module, memo)
    return copy.deepcopy(network, memo).eval()
