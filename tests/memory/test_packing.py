import pytest
import torch
from toys import NETWORKS, FunctionalNet, make_actor, perturb, random_states

from fmal_torchrl.envs import make_procgen
from fmal_torchrl.envs.procgen.engines import SPACES
from fmal_torchrl.memory.packing import pack_network, shrink_packed, unpack_network
from fmal_torchrl.memory.recording import draw_states
from fmal_torchrl.models.agent import Agent
from fmal_torchrl.objectives.actor import actor_logits


def error(packed, actor, states):
    """As a share of how much the logits vary between states."""
    with torch.no_grad():
        true, restored = (actor_logits(each, states, "logits") for each in (actor, unpack_network(packed, actor)))
    return (restored - true).square().mean() / true.var(0).mean()


@pytest.mark.parametrize("network", NETWORKS)
def test_a_packed_network_acts_as_its_original_on_new_states(network):
    actor, states = make_actor(network()), random_states(300)
    packed = pack_network(actor, states, 10**6)
    assert error(packed, actor, random_states(300)) < 0.25
    perturb(other := make_actor(network()))
    assert all(map(torch.equal, *(unpack_network(packed, each).parameters() for each in (actor, other)), strict=True))


@pytest.mark.parametrize("network", ["small", pytest.param("impala", marks=pytest.mark.slow)])
def test_a_smaller_network_is_rougher_and_one_too_small_is_dropped(network, short_episodes):
    actor = Agent(network, SPACES).actor()
    states = draw_states(actor, make_procgen("starpilot", num_envs=16), 128, 16)
    whole = pack_network(actor, states, 10**7)
    assert len(whole) < sum(each.nbytes for each in actor.parameters()) / 7
    rough = shrink_packed(whole, room := len(whole) // (8 if network == "small" else 3))
    assert 0.9 * room < len(rough) <= room
    assert rough.equal(pack_network(actor, states, room))
    # It plays new states. On the few that it was fitted to, components past their rank add only rounding.
    new = draw_states(actor, make_procgen("starpilot", num_envs=16, seed=1), 256, 16)
    assert 1.2 * error(whole, actor, new) < error(rough, actor, new) < 1
    assert shrink_packed(rough, 5000) is None


def test_constants_of_a_network_stay_exact():
    network = FunctionalNet()
    network.register_buffer("mean", torch.rand(3, 2, 2))
    network.scale = torch.nn.Parameter(torch.rand(3, 1, 1))
    actor = make_actor(network)
    restored = unpack_network(pack_network(actor, random_states(8), 10**6), actor).module[0].module
    assert restored.mean.equal(network.mean)
    assert restored.scale.equal(network.scale)


def test_a_network_of_other_layers_is_refused():
    packed = pack_network(make_actor(), random_states(8), 10**6)
    with pytest.raises(ValueError, match="other layers"):
        unpack_network(packed, make_actor(FunctionalNet()))
