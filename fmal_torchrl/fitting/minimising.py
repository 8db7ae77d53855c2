"""The supervised loop of adaptation and consolidation."""

from collections.abc import Callable

import torch
from torch import Tensor


def minimise(loss: Callable[[], Tensor], optimizer: torch.optim.Optimizer, steps: int, name: str) -> None:
    """Step on a new ``loss()`` each time, with the learning rate falling to zero along a cosine."""
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    with torch.enable_grad():
        for _ in range(steps):
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    if not all(weights.isfinite().all() for group in optimizer.param_groups for weights in group["params"]):
        raise FloatingPointError(f"{name} diverged. Lower its learning rate.")
