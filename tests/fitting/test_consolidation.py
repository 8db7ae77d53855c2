import copy

import pytest
import torch
from toys import NETWORKS, ClockEnv, FunctionalNet, filled_memory, make_actor, perturb, random_states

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
        policy = consolidate_policy(actor, old, env, "current", steps=100, lr=1e-2, **BRIEFLY)
    assert divergence(policy, old) < divergence(actor, old) / 5
    assert divergence(policy, current) < divergence(actor, old) / 5
    assert not next(policy.parameters()).equal(next(actor.parameters()))
    assert all(value.equal(before[name]) for name, value in actor.state_dict().items())
    assert torch.get_rng_state().equal(stream)
    assert old.sample(8)["index"].equal(twin.sample(8)["index"])


def test_teachers_carry_the_old_policies_beyond_the_stored_states():
    actors = {task: make_actor(FunctionalNet()) for task in ("dark", "bright")}
    results = {}
    for share in (0, 0.6):
        torch.manual_seed(0)
        memory, held_out = TaskMemory(40, teacher_share=share), TaskMemory(200)
        for (task, actor), offset in zip(actors.items(), (0, 128), strict=True):
            perturb(actor, 0.2 * (share == 0))
            for store in (memory, held_out):
                states = random_states(store.per_task)
                store.add_task(actor, states.set("pixels", ((states["pixels"] * 127).round() + offset) / 255), task)
        assert len(memory.teachers) == 2 * bool(share)
        student = make_actor(FunctionalNet())
        policy = consolidate_policy(student, memory, ClockEnv([8, 8]), "new", steps=500, lr=1e-2, **BRIEFLY)
        results[share] = divergence(policy, held_out)
    assert results[0.6] < 0.8 * results[0]


def test_with_no_other_task_the_copy_is_unchanged():
    actor = make_actor()
    memory = filled_memory(actor, {"current": 4})
    perturb(actor)
    policy = consolidate_policy(actor, memory, ClockEnv([8]), "current", **BRIEFLY)
    assert policy is not actor
    assert all(map(torch.equal, policy.parameters(), actor.parameters(), strict=True))


@pytest.mark.parametrize("option", [{"steps": 0}, {"weight_decay": -1}, {"lr": -1}, {"states": 0.5}])
def test_bad_arguments(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        consolidate_policy(make_actor(), TaskMemory(), ClockEnv([8]), "current", **option)
