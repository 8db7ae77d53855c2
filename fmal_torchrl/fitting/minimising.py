"""The supervised loop of adaptation and consolidation."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fmal_torchrl.fitting.muon import MuonAndAdam


def minimise(loss: Callable[[], Tensor], optimizer: MuonAndAdam, steps: int, name: str) -> None:
    """Step on a new ``loss()`` each time, with the learning rates falling to zero along a cosine."""
    with torch.enable_grad():
        for step in range(steps):
            optimizer.scale_rates((1 + math.cos(math.pi * step / steps)) / 2)
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()
    if not all(weights.isfinite().all() for group in optimizer.param_groups for weights in group["params"]):
        raise FloatingPointError(f"{name} diverged. Lower its learning rate.")
