import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from toys import NETWORKS, make_actor, random_states

from fmal_torchrl import ProgressiveNetwork
from fmal_torchrl.envs.procgen.engines import SPACES
from fmal_torchrl.models.agent import Agent
from fmal_torchrl.training.hardware import Hardware


def test_three_columns_compute_the_papers_equation():
    def build():
        convolutions = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 5, 3, 2, 1), nn.ReLU(inplace=True)
        return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(100, 4))

    pixels, plain, adapters = random_states(3)["pixels"], [build() for _ in range(3)], [None]
    network = ProgressiveNetwork(copy.deepcopy(plain[0]), pixels)
    for each in plain[1:]:
        network.add_column(ProgressiveNetwork(each), scale=1)
        adapters.append(copy.deepcopy(network.adapters))
    first, second = [], []
    for layers, own in zip(plain, adapters, strict=True):
        middle = layers[2](inner := layers[0](pixels).relu())
        if own:
            middle = middle + own[0].scale * F.conv2d(
                own[0].narrow(torch.cat(first, 1)).relu(), own[0].weight, None, 2, 1
            )
        logits = layers[5](flat := middle.relu().flatten(1))
        if own:
            logits = logits + own[1].scale * (own[1].narrow(torch.cat(second, 1)).relu() @ own[1].weight.T)
        first.append(inner), second.append(flat)
    torch.testing.assert_close(network(pixels), logits)


@pytest.mark.parametrize("build", NETWORKS)
def test_an_old_column_stays_bit_identical_and_a_saved_network_loads(build):
    states, then = random_states(5), []
    actor = make_actor(network := ProgressiveNetwork(build(), states["pixels"]))
    for task in range(3):
        if task:
            network.add_column(ProgressiveNetwork(build()))
        optimizer = torch.optim.AdamW(actor.train().parameters(), 0.01, weight_decay=0.1)
        F.cross_entropy(actor(states.copy())["logits"], states["action"]).backward()
        assert all(each.grad is not None for each in network.adapters.parameters())
        optimizer.step()
        then.append(network.eval()(states["pixels"]))
    make_actor(loaded := ProgressiveNetwork(build(), states["pixels"])).load_state_dict(actor.state_dict())
    loaded.load_state_dict(dict([next(iter(network.state_dict().items()))]), strict=False)
    assert all(each.column(task)(states["pixels"]).equal(then[task]) for task in range(3) for each in (network, loaded))


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_lateral_inputs_reach_a_cnn_that_would_run_on_onednn(precision):
    agent, pixels = Agent("light", SPACES, precision), torch.randint(256, (2, 3, 64, 64)).byte()
    agent.add_column(agent.fresh(), scale=1)
    expected = agent(pixels)
    assert Hardware.choose("cpu", "float32").fastest(agent).cnn.on_onednn
    torch.testing.assert_close(agent(pixels), expected, atol=0, rtol=0)
    assert len(agent.adapters) == 9
