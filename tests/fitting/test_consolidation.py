import copy

import pytest
import torch
from toys import NETWORKS, ClockEnv, FunctionalNet, filled_memory, make_actor, perturb

from fmal_torchrl import DistillationLoss, TaskMemory, consolidate_policy

BRIEFLY = {"states": 16, "episodes": 2, "batch_size": 8}


def divergence(policy, memory):
    return DistillationLoss(policy, alpha=1)(memory[:])["loss_distill"]


@pytest.mark.parametrize("network", NETWORKS)
def test_a_copy_regains_the_old_task_and_keeps_the_current_one(network):
    actor, env = make_actor(network()), ClockEnv([8, 8])
    old, current = filled_memory(actor, {"old": 8}), TaskMemory(16)
    perturb(actor, 0.2)
    current.record(actor, env, "current", episodes=2)
    before, twin, stream = copy.deepcopy(actor.state_dict()), copy.deepcopy(old), torch.get_rng_state()
    with torch.no_grad():
        policy = consolidate_policy(actor, old, env, "current", previous=None, steps=100, lr=1e-2, **BRIEFLY)
    assert divergence(policy, old) < divergence(actor, old) / 5
    assert divergence(policy, current) < divergence(actor, old) / 5
    assert not next(policy.parameters()).equal(next(actor.parameters()))
    assert all(value.equal(before[name]) for name, value in actor.state_dict().items())
    assert torch.get_rng_state().equal(stream)
    assert old.sample(8)["index"].equal(twin.sample(8)["index"])


def test_the_previous_policy_carries_an_old_task_beyond_its_stored_states():
    previous, actor = make_actor(FunctionalNet()), make_actor(FunctionalNet())
    perturb(previous, 0.2)
    memory, held_out = (filled_memory(previous, {"old": size}) for size in (16, 200))
    before = copy.deepcopy(previous.state_dict())
    merged, alone = (
        consolidate_policy(actor, memory, ClockEnv([8, 8]), "new", previous=each, steps=200, lr=1e-2, **BRIEFLY)
        for each in (previous, None)
    )
    assert divergence(merged, held_out) < divergence(alone, held_out) / 3
    (current := TaskMemory(16)).record(actor, ClockEnv([8, 8]), "new", episodes=2)
    assert divergence(merged, current) < divergence(previous, current) / 20
    assert all(value.equal(before[name]) for name, value in previous.state_dict().items())


def test_a_task_that_returns_is_not_held_to_what_was_stored_of_it():
    previous, actor, env = make_actor(FunctionalNet()), make_actor(FunctionalNet()), ClockEnv([8, 8])
    perturb(previous, 0.2)
    memory, current = filled_memory(previous, {"other": 16}), TaskMemory(16)
    memory.record(previous, env, "again", episodes=2)
    current.record(actor, env, "again", episodes=2)
    merged = consolidate_policy(actor, memory, env, "again", previous=previous, steps=200, lr=1e-2, **BRIEFLY)
    assert divergence(merged, current) < divergence(previous, current) / 20


def test_the_actor_itself_is_no_previous_policy():
    actor = make_actor()
    with pytest.raises(ValueError, match="shares weights"):
        consolidate_policy(actor, filled_memory(actor, {"old": 4}), ClockEnv([8]), "new", previous=actor)


def test_with_no_other_task_the_copy_is_unchanged():
    actor = make_actor()
    memory = filled_memory(actor, {"current": 4})
    perturb(actor)
    policy = consolidate_policy(actor, memory, ClockEnv([8]), "current", previous=make_actor(), **BRIEFLY)
    assert policy is not actor
    assert all(map(torch.equal, policy.parameters(), actor.parameters(), strict=True))


@pytest.mark.parametrize(
    "option", [{"steps": 0}, {"weight_decay": -1}, {"lr": -1}, {"states": 0.5}, {"hidden_weight": -1}]
)
def test_bad_arguments(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        consolidate_policy(make_actor(), TaskMemory(), ClockEnv([8]), "current", previous=None, **option)
