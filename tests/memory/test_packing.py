import pytest
import torch
from toys import NETWORKS, ClockEnv, FunctionalNet, make_actor, perturb, random_states

from fmal_torchrl import TaskMemory
from fmal_torchrl.envs import make_procgen
from fmal_torchrl.envs.procgen.engines import SPACES
from fmal_torchrl.memory.packing import pack_network, shrink_packed, unpack_network
from fmal_torchrl.memory.recording import draw_states
from fmal_torchrl.models.agent import Agent
from fmal_torchrl.objectives.actor import actor_logits


def error(teacher, actor, states):
    """As a share of how much the logits vary between states."""
    with torch.no_grad():
        true, taught = (actor_logits(each, states, "logits") for each in (actor, unpack_network(teacher, actor)))
    return (taught - true).square().mean() / true.var(0).mean()


@pytest.mark.parametrize("network", NETWORKS)
def test_a_teacher_acts_as_its_network_on_new_states(network):
    actor, states = make_actor(network()), random_states(300)
    teacher = pack_network(actor, states, 10**6)
    assert error(teacher, actor, random_states(300)) < 0.25
    perturb(other := make_actor(network()))
    assert all(map(torch.equal, *(unpack_network(teacher, each).parameters() for each in (actor, other)), strict=True))


@pytest.mark.parametrize("network", ["small", "impala"])
def test_a_smaller_teacher_is_rougher_and_one_too_small_is_dropped(network, short_episodes):
    actor = Agent(network, SPACES).actor()
    states = draw_states(actor, make_procgen("starpilot", num_envs=16), 128, 16)
    whole = pack_network(actor, states, 10**7)
    assert len(whole) < sum(each.nbytes for each in actor.parameters()) / 7
    rough = shrink_packed(whole, room := len(whole) // (8 if network == "small" else 3))
    assert 0.9 * room < len(rough) <= room
    assert rough.equal(pack_network(actor, states, room))
    # A teacher labels new states. On the few that it was fitted to, components past their rank add only rounding.
    new = draw_states(actor, make_procgen("starpilot", num_envs=16, seed=1), 256, 16)
    assert 1.2 * error(whole, actor, new) < error(rough, actor, new) < 1
    assert shrink_packed(rough, 5000) is None


def test_teachers_take_the_place_of_states(tmp_path, recwarn):
    actor, plain, taught = make_actor(), TaskMemory(total=80), TaskMemory(total=80, teacher_share=0.5)
    counts = []
    for task in range(12):
        for memory in (plain, taught):
            memory.add_task(actor, random_states(80 // (task + 1)), task)
        assert (0.85 if task < 3 else 0.5) * plain.nbytes < taught.nbytes <= plain.nbytes
        counts.append(len(taught.teachers))
        if task == 1:
            taught.save(tmp_path / "memory")
            assert TaskMemory().load(tmp_path / "memory").teachers[1].equal(taught.teachers[1])
    assert (counts[:3], counts[-1]) == ([1, 2, 3], 0)
    assert "hold no teacher" in str(recwarn.pop(UserWarning).message)


def test_constants_of_a_network_stay_exact():
    network = FunctionalNet()
    network.register_buffer("mean", torch.rand(3, 2, 2))
    network.scale = torch.nn.Parameter(torch.rand(3, 1, 1))
    actor = make_actor(network)
    restored = unpack_network(pack_network(actor, random_states(8), 10**6), actor).module[0].module
    assert restored.mean.equal(network.mean)
    assert restored.scale.equal(network.scale)


def test_a_teacher_of_another_network_is_refused():
    memory = TaskMemory(40, teacher_share=0.5)
    memory.record(make_actor(), ClockEnv([60] * 40), "a", episodes=4)
    with pytest.raises(ValueError, match="other layers"):
        unpack_network(memory.teachers["a"], make_actor(FunctionalNet()))
