import copy

import pytest
import torch
from toys import NETWORKS, ClockEnv, filled_memory, make_actor, perturb

from fmal_torchrl import DistillationLoss, TaskMemory, consolidate_policy

BRIEFLY = {"states": 16, "episodes": 2, "batch_size": 8}


def divergence(policy, memory):
    return DistillationLoss(policy)(memory[:])["loss_distill"]


@pytest.mark.parametrize("network", NETWORKS)
def test_a_copy_regains_the_old_task_and_keeps_the_current_one(network):
    actor, env = make_actor(network()), ClockEnv([8, 8])
    old, current = filled_memory(actor, {"old": 8}), TaskMemory(16)
    perturb(actor, 0.2)
    current.record(actor, env, "current", episodes=2)
    before, twin, stream = copy.deepcopy(actor.state_dict()), copy.deepcopy(old), torch.get_rng_state()
    with torch.no_grad():
        policy = consolidate_policy(actor, old, env, "current", steps=100, lr=1e-2, dropout=0.05, **BRIEFLY)
    assert divergence(policy, old) < divergence(actor, old) / 5
    assert divergence(policy, current) < divergence(actor, old) / 5
    assert not next(policy.parameters()).equal(next(actor.parameters()))
    assert divergence(policy, old) == divergence(policy, old)  # The dropout is gone.
    assert all(value.equal(before[name]) for name, value in actor.state_dict().items())
    assert torch.get_rng_state().equal(stream)
    assert old.sample(8)["index"].equal(twin.sample(8)["index"])


def test_with_no_other_task_the_copy_is_unchanged():
    actor = make_actor()
    memory = filled_memory(actor, {"current": 4})
    perturb(actor)
    policy = consolidate_policy(actor, memory, ClockEnv([8]), "current", **BRIEFLY)
    assert policy is not actor
    assert all(map(torch.equal, policy.parameters(), actor.parameters()))


@pytest.mark.parametrize("option", [{"steps": 0}, {"dropout": 1}, {"lr": -1}, {"states": 0.5}])
def test_bad_arguments(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        consolidate_policy(make_actor(), TaskMemory(), ClockEnv([8]), "current", **option)
