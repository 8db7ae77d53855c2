"""Autocast caches its casts of the weights, which an optimiser's step makes stale."""

from contextlib import nullcontext

import pytest
import torch
from quick import GAMES

from fmal_torchrl import DistillationLoss, TaskMemory, adapt_policy, consolidate_policy
from fmal_torchrl.envs import GameEnv
from fmal_torchrl.envs.tasks import OtherTask
from fmal_torchrl.models.agent import Agent


@pytest.mark.parametrize("outer", [nullcontext(), torch.autocast("cpu")], ids=["plain", "autocast"])
@pytest.mark.parametrize("fit", ["adapt", "consolidate"])
def test_a_network_that_computes_in_bf16_is_fitted(fit, outer):
    first, second = (GameEnv(OtherTask.checked(f"{GAMES}:Cue", task=task), 16, 0) for task in (0, 1))
    old, new = (Agent(f"{GAMES}:cnn", first.spaces, torch.bfloat16) for _ in range(2))
    old.policy_output.weight.data *= 500
    new.policy_output.requires_grad_(False).weight.data *= 100  # Only layers in bf16 are left to fit.
    memory = TaskMemory(16)
    memory.record(old.actor(), first, "old", episodes=16)
    with outer:
        if fit == "adapt":
            fitted = adapt_policy(new.actor(), memory, steps=100, batch_size=16)
        else:
            sizes = {"states": 16, "episodes": 16, "steps": 100, "batch_size": 24}
            fitted = consolidate_policy(new.actor(), memory, second, "new", previous=None, lr=5e-3, **sizes)
    before, after = (DistillationLoss(actor)(memory[:])["loss_distill"] for actor in (new.actor(), fitted))
    assert after < before / 20
